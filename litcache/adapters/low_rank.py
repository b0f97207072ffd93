"""The modules that add a LoRA to the output of one of our layers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from litcache import ops
from litcache.adapters.base import Float32Module
from litcache.model.adapting import Mixable
from litcache.model.recordable import recordable
from litcache.ops.low_rank import LowRankUpdate


class Update(NamedTuple):
    """What the LoRA of one of the checkpoint's modules adds to a layer's outputs from `start` on."""

    start: int
    down: nn.Parameter  # A: [rank, inputs]
    up: nn.Parameter  # B transposed: [rank, outputs that it changes]
    scale: float


@recordable
class LowRank(Float32Module, Mixable):
    """The LoRA of one `Linear`, which has an `Update` for each of the checkpoint's modules that are fused in it."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.starts: list[int] = []
        self.scales: list[float] = []

    def attach(self, start: int, down: nn.Parameter, up: nn.Parameter, scale: float) -> None:
        """Adds an update. They are sorted by `start`, so that their names do not depend on the order of a file."""
        updates = sorted([*self.updates(), Update(start, down, up, scale)], key=lambda update: update.start)
        self.starts = [update.start for update in updates]
        self.scales = [update.scale for update in updates]
        for index, update in enumerate(updates):
            self.register_parameter(f"down_{index}", update.down)
            self.register_parameter(f"up_{index}", update.up)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.dropout and self.training and torch.is_grad_enabled():
            x = F.dropout(x, self.dropout)
        operators = ops.current()
        all_downs = ops.constant(self, lambda: torch.cat([each.down * each.scale for each in self.updates()]))
        ups = [update.up for update in self.updates()]
        narrow = operators.linear(x.to(all_downs.dtype), all_downs).split([len(up) for up in ups], dim=-1)
        return operators.add_products(y, list(zip(self.starts, narrow, ups, strict=True)))

    def merged(self, weight: Tensor, first_row: int = 0) -> Tensor:
        """A float32 copy of the layer's weight, or of its rows from `first_row` on, with the updates added."""
        result = weight.to(torch.float32, copy=True)
        for start, down, up, scale in self.updates():
            begin = max(start, first_row)
            end = min(start + up.size(1), first_row + len(weight))
            if begin < end:
                result[begin - first_row : end - first_row] += scale * up[:, begin - start : end - start].T @ down
        return result

    def for_outputs(self, rows: Sequence[int]) -> "LowRank | None":
        """The adapter for a layer that keeps only these outputs, in order; None if it changes none of them."""
        kept = torch.tensor(rows)
        part = LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            inside = kept[(start <= kept) & (kept < start + up.size(1))]
            if len(inside):
                new_start = int((kept < start).sum())
                part.attach(new_start, down, nn.Parameter(up.detach()[:, inside - start]), scale)
        return part if part.starts else None

    def for_inputs(self, columns: range, first: bool) -> "LowRank":
        """The adapter for a layer that keeps only these inputs, and whose output is one part of a sum over ranks."""
        part = LowRank(self.dropout).train(self.training)
        for start, down, up, scale in self.updates():
            part.attach(start, nn.Parameter(down.detach()[:, columns.start : columns.stop].clone()), up, scale)
        return part

    def updates(self) -> Iterator[Update]:
        for index, (start, scale) in enumerate(zip(self.starts, self.scales, strict=True)):
            yield Update(start, getattr(self, f"down_{index}"), getattr(self, f"up_{index}"), scale)

    def as_updates(self) -> list[LowRankUpdate]:
        return [
            LowRankUpdate(start, down.detach().contiguous(), up.detach().contiguous(), scale)
            for start, down, up, scale in self.updates()
        ]

    def extra_repr(self) -> str:
        """This text is part of a saved cache's fingerprint, so it must not change."""
        return ", ".join(f"{start}: {scale:.6g}" for start, scale in zip(self.starts, self.scales, strict=True))


@recordable
class EmbeddingLowRank(LowRank):
    """The LoRA of an `Embedding`. It has one update, and each token looks up its own column of A."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        ((_, down, up, scale),) = self.updates()
        operators = ops.current()
        table = ops.constant(self, lambda: (down * scale).T.contiguous())
        return operators.add_products(y, [(0, operators.lookup(table, x), up)])

    def merged(self, weight: Tensor, first_row: int = 0) -> Tensor:
        ((_, down, up, scale),) = self.updates()
        return weight.float() + scale * down[:, first_row : first_row + len(weight)].T @ up
