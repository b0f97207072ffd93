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
    """Its parameters that require a gradient are trained."""

    activation_checkpointing = False

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> Tensor:
        """The sum of the losses, which the loop divides by the `weight` of the whole batch."""

    @abstractmethod
    def blocks(self) -> Iterable[nn.Module]:
        """The parts that FSDP gathers one at a time."""

    def weight(self, example: Example) -> int:
        return int(example.trained.sum())


def summed_loss(
    head: Callable[[Tensor], Tensor], classes: int, x: Tensor, labels: Tensor, weights: Tensor | None = None
) -> Tensor:
    """Cross-entropy of [rows, width], a few rows at a time, so that the logits of all never exist together."""

    def part(rows: slice) -> Tensor:
        losses = F.cross_entropy(head(x[rows]).float(), labels[rows], reduction="none")
        return (losses if weights is None else losses * weights[rows]).sum()

    size = max(1, _LOGITS_AT_ONCE // classes)
    *early, last = [slice(start, start + size) for start in range(0, len(x), size)]
    total: Tensor = sum([checkpoint(part, rows, use_reentrant=False) for rows in early]) + part(last)
    return total


class NextToken(Objective):
    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, examples: Sequence[Example]) -> Tensor:
        ends = [int(example.trained.nonzero()[0][-1]) for example in examples]  # nothing later has any effect
        cut = [Example(x.ids[: end + 1], x.trained[: end + 1]) for x, end in zip(examples, ends, strict=True)]
        x, _ = self.model.run_blocks(self._step([example.ids[:-1] for example in cut]))
        rows = np.concatenate([example.trained[1:] for example in cut]).nonzero()[0]
        labels = np.concatenate([example.ids[example.trained] for example in cut])
        rows_, labels_ = (torch.from_numpy(array).to(x.device, torch.int64) for array in (rows, labels))
        hidden = self.model.transformer.ln_f(x[0, rows_])
        return summed_loss(self.model.lm_head, self.model.config.vocab_size, hidden, labels_)

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.transformer.h

    def _step(self, sequences: Sequence[np.ndarray]) -> Step:
        device = next(self.model.parameters()).device
        tokens = torch.from_numpy(np.concatenate(sequences)).to(device, torch.int64)
        lengths = [len(ids) for ids in sequences]
        return Step.packed(tokens, lengths, self.model.long_rope_after, self.activation_checkpointing)
