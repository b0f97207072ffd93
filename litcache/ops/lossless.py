"""`quantize="lossless"`: bfloat16 weights in about 12 bits, with exactly the same values. It is for the CPU kernels.

Nearly all weights of a trained row are within a factor of 2**15 of its largest, so 4 bits of exponent do where
bfloat16 has 8. The few that are smaller are listed as exceptions. csrc/lossless.h has the layout.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.errors import LitCacheError
from litcache.ops.formats import FLOAT_FORMATS
from litcache.ops.packed import PANEL, Packed, Panels, cpu_kernels
from litcache.ops.program import Immediate

# As in csrc/lossless.h, for one panel.
_COLUMN_BYTES = PANEL * 12 // 8
_SCALE_BYTES = PANEL * torch.bfloat16.itemsize
_EXCEPTION_BYTES = 8

_CACHE_LINE = 64  # bytes
_MOST_BITS = 14  # a matrix that would need more for each weight, exceptions included, is not worth decoding


class LosslessPanels(Panels):
    """Panels in the layout of csrc/lossless.h. Their `format`, bfloat16, describes the values and not the bytes."""

    def has_shape(self, stack: int, columns: int) -> bool:
        has_panels = self.codes.shape[:2] == (stack, math.ceil(self.rows / PANEL)) and self.codes.is_contiguous()
        return has_panels and columns % PANEL == 0 and self.codes.size(2) >= _panel_bytes(columns, exceptions=0)

    def widen(self, start: int, stop: int, columns: int) -> Tensor:
        panels = self.codes[0, start // PANEL : math.ceil(stop / PANEL)]
        kernels = _kernels()
        transposed = kernels.new(columns, len(panels) * PANEL)
        kernels.emit("widen_lossless", transposed, panels)
        skipped = start % PANEL
        return transposed.T[skipped : skipped + stop - start]

    def lookup(self, indices: Tensor, columns: int) -> Tensor:
        kernels = _kernels()
        rows = kernels.new(len(indices), columns)
        kernels.emit("lossless_lookup", rows, self.codes[0], indices.long().contiguous(), self.rows)
        return rows


class LosslessPacking(NamedTuple):
    """How a parameter's flat bytes make a `Packed` of `LosslessPanels`."""

    rows: int  # of each matrix
    columns: int
    stack: int
    panel_bytes: int

    @property
    def nbytes(self) -> int:
        return self.stack * math.ceil(self.rows / PANEL) * self.panel_bytes

    def view(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Packed:
        if data.device.type not in ("cpu", "meta"):
            raise LitCacheError(
                f"quantize='lossless' is for a CPU. To run on {data.device}, load the model without it."
            )
        panels = LosslessPanels(FLOAT_FORMATS[torch.bfloat16], self.rows, data.view(self.stack, -1, self.panel_bytes))
        return Packed((panels,), self.columns, dtype)


def is_lossless(layer: torch.nn.Module) -> bool:
    return isinstance(getattr(layer, "weight_packing", None), LosslessPacking)


def plan_lossless(pieces: Iterable[Tensor], rows: int, columns: int, stack: int) -> LosslessPacking | None:
    """Reads a weight, in pieces of whole panels, to see how much room it needs. None means that it stays as it is."""
    kernels = cpu_kernels()
    if kernels is None or columns % PANEL:
        return None
    panel_bytes = 0
    for piece in pieces:
        if not _is_finite_bfloat16(piece):
            return None
        weight = _whole_panels(piece)
        counts = kernels.new(len(weight) // PANEL, dtype=torch.int64)
        kernels.emit("count_exceptions", counts, weight)
        panel_bytes = max(panel_bytes, _panel_bytes(columns, exceptions=int(counts.max())))
        if 8 * panel_bytes > _MOST_BITS * PANEL * columns:
            return None
    return LosslessPacking(rows, columns, stack, panel_bytes)


def encode(piece: Tensor, out: Tensor) -> None:
    """Encodes one of the pieces that `plan_lossless` has seen into `out`, which is [panels, bytes of a panel]."""
    _kernels().emit("encode_lossless", out, _whole_panels(piece))


def _panel_bytes(columns: int, exceptions: int) -> int:
    size = columns * _COLUMN_BYTES + _SCALE_BYTES + exceptions * _EXCEPTION_BYTES
    return math.ceil(size / _CACHE_LINE) * _CACHE_LINE


def _is_finite_bfloat16(weight: Tensor) -> bool:
    """Whether every value is finite and exactly a bfloat16, whatever type the tensor has."""
    narrow = weight.bfloat16()
    is_finite = all(map(math.isfinite, narrow.aminmax()))
    return is_finite and (narrow is weight or torch.equal(narrow.to(weight.dtype), weight))


def _whole_panels(piece: Tensor) -> Tensor:
    """The piece as bfloat16, with rows of zeros to fill its last panel."""
    weight = piece.bfloat16()
    if len(weight) % PANEL:
        weight = F.pad(weight, (0, 0, 0, -len(weight) % PANEL))
    return weight.contiguous()


def _kernels() -> Immediate:
    kernels = cpu_kernels()
    assert kernels is not None  # or no weight would have been planned
    return kernels
