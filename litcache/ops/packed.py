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

# As in csrc/packed.h.
PANEL = 16  # rows that are interleaved
GROUP = 32  # columns that share a scale

_SCALE_BYTES = 2  # a float16

# A group's largest weight is tried at each of these codes, and the scale that then fits best is kept.
_PEAKS = {8: [-128 + step * 0.5 for step in range(8)], 4: [-9 + step * 0.25 for step in range(8)]}


class Packed(NamedTuple):
    """A quantised matrix, or a stack of them for experts.

    Each has `rows` and `columns`. The codes pad it with zeros to whole panels and groups.
    """

    codes: Tensor  # uint8 [matrices, panels, groups, bytes of a block]
    rows: int
    columns: int
    dtype: torch.dtype = torch.float32  # of the activations that a lookup starts

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def bits(self) -> int:
        """The bits of a code, which follow from the size of a block."""
        code_bytes = self.codes.size(-1) // PANEL - _SCALE_BYTES
        return code_bytes * 8 // GROUP

    def widen(self, start: int, stop: int) -> Tensor:
        """Rows [start, stop) of the first matrix, as float32."""
        panels = self.codes[0, start // PANEL : _divide_up(stop, PANEL)]
        rows = _decode(panels, self.bits).flatten(0, 1)
        skipped = start % PANEL
        return rows[skipped : skipped + stop - start, : self.columns]

    def lookup(self, indices: Tensor) -> Tensor:
        """The rows of the first matrix at these indices, as float32."""
        flat = indices.flatten()
        panels = _decode(self.codes[0, flat // PANEL], self.bits)
        rows = panels[torch.arange(len(flat), device=flat.device), flat % PANEL, : self.columns]
        return rows.view(*indices.shape, self.columns)


Weight = Tensor | Packed


def as_weight(weight: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Weight:
    """A parameter as the operators take it. One of bytes holds codes, and so needs to be told its shape."""
    return Packed(weight, rows, columns, dtype) if weight.dtype == torch.uint8 else weight


def storage_shape(stack: int, rows: int, columns: int, bits: int) -> tuple[int, ...]:
    """The shape of `Packed.codes` for `stack` matrices that have `rows` in all."""
    panels = _divide_up(rows, stack * PANEL)
    groups = _divide_up(columns, GROUP)
    block_bytes = PANEL * (_SCALE_BYTES + GROUP * bits // 8)
    return stack, panels, groups, block_bytes


def quantize(weight: Tensor, bits: int) -> Tensor:
    """Quantises [rows, columns] to [panels, groups, bytes of a block], with the CPU kernels if they are built."""
    padding = (0, -weight.size(1) % GROUP, 0, -len(weight) % PANEL)
    if any(padding):
        weight = F.pad(weight, padding)
    library = best_library()
    if library is None:
        return quantize_in_torch(weight, bits)
    if weight.dtype == torch.float64:
        weight = weight.float()
    codes = torch.empty(storage_shape(1, len(weight), weight.size(1), bits)[1:], dtype=torch.uint8)
    peaks = torch.tensor(_PEAKS[bits], dtype=torch.float32)
    kernels = Immediate(library, torch.get_num_threads())
    kernels.emit(f"quantize_weights_{bits}", codes.flatten(1), weight.contiguous(), peaks)
    return codes


def quantize_in_torch(weight: Tensor, bits: int) -> Tensor:
    """The reference for `quantize`. The weight must already be padded to whole panels and groups."""
    groups = weight.float().view(-1, PANEL, weight.size(1) // GROUP, GROUP)
    groups = groups.transpose(1, 2)  # [panels, groups, rows of a panel, columns of a group]
    scales = _best_scales(groups, bits)
    codes = _round_to_codes(groups, scales, bits)
    if bits == 8:
        by_row = codes.to(torch.int8).view(torch.uint8).unflatten(-1, (-1, 2))
    else:
        unsigned = (codes + 8).to(torch.uint8)
        low, high = unsigned.unflatten(-1, (-1, 2, 4)).unbind(-2)
        by_row = low | high << 4
    scale_bytes = scales.squeeze(-1).half().view(torch.uint8)
    code_bytes = by_row.transpose(2, 3).flatten(2)
    return torch.cat([scale_bytes, code_bytes], dim=-1)


def _best_scales(groups: Tensor, bits: int) -> Tensor:
    """For each group, the scale with the least squared error of those that `_PEAKS` lead to."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best_scale = torch.zeros_like(extreme)
    least_error = torch.full_like(extreme, torch.inf)
    for peak in _PEAKS[bits]:
        codes = _round_to_codes(groups, extreme / peak, bits)
        least_squares = (groups * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp(min=1)
        scale = least_squares.half().float()  # as it will be stored
        error = (groups - scale * codes).square().sum(-1, keepdim=True)
        best_scale = torch.where(error >= least_error, best_scale, scale)
        least_error = torch.minimum(error, least_error)
    return best_scale


def _round_to_codes(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The nearest signed codes, as floats. A scale of zero gives zeros."""
    limit = 2 ** (bits - 1)
    return (groups / scales).nan_to_num(0, 0, 0).round().clamp(-limit, limit - 1)


def _decode(blocks: Tensor, bits: int) -> Tensor:
    """Widens [panels, groups, bytes of a block] to float32 [panels, rows, columns]."""
    scales = blocks[..., : _SCALE_BYTES * PANEL].contiguous().view(torch.float16)
    codes = blocks[..., _SCALE_BYTES * PANEL :]
    if bits == 8:
        values = codes.view(torch.int8).unflatten(-1, (-1, PANEL, 2))
    else:
        halves = codes.unflatten(-1, (-1, PANEL, 4))
        values = torch.cat([halves & 15, halves >> 4], dim=-1).view(torch.int8) - 8
    by_row = values.permute(0, 3, 1, 2, 4).flatten(3)  # [panels, rows, groups, columns of a group]
    widened: Tensor = by_row * scales.float().mT.unsqueeze(-1)
    return widened.flatten(2)


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size
