"""Starting a Triton kernel, and putting its arguments in the form that it takes."""

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

ALL_REGISTERS = 255  # of a thread, for the large kernels: left to itself, the assembler would rather spill a few


def launch(kernel: str, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
    """Runs "module:name". A module that begins with a dot is in `triton_kernels/`. The constants are compiled in."""
    find_kernel(kernel)[grid](*arguments, **constants)


@functools.cache
def find_kernel(kernel: str) -> Any:
    """Imports it only now: Triton is slow to import, and may be missing where there is no GPU."""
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


def strided_rows(x: Tensor | None, dimensions: int = 1) -> tuple[Tensor | None, int]:
    """x as a matrix whose rows are its last dimensions, and their stride. A slice of wider rows is not copied."""
    if x is None:
        return None, 0
    matrix = x.reshape(-1, math.prod(x.shape[-dimensions:]))
    if matrix.size(1) > 1 and matrix.stride(1) != 1:
        matrix = matrix.contiguous()
    return matrix, matrix.stride(0)
