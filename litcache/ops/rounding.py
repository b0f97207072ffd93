"""Rounding floats to Q8_0 and Q4_0 for `quantize`, and to Q5_0 for a screen, with a search for each group's scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.formats import FORMATS
from litcache.ops.packed import GROUP, PANEL, cpu_kernels, interleave_in_torch

FORMAT_OF_BITS = {8: FORMATS["Q8_0"], 5: FORMATS["Q5_0"], 4: FORMATS["Q4_0"]}

# A group's largest weight is tried at each of these codes, and the scale that then fits best is kept.
_PEAKS = {
    8: [-128 + step * 0.5 for step in range(8)],
    5: [-17 + step * 0.5 for step in range(4)],
    4: [-9 + step * 0.25 for step in range(8)],
}


def quantize(weight: Tensor, bits: int) -> Tensor:
    """Quantises [rows, columns] to [panels, bytes of a panel], with the CPU kernels if they are built."""
    padding = (0, -weight.size(1) % GROUP, 0, -len(weight) % PANEL)
    if any(padding):
        weight = F.pad(weight, padding)
    kernels = cpu_kernels()
    if kernels is None:
        return quantize_in_torch(weight, bits)
    if weight.dtype == torch.float64:
        weight = weight.float()
    panel_bytes = PANEL * FORMAT_OF_BITS[bits].row_bytes(weight.size(1))
    panels = kernels.new(len(weight) // PANEL, panel_bytes, dtype=torch.uint8)
    peaks = torch.tensor(_PEAKS[bits], dtype=torch.float32)
    kernels.emit(f"quantize_weights_{bits}", panels, weight.contiguous(), peaks)
    return panels


def quantize_in_torch(weight: Tensor, bits: int) -> Tensor:
    """The reference for `quantize`. The weight must already be padded to whole panels and groups."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = _best_scales(groups, bits)
    codes = _round_to_codes(groups, scales, bits)
    format = FORMAT_OF_BITS[bits]
    return interleave_in_torch(format, format.encode(codes.flatten(1), scale=scales))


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
