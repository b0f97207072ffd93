"""Which examples each step takes, and at what learning rate: functions of the step alone, so a run can resume."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from litcache.finetune.examples import Example
from litcache.finetune.options import TrainArgs

_EPOCHS = 3
_LONGEST_WARMUP = 100


class Schedule:
    """A schedule gives the batch and the learning rate of each step. Steps count from 0."""

    def __init__(self, examples: Sequence[Example], options: TrainArgs, peak_lr: float, seed: int) -> None:
        self._examples = examples
        self._options = options
        self._peak_lr = peak_lr
        self._seed = seed
        self.steps_per_epoch = math.ceil(len(examples) / options.global_batch_size)
        limits = []
        if options.max_steps is not None:
            limits.append(options.max_steps)
        if options.epochs is not None:
            limits.append(options.epochs * self.steps_per_epoch)
        self.steps = min(limits, default=_EPOCHS * self.steps_per_epoch)

    def batch(self, step: int) -> list[Example]:
        """Each epoch has its own order, and its last batch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch)
        order = _order(len(self._examples), self._seed, epoch)
        size = self._options.global_batch_size
        return [self._examples[number] for number in order[index * size : (index + 1) * size]]

    def lr(self, step: int) -> float:
        """The rate rises in a line to its peak, and then falls along half a cosine."""
        warmup = self._options.lr_warmup_steps
        if warmup is None:
            warmup = min(self.steps // 10, _LONGEST_WARMUP)
        if step < warmup:
            return self._peak_lr * (step + 1) / (warmup + 1)
        min_lr = self._options.min_lr
        if min_lr is None:
            min_lr = self._peak_lr / 10
        angle = math.pi * (step - warmup) / (self.steps - warmup)
        return min_lr + (self._peak_lr - min_lr) * (1 + math.cos(angle)) / 2


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def micro_batches(examples: Sequence[Example], size: int | None, tokens: int) -> list[list[Example]]:
    """Splits examples into groups of `size` or, if that is None, of as many as fit in `tokens`."""

    def has_room(batch: list[Example], example: Example) -> bool:
        if size is not None:
            return len(batch) < size
        return sum(len(member.ids) for member in batch) + len(example.ids) <= tokens

    batches: list[list[Example]] = []
    for example in examples:
        if batches and has_room(batches[-1], example):
            batches[-1].append(example)
        else:
            batches.append([example])
    return batches
