"""Products with weights that are narrower than the activations, without a wide copy of all of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDENED_AT_ONCE = 2**22  # weights


def _blocks(weight: Tensor) -> tuple[Tensor, ...]:
    blocks: tuple[Tensor, ...] = weight.split(max(1, _WIDENED_AT_ONCE // weight.size(1)))
    return blocks


def _product(x: Tensor, weight: Tensor) -> Tensor:
    parts = [F.linear(x, block.to(x.dtype)) for block in _blocks(weight)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


class _FrozenProduct(torch.autograd.Function):
    """Widens again on the way back, where autograd would have kept every widened block."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _product(x, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        first, *others = blocks = _blocks(*context.saved_tensors)
        head, *rest = gradient.split([len(block) for block in blocks], dim=-1)
        total = head @ first.to(gradient.dtype)
        for part, block in zip(rest, others, strict=True):
            total += part @ block.to(gradient.dtype)
        return total, None


def widening_linear(x: Tensor, weight: Tensor) -> Tensor:
    frozen = x.requires_grad and not weight.requires_grad
    y: Tensor = _FrozenProduct.apply(x, weight) if frozen else _product(x, weight)  # type: ignore[no-untyped-call]
    return y
