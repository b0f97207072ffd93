"""The parameters of a recurrent layer that are never rounded."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

FLOAT32_PARAMETERS = ("A_log", "dt_bias", "D")


class KeepsDecayInFloat32(nn.Module):
    """Moves its `FLOAT32_PARAMETERS`, but never casts them: an error in a decay compounds with every token."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weights = [weight for name, weight in self.named_parameters(recurse=False) if name in FLOAT32_PARAMETERS]
        protected = weights + [weight.grad for weight in weights]

        def keeping_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is other for other in protected):
                return tensor.to(result.device)
            return result

        return super()._apply(keeping_float32, recurse)  # type: ignore[no-untyped-call]
