"""Starting a Triton kernel, and putting its arguments in the form that it takes."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

ALL_REGISTERS = 255  # of a thread, for the large kernels: left to itself, the assembler would rather spill a few


def launch(kernel: str, grid: tuple[int, ...], **arguments: object) -> None:
    """Runs the kernel "module:name". A module that begins with a dot is in `triton_kernels/`.

    Arguments go by the names of the kernel's parameters. Those in capitals are compiled in.
    """
    find_kernel(kernel)[grid](**arguments)


@functools.cache
def find_kernel(kernel: str) -> Any:
    """Imports the kernel at its first use: Triton is slow to import, and may be missing where there is no GPU."""
    module, name = kernel.split(":")
    return getattr(importlib.import_module(module, "litcache.ops.triton_kernels"), name)


def element_type(dtype: torch.dtype) -> Any:
    """Triton's name for one of PyTorch's types."""
    import triton.language as tl

    return getattr(tl, str(dtype).removeprefix("torch."))


def block(size: int, least: int = 1) -> int:
    """Rounds a size up to a power of two, as Triton's blocks must be."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block_size: int) -> int:
    """How many blocks cover a size."""
    return -(-size // block_size)


def with_strides(**tensors: Tensor | None) -> dict[str, object]:
    """Two arguments for each tensor `x`: itself as a matrix, and `x_stride`, the distance between its rows.

    A row is the last dimension. A slice of wider rows is not copied.
    """
    arguments: dict[str, object] = {}
    for name, x in tensors.items():
        matrix = None if x is None else _as_matrix(x)
        arguments[name] = matrix
        arguments[f"{name}_stride"] = 0 if matrix is None else matrix.stride(0)
    return arguments


def _as_matrix(x: Tensor) -> Tensor:
    matrix = x.reshape(-1, x.size(-1))
    has_dense_rows = matrix.size(1) == 1 or matrix.stride(1) == 1
    return matrix if has_dense_rows else matrix.contiguous()
