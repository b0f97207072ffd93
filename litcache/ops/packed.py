"""Weights as 8-bit or 4-bit codes, with a float16 scale for each group of 32 in a row.

Rows are interleaved in panels of 16, so that a product needs no horizontal sums. A block holds one group of one panel:
the 16 scales, and then the codes, a few columns of every row at a time. At 8 bits that is two signed bytes. At 4 bits
it is four bytes, with four columns in their low halves and the next four in their high halves, each 8 above its value.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.library import best_library
from litcache.ops.program import Immediate

PANEL, GROUP = 16, 32  # as in csrc/packed.h

# A group's largest weight is tried at each of these codes, and the scale that then fits best is kept.
_PEAKS = {8: [-128 + step * 0.5 for step in range(8)], 4: [-9 + step * 0.25 for step in range(8)]}


class Packed(NamedTuple):
    """A stack of matrices, each of this many rows and columns, which the codes pad with zeros."""

    codes: Tensor  # uint8 [matrices, panels, groups, bytes of a block]
    rows: int
    columns: int
    dtype: torch.dtype = torch.float32  # of the activations that a lookup starts

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def bits(self) -> int:
        return (self.codes.size(-1) // PANEL - 2) * 8 // GROUP

    def widen(self, start: int, stop: int) -> Tensor:
        """Rows [start, stop) of the first matrix, as float32."""
        first = start // PANEL
        rows = _decode(self.codes[0, first : -(-stop // PANEL)], self.bits).flatten(0, 1)
        return rows[start - first * PANEL : stop - first * PANEL, : self.columns]

    def lookup(self, indices: Tensor) -> Tensor:
        flat = indices.flatten()
        panels = _decode(self.codes[0, flat // PANEL], self.bits)
        rows = panels[torch.arange(len(flat), device=flat.device), flat % PANEL, : self.columns]
        return rows.view(*indices.shape, self.columns)


Weight = Tensor | Packed


def as_weight(weight: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Weight:
    return Packed(weight, rows, columns, dtype) if weight.dtype == torch.uint8 else weight


def storage_shape(stack: int, rows: int, columns: int, bits: int) -> tuple[int, ...]:
    return stack, -(-rows // stack // PANEL), -(-columns // GROUP), PANEL * (2 + GROUP * bits // 8)


def quantize(weight: Tensor, bits: int) -> Tensor:
    """[rows, columns] -> [panels, groups, bytes of a block]."""
    if any(padding := (0, -weight.size(1) % GROUP, 0, -len(weight) % PANEL)):
        weight = F.pad(weight, padding)
    library = best_library()
    if library is None:
        return quantize_in_torch(weight, bits)
    codes = torch.empty(storage_shape(1, len(weight), weight.size(1), bits)[1:], dtype=torch.uint8)
    weight = weight.float() if weight.dtype == torch.float64 else weight
    operands = codes.flatten(1), weight.contiguous(), torch.tensor(_PEAKS[bits], dtype=torch.float32)
    Immediate(library, torch.get_num_threads()).emit(f"quantize_weights_{bits}", *operands)
    return codes


def quantize_in_torch(weight: Tensor, bits: int) -> Tensor:
    groups, top = weight.float().view(-1, PANEL, weight.size(1) // GROUP, GROUP).transpose(1, 2), 2 ** (bits - 1)
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))

    def rounded(scale: Tensor) -> Tensor:
        return (groups / scale).nan_to_num(0, 0, 0).round().clamp(-top, top - 1)

    best, least = torch.zeros_like(extreme), torch.full_like(extreme, torch.inf)
    for peak in _PEAKS[bits]:
        codes = rounded(extreme / peak)
        fitted = (groups * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp(min=1)
        scale = fitted.half().float()
        error = (groups - scale * codes).square().sum(-1, keepdim=True)
        best, least = torch.where(error >= least, best, scale), torch.minimum(error, least)
    if bits == 8:
        by_row = rounded(best).to(torch.int8).view(torch.uint8).unflatten(-1, (-1, 2))
    else:
        low, high = (rounded(best) + 8).to(torch.uint8).unflatten(-1, (-1, 2, 4)).unbind(-2)
        by_row = low | high << 4
    return torch.cat([best.squeeze(-1).half().view(torch.uint8), by_row.transpose(2, 3).flatten(2)], dim=-1)


def _decode(blocks: Tensor, bits: int) -> Tensor:
    """[panels, groups, bytes of a block] -> [panels, rows, columns]."""
    scales, codes = blocks[..., : 2 * PANEL].contiguous().view(torch.float16), blocks[..., 2 * PANEL :]
    if bits == 8:
        values = codes.view(torch.int8).unflatten(-1, (-1, PANEL, 2))
    else:
        halves = codes.unflatten(-1, (-1, PANEL, 4))
        values = torch.cat([halves & 15, halves >> 4], dim=-1).view(torch.int8) - 8
    widened: Tensor = values.permute(0, 3, 1, 2, 4).flatten(3) * scales.float().mT.unsqueeze(-1)
    return widened.flatten(2)
