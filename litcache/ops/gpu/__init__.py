"""The operators on a CUDA device. They start the kernels of `triton_kernels/`, which serve steps of any size."""

import copy
import importlib.util
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from litcache.ops.gpu.attention import AttentionOperators
from litcache.ops.gpu.products import ProductOperators
from litcache.ops.gpu.recurrent import RecurrentOperators
from litcache.ops.gpu.rowwise import RowOperators
from litcache.ops.reference import Operators, SlotKind

# The operators that have both a kernel and a reference, so that each can be checked, and switched off, on its own.
STATELESS_KERNELS = (
    *("activate", "norm", "add_and_norm", "gated_norm", "rotation", "rope", "norm_and_rope", "hadamard"),
    *("linear", "lookup", "experts", "add_gumbel_noise"),
)


class GPUOperators(RowOperators, ProductOperators, AttentionOperators, RecurrentOperators):
    """Replaces most of the reference operators with faster ones. `Operators` says what each computes.

    Attributes:
        switched_off: The stateless operators and the kinds of slot that run on the reference after all.
        graph_repeater: What carries out `repeat`, if it has graphs.
    """

    def __init__(self, fuses: bool = True) -> None:
        super().__init__(constants={})
        self.fuses = fuses
        self.switched_off: set[str] = set()
        self.graph_repeater: Callable[[Hashable, Callable[..., None], Sequence[Tensor]], None] | None = None

    def switch_off(self, name: str) -> None:
        """Leaves one of the `STATELESS_KERNELS`, or one kind of slot, to the reference."""
        self.switched_off.add(name)
        if name in STATELESS_KERNELS:
            setattr(self, name, getattr(Operators(), name))

    def unsplit(self) -> "GPUOperators":
        """The same operators, attending as in a step that is large enough to fill the device."""
        operators = copy.copy(self)
        operators.programs = 1
        return operators

    def repeat(self, key: Hashable, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        (self.graph_repeater or super().repeat)(key, function, inputs)

    def has_kernels_for(self, kind: SlotKind) -> bool:
        return kind not in self.switched_off


def operators_for(device: torch.device, fuses: bool) -> GPUOperators | None:
    """The GPU operators, or None without CUDA and Triton. PyTorch's CUDA builds for Linux bring Triton."""
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        return GPUOperators(fuses)
    return None
