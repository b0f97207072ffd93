"""Which of a quantised tensor's stored rows and blocks a model keeps: all of them, or one device's share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.checkpoint.weights import StoredRows, StoredWeights
from litcache.errors import LitCacheError
from litcache.ops.formats import FLOAT_FORMATS, Format
from litcache.ops.packed import PartShape


class CodedPart(NamedTuple):
    """Kept rows that have one format. Their codes go from the file to memory unchanged.

    Attributes:
        rows: Ranges of the whole tensor's rows, put end to end. In a stack of experts, they run through all of it.
        blocks: The indices of the format's blocks that have a kept column. A block is never cut.
        order: For each column of those blocks, its index among the kept ones, or -1. None if they are in order.
    """

    format: Format
    rows: list[range]
    blocks: Tensor
    order: Tensor | None

    def shape(self, stack: int) -> PartShape:
        return PartShape(self.format, sum(map(len, self.rows)) // stack, len(self.blocks), self.order is not None)

    def read(self, stored: StoredWeights, name: str, rows: range) -> Tensor:
        """Some of its rows, as [rows, bytes of the kept blocks]."""
        codes = stored.read(name, rows.start, rows.stop, as_codes=True)
        if codes.is_floating_point():
            codes = self.format.encode(F.pad(codes, (0, -codes.size(1) % self.format.columns)))
        blocks = codes.unflatten(1, (-1, self.format.block_bytes))
        return codes if blocks.size(1) == len(self.blocks) else blocks[:, self.blocks].flatten(1)


def coded_parts(
    stored: StoredWeights, name: str, weight: Tensor, rows: Sequence[range], columns: range, stack: int
) -> list[CodedPart]:
    """Cuts the kept rows of the parameter `weight` wherever the files change format."""
    stretches = stored.stored_rows(name)
    if stack > 1 and len(stretches) > 1:
        raise LitCacheError(
            f"The experts of {name} differ in format, or in the order of their columns as GPTQ's desc_act makes them. "
            "Use another quantisation of this model."
        )
    parts: list[CodedPart] = []
    latest = None
    for kept in rows:
        for stretch in stretches:
            shared = range(max(kept.start, stretch.rows.start), min(kept.stop, stretch.rows.stop))
            if not shared:
                continue
            if stretch is not latest:
                parts.append(_empty_part(stretch, weight, columns))
                latest = stretch
            parts[-1].rows.append(shared)
    return parts


def _empty_part(stretch: StoredRows, weight: Tensor, columns: range) -> CodedPart:
    """A part with no rows yet, which keeps these columns of the stretch."""
    format = stretch.format or FLOAT_FORMATS.get(weight.dtype, FLOAT_FORMATS[torch.float32])
    stored = torch.arange(weight.size(1), device="cpu") if stretch.order is None else stretch.order
    is_kept = (columns.start <= stored) & (stored < columns.stop)
    by_block = _in_blocks(torch.where(is_kept, stored - columns.start, -1), format)
    blocks = (by_block >= 0).any(1).nonzero()[:, 0]
    order = by_block[blocks]
    is_in_order = torch.equal(order, _in_blocks(torch.arange(len(columns), device="cpu"), format))
    return CodedPart(format, [], blocks, None if is_in_order else order.flatten())


def _in_blocks(columns: Tensor, format: Format) -> Tensor:
    """Arranges a number for each column as [blocks, columns of a block], with -1 as padding."""
    return F.pad(columns, (0, -len(columns) % format.columns), value=-1).view(-1, format.columns)
