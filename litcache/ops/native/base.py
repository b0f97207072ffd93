"""What all the CPU operators share: where their calls go, and the checks of shapes, since the kernels check none."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from litcache.ops.packed import Weight
from litcache.ops.program import Immediate, Program
from litcache.ops.reference import Operators

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def require(condition: bool, operator: str, *operands: Weight | None) -> None:
    """Raises an error that lists the operands, unless the condition holds."""
    if not condition:
        found = ", ".join(f"{x.dtype} {list(x.shape)}" for x in operands if x is not None)
        raise ValueError(f"The operands of {operator} do not fit together: {found}.")


def is_weight(weight: Tensor | None, *shape: int) -> bool:
    """Whether an optional weight is absent, or else holds contiguous floats of this shape."""
    return weight is None or (weight.shape == shape and weight.dtype in FLOAT_TYPES and weight.is_contiguous())


def row_count(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


class KernelCaller(Operators):
    """Turns operators into calls to the C++ kernels, which `target` either runs at once or records.

    A recorded tensor has no values yet, so no method may read an activation or compute on it with PyTorch. Views are
    fine.
    """

    def __init__(self, target: Immediate) -> None:
        super().__init__(target.constants)
        self.target = target
        self.new = target.new
        self.activation = target.activation
        self.emit = target.emit

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return self.target.call(function, inputs, shape)

    def recording(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        recorded: dict[tuple[torch.Size, ...], tuple[Program, list[Tensor], Tensor]] = {}

        def replay(*tensors: Tensor) -> Tensor:
            shapes = tuple([x.shape for x in tensors])
            if shapes not in recorded:
                program = Program(self.target)
                types = [torch.float32 if x.is_floating_point() else x.dtype for x in tensors]
                buffers = [program.new(*shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True)]
                recorded[shapes] = program, buffers, function(type(self)(program), *buffers)
            program, buffers, output = recorded[shapes]
            for buffer, x in zip(buffers, tensors, strict=True):
                buffer.copy_(x)
            program.run()
            return output.clone()

        return replay

    def heads_side_by_side(self, x: Tensor) -> Tensor:
        """Views [tokens, heads, size] as the matrix that the kernels take, [tokens, heads * size]."""
        return self.activation(x).view(x.size(0), -1)
