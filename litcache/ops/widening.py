"""Products with weights that are narrower than the activations, without a wide copy of all of them."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.packed import PANEL, Packed, Weight

_WIDENED_AT_ONCE = 2**22  # weights


def _blocks(weight: Weight, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Yields the weight in `dtype`, a few whole panels at a time, each with the slice of rows that it covers."""
    rows, columns = weight.shape
    step = max(1, _WIDENED_AT_ONCE // columns // PANEL) * PANEL
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        block = weight.widen(start, stop) if isinstance(weight, Packed) else weight[start:stop]
        yield slice(start, stop), block.to(dtype)


def _product(x: Tensor, weight: Weight) -> Tensor:
    parts = [F.linear(x, block) for _, block in _blocks(weight, x.dtype)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


class _FrozenProduct(torch.autograd.Function):
    """A product with a weight that is not trained.

    The backward pass widens the weight again, where autograd would have kept every widened block.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Weight) -> Tensor:
        context.weight = weight
        return _product(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        products = (gradient[..., rows] @ block for rows, block in _blocks(context.weight, gradient.dtype))
        total = next(products)
        for product in products:
            total += product
        return total, None


def widening_linear(x: Tensor, weight: Weight) -> Tensor:
    """Computes `F.linear(x, weight)` in the type of x."""
    is_frozen = isinstance(weight, Packed) or not weight.requires_grad
    if not (x.requires_grad and is_frozen):
        return _product(x, weight)
    y: Tensor = _FrozenProduct.apply(x, weight)  # type: ignore[no-untyped-call]
    return y
