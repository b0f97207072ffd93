"""Where native calls go: straight to the kernels, or into a program that can be run again and again."""

import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litcache.ops.library import Library

# As `DType` in csrc/kernel.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int64: 3, torch.uint8: 4}

Argument = Tensor | int | float | None

_MATRIX, _INTEGER, _FLOAT = struct.Struct("5q"), struct.Struct("q"), struct.Struct("d")
_ALIGNMENT = 64
# Python handles Ctrl-C only between runs of the kernels, so a run is cut after about this many multiplications.
_WORK_PER_SEGMENT = 2**34


def _pack(argument: Argument) -> bytes:
    if argument is None:
        return _MATRIX.pack(0, 0, 0, 0, 0)
    if isinstance(argument, Tensor):
        if not argument.is_cpu or argument.dtype not in DTYPE_CODES or not argument.numel():
            raise ValueError(f"The kernels cannot take {argument.dtype} {list(argument.shape)} on {argument.device}.")
        matrix = argument if argument.ndim == 2 else argument.view(-1, argument.size(-1))
        (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
        if column_stride != 1 and columns > 1:
            raise ValueError("The kernels need the elements of a row to be adjacent.")
        return _MATRIX.pack(matrix.data_ptr(), rows, columns, row_stride, DTYPE_CODES[matrix.dtype])
    if isinstance(argument, float):
        return _FLOAT.pack(argument)
    return _INTEGER.pack(argument)


class Immediate:
    """Runs each call as it is made."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.threads = threads
        self.constants: dict[object, Any] = {}  # see `ops.constant`

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def activation(self, x: Tensor) -> Tensor:
        """x as the kernels take it: a user's module or hook may have returned any type or layout."""
        return x.float().contiguous()

    def emit(self, kernel: str, *arguments: Argument, work: int = 0) -> None:
        """The arguments are the fields of the kernel's struct, in order."""
        self.library.run(self._encode(kernel, arguments), self.threads)

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return function(*inputs)

    def _encode(self, kernel: str, arguments: Sequence[Argument]) -> bytes:
        packed = b"".join(map(_pack, arguments))
        return _INTEGER.pack(self.library.find_kernel(kernel, len(packed))) + packed


class Program(Immediate):
    """Records calls on fixed buffers. Nothing is computed before `run`."""

    def __init__(self, parent: Immediate) -> None:
        super().__init__(parent.library, parent.threads)
        self.constants = parent.constants
        self._steps: list[bytes | Callable[[], None]] = []
        self._open: list[bytes] = []
        self._open_work = 0
        self._blocks: dict[int, np.ndarray] = {}
        self._unused: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._borrowed: list[torch.UntypedStorage] = []

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Once Python drops a buffer, no later call can name it, so it is handed out again: they stay in cache."""
        size = math.prod(shape) * dtype.itemsize
        unused = self._unused[size]
        if not unused:
            raw = np.empty(size + _ALIGNMENT, np.uint8)
            unused.append(raw[-raw.ctypes.data % _ALIGNMENT :][:size])
            self._blocks[unused[0].ctypes.data] = unused[0]
        block = unused.pop()
        lease = block.view()
        weakref.finalize(lease, unused.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

    def activation(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            raise ValueError(f"Recorded activations are float32, not {x.dtype}.")
        return x

    def emit(self, kernel: str, *arguments: Argument, work: int = 0) -> None:
        self._open.append(self._encode(kernel, arguments))
        storages = (argument.untyped_storage() for argument in arguments if isinstance(argument, Tensor))
        self._borrowed += [storage for storage in storages if storage.data_ptr() not in self._blocks]
        self._open_work += work
        if self._open_work > _WORK_PER_SEGMENT:
            self._close_segment()

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        out = self.new(*shape)
        # Aliases that hold no lease, or every layer's inputs would stay allocated.
        result, *arguments = map(self._alias, (out, *inputs))

        def callback() -> None:
            result.copy_(function(*(argument.clone() for argument in arguments)))  # the function may keep them

        self._close_segment()
        self._steps.append(callback)
        return out

    def run(self) -> None:
        self._close_segment()
        for step in self._steps:
            if isinstance(step, bytes):
                self.library.run(step, self.threads)
            else:
                step()

    def _alias(self, x: Tensor) -> Tensor:
        block = self._blocks.get(x.untyped_storage().data_ptr())
        if block is None:
            return x
        return torch.from_numpy(block).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    def _close_segment(self) -> None:
        if self._open:
            self._steps.append(b"".join(self._open))
        self._open, self._open_work = [], 0
