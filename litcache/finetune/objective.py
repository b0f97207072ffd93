"""What the training loop minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from litcache.finetune.examples import Example
from litcache.gpt import GPT
from litcache.model.step import Step

_LOGITS_AT_ONCE = 2**25


class Objective(nn.Module, ABC):
    """An objective turns examples into a loss. Those of its parameters that require a gradient are trained."""

    activation_checkpointing = False

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The sum of the losses, which the loop divides by the `weight` of the whole batch."""

    @abstractmethod
    def blocks(self) -> Iterable[nn.Module]:
        """The parts that FSDP gathers one at a time."""

    def weight(self, example: Example) -> int:
        """How many terms the example adds to the sum of the losses."""
        return int(example.trained.sum())


def as_indices(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, torch.int64)


def summed_loss(
    head: Callable[[Tensor], Tensor], classes: int, x: Tensor, labels: Tensor, weights: Tensor | None = None
) -> Tensor:
    """The summed cross-entropy of `head(x)`, taken a few rows at a time so that not all logits exist together."""

    def part(rows: slice) -> Tensor:
        losses = F.cross_entropy(head(x[rows]).float(), labels[rows], reduction="none")
        return (losses if weights is None else losses * weights[rows]).sum()

    size = max(1, _LOGITS_AT_ONCE // classes)
    *early, last = [slice(start, start + size) for start in range(0, len(x), size)]
    # The backward pass begins with the last part, so only the logits of the others are worth computing again.
    early_losses = [checkpoint(part, rows, use_reentrant=False) for rows in early]
    total: Tensor = sum(early_losses) + part(last)
    return total


class NextToken(Objective):
    """This is the usual objective: the cross-entropy of each trained token, given the tokens before it."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, examples: Sequence[Example]) -> Tensor:
        examples = [up_to_last_trained(example) for example in examples]
        x, _ = self.model.run_blocks(self._step([example.ids[:-1] for example in examples]))
        predicts_trained = np.concatenate([example.trained[1:] for example in examples])
        rows = as_indices(np.flatnonzero(predicts_trained), x.device)
        labels = as_indices(np.concatenate([example.ids[example.trained] for example in examples]), x.device)
        hidden = self.model.transformer.ln_f(x[0, rows])
        return summed_loss(self.model.logits_of, self.model.config.vocab_size, hidden, labels)

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.transformer.h

    def _step(self, sequences: Sequence[np.ndarray]) -> Step:
        device = next(self.model.parameters()).device
        tokens = as_indices(np.concatenate(sequences), device)
        lengths = [len(ids) for ids in sequences]
        return Step.packed(tokens, lengths, self.model.long_rope_after, self.activation_checkpointing)


def up_to_last_trained(example: Example) -> Example:
    """Cuts an example after its last trained token, since no later one has any effect on the loss."""
    length = np.flatnonzero(example.trained)[-1] + 1
    return Example(example.ids[:length], example.trained[:length])
