"""What the three methods have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Float32Module(nn.Module):
    """Moves with the model, but is never cast: rounding would erase small updates."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def uncast(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(uncast, recurse)  # type: ignore[no-untyped-call]


class Adapter(ABC):
    """A handle on the modules that one method has attached to a model."""

    method: str

    @abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """Those that training changes."""

    @abstractmethod
    def files(self, base_model: str) -> dict[str, bytes]:
        """By name, with the config last, since it is what marks a folder as finished."""
