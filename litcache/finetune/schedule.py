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
    def __init__(self, examples: Sequence[Example], options: TrainArgs, peak_lr: float, seed: int) -> None:
        self._examples, self._options, self._peak, self._seed = examples, options, peak_lr, seed
        self.steps_per_epoch = -(-len(examples) // options.global_batch_size)
        limits = [options.max_steps, options.epochs and options.epochs * self.steps_per_epoch]
        self.steps = min(filter(None, limits), default=_EPOCHS * self.steps_per_epoch)

    def batch(self, step: int) -> list[Example]:
        """Steps count from 0. An epoch's last batch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch)
        size = self._options.global_batch_size
        return [self._examples[i] for i in _order(len(self._examples), self._seed, epoch)[index * size :][:size]]

    def lr(self, step: int) -> float:
        warmup, floor = self._options.lr_warmup_steps, self._options.min_lr
        warmup = min(self.steps // 10, _LONGEST_WARMUP) if warmup is None else warmup
        floor = self._peak / 10 if floor is None else floor
        if step < warmup:
            return self._peak * (step + 1) / (warmup + 1)
        return floor + (self._peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def micro_batches(examples: Sequence[Example], size: int | None, tokens: int) -> list[list[Example]]:
    """Of `size` examples or, if that is None, of as many as fit in `tokens`."""
    batches: list[list[Example]] = []
    for example in examples:
        last = batches[-1] if batches else []
        if last and (len(last) < size if size else sum(len(x.ids) for x in (*last, example)) <= tokens):
            last.append(example)
        else:
            batches.append([example])
    return batches
