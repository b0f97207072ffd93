"""What the training loop minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from litcache.caches.packing import Packing
from litcache.finetune.examples import Example
from litcache.gpt import GPT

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

    def _call(self, module: Callable[..., Tensor], shape: Sequence[int], x: Tensor, *arguments: object) -> Tensor:
        if self.activation_checkpointing and arguments and torch.is_grad_enabled():  # only blocks take arguments
            y: Tensor = checkpoint(module, x, *arguments, use_reentrant=False)
            return y
        return module(x, *arguments)


def packed_blocks(
    model: GPT, sequences: Sequence[np.ndarray], hidden_layers: Sequence[int], call: Callable[..., Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The outputs of the last block, and of `hidden_layers`, each [1, all tokens, width]."""
    device, lengths = next(model.parameters()).device, [len(ids) for ids in sequences]
    packing = Packing(lengths, device)
    long_rope = np.repeat([length > (model.long_rope_after or length) for length in lengths], lengths)
    ids, long = (torch.from_numpy(x).to(device, torch.int64) for x in (np.concatenate(sequences), long_rope))
    return model._blocks(ids[None], packing.positions, long, packing, hidden_layers, call)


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
        x, _ = packed_blocks(self.model, [example.ids[:-1] for example in cut], (), self._call)
        rows = np.concatenate([example.trained[1:] for example in cut]).nonzero()[0]
        labels = np.concatenate([example.ids[example.trained] for example in cut])
        rows_, labels_ = (torch.from_numpy(array).to(x.device, torch.int64) for array in (rows, labels))
        hidden = self.model.transformer.ln_f(x[0, rows_])
        return summed_loss(self.model.lm_head, self.model.config.vocab_size, hidden, labels_)

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.transformer.h
