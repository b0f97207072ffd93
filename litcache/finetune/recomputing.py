"""Backpropagation through a long chain of steps, with the activations of only one or two in memory at a time.

`torch.utils.checkpoint` would do the same, but it keeps the nodes of every step's graph, which grow with the length.
Its reentrant form does not, but adds to each gradient several times in one backward pass, which DDP refuses.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

Carry = dict[Hashable, Tensor]  # all that one step hands to the next, always under the same names
Advance = Callable[[int, Carry], Carry]  # takes a step's number; it must give the same result each time

# A chain is cut into so many parts, and each of those again. So the carries that are kept grow with the logarithm of
# the length, and so does the number of times that a step is computed.
_PARTS = 8


def run_chain(advance: Advance, steps: range, carry: Carry, weights: Sequence[Tensor]) -> Carry:
    """Takes the steps in turn. The result has exact gradients for `carry`, and for the `weights` that the steps use."""
    if len(steps) == 1 or not torch.is_grad_enabled():
        for step in steps:
            carry = advance(step, carry)
        return carry
    size = math.ceil(len(steps) / _PARTS)
    *early, last = [steps[start : start + size] for start in range(0, len(steps), size)]
    for part in early:
        tensors = _Recomputed.apply(advance, part, list(carry), *carry.values(), *weights)  # type: ignore[no-untyped-call]
        carry = dict(zip(carry, tensors, strict=True))
    return run_chain(advance, last, carry, weights)  # the backward pass begins here, so its graph is worth keeping


def _detached(carry: Carry) -> Carry:
    return {name: tensor.detach().requires_grad_(tensor.requires_grad) for name, tensor in carry.items()}


class _Recomputed(torch.autograd.Function):
    """A part of a chain, which keeps only the carry that it began with, and is computed again on the way back."""

    @staticmethod
    def forward(ctx: Any, advance: Advance, steps: range, names: list[Hashable], *tensors: Tensor) -> Any:
        ctx.advance = advance
        ctx.steps = steps
        ctx.names = names
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        device = tensors[0].device.type
        ctx.autocast = (device, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None

        carry = _detached(dict(zip(names, tensors, strict=False)))
        with torch.enable_grad():  # as in the backward pass, because dropout depends on whether gradients are on
            for step in steps:
                carry = _detached(advance(step, carry))
        outputs = {name: carry[name].detach() for name in names}
        ctx.mark_non_differentiable(*(outputs[name] for name in names if not carry[name].requires_grad))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        before = _detached(dict(zip(ctx.names, tensors, strict=False)))
        weights = tensors[len(before) :]
        autocast = torch.autocast(*ctx.autocast) if ctx.autocast else torch.autocast("cpu", enabled=False)
        with torch.enable_grad(), autocast:
            after = run_chain(ctx.advance, ctx.steps, before, weights)

        given = {name: gradient for name, gradient in zip(ctx.names, gradients, strict=True) if gradient is not None}
        inputs = [*before.values(), *weights]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        outputs = [after[name] for name in given]
        found = iter(torch.autograd.grad(outputs, wanted, list(given.values()), allow_unused=True))
        input_gradients = [next(found) if tensor.requires_grad else None for tensor in inputs]
        return None, None, None, *input_gradients  # `advance`, `steps` and `names` have none
