"""What the recurrent layers whose state decays have in common: the delta rule and Mamba-2."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_FLOAT32_PARAMETERS = ("A_log", "dt_bias", "D")


class DecayingLayer(nn.Module):
    """A short convolution, and a state that each token decays by exp(-exp(A_log) * softplus(dt + dt_bias)).

    Casting the layer leaves its `_FLOAT32_PARAMETERS` alone, since an error in a decay compounds with every token.
    """

    conv_weight: nn.Parameter  # [channels, taps]
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.A_log.is_meta:
            return
        self.conv_weight.uniform_(-1, 1).mul_(self.conv_weight.size(1) ** -0.5)
        self.A_log.uniform_(1, 16).log_()
        self.dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()  # the inverse of softplus

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weights = [weight for name, weight in self.named_parameters(recurse=False) if name in _FLOAT32_PARAMETERS]
        protected = weights + [weight.grad for weight in weights]

        def keeping_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is other for other in protected):
                return tensor.to(result.device)
            return result

        return super()._apply(keeping_float32, recurse)  # type: ignore[no-untyped-call]
