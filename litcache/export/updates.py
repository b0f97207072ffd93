"""Keeping a LoRA's update through rounding.

The weights of a quantised base lie on a grid already. A small update moves each by less than half a step, so the
nearest code is its old one, and the finetune is gone. Dithered rounding keeps the update on average.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from litcache.ops.formats import Format

Rounding = Callable[..., Tensor]  # takes the keyword `dither`, and gives the bytes of some rows

_MOST_LOST = 0.1  # the share of the update that may be lost
_BEYOND_CHANCE = 5  # standard deviations


def round_keeping(update: Tensor, rows: Tensor, format: Format, rounding: Rounding) -> Tensor:
    """Rounds the rows, with dither only if the `update` that is in them would be lost without it."""
    encoded = rounding(dither=False)
    if not _undoes(format.decode(encoded) - rows, update):
        return encoded
    warnings.warn(
        "The nearest codes would erase the finetune, since its base is quantised already. They are dithered instead, "
        "which keeps it but adds noise. For less, choose a wider --quantize.",
        stacklevel=1,
    )
    return rounding(dither=True)


def _undoes(errors: Tensor, update: Tensor) -> bool:
    """Whether the errors point against the update, by more than unrelated ones could."""
    size = update.square().sum()
    products = errors * update
    by_chance = torch.linalg.vector_norm(products)
    return bool(-products.sum() > max(_MOST_LOST * size, _BEYOND_CHANCE * by_chance))
