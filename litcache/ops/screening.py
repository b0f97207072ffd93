"""Finding the largest logit exactly, while reading less than half of a lossless head.

The screen is a copy of the head in 5.5 bits, with the mean row taken out. It estimates every logit. Let w be a row
less the mean, q its rounded copy, x the input, and r the input as the kernel rounds it. Cauchy-Schwarz then gives

    |w.x - q.r| <= |w - q| |x| + |q| |x - r|

The panel with the best estimate is computed exactly, and its largest logit is the bar. A row can beat the bar only if
its estimate plus this bound reaches it, so only the panels of such rows are read.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.ops.packed import PANEL, Packed, Packing, PartShape
from litcache.ops.rounding import FORMAT_OF_BITS, quantize

# The most rows of x that are screened. Beyond `Linear::kFewRows`, the whole product would sum in another order.
MOST_ROWS = 16

_BITS = 5  # on SmolLM2, 4 bits leave a fifth of the panels to read, and 5 bits a thirtieth
_WEIGHTS_AT_ONCE = 2**18
# The bound grows by this share of the norms for each column, which covers the rounding of all the float32 sums.
_ROUNDING = 4 * 2**-24


class Screen(NamedTuple):
    """A head's narrow copy, and the terms of the bound."""

    copy: Packed
    mean: Tensor  # [columns]
    errors: Tensor  # [rows]: |w - q|, with room for the rounding of floats
    norms: Tensor  # [rows]: |q|

    @classmethod
    def of(cls, head: Packed) -> "Screen":
        rows, columns = head.shape
        step = math.ceil(_WEIGHTS_AT_ONCE / columns / PANEL) * PANEL
        pieces = [(start, min(start + step, rows)) for start in range(0, rows, step)]
        mean = torch.stack([head.widen(*piece).sum(0) for piece in pieces]).sum(0) / rows

        format = FORMAT_OF_BITS[_BITS]
        packing = Packing((PartShape(format, rows, format.blocks(columns)),), columns)
        copy = packing.view(mean.new_empty(packing.nbytes, dtype=torch.uint8))
        errors, norms = mean.new_empty(2, rows)
        for start, stop in pieces:
            centred = (head.widen(start, stop) - mean).contiguous()
            copy.parts[0].codes[0, start // PANEL : math.ceil(stop / PANEL)] = quantize(centred, _BITS)
            rounded = copy.widen(start, stop)
            errors[start:stop] = (centred - rounded).norm(dim=1)
            norms[start:stop] = rounded.norm(dim=1)
        errors += _ROUNDING * columns * (errors + norms + mean.norm())
        return cls(copy, mean, errors, norms)
