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
Blocks = defaultdict[int, list[np.ndarray]]  # pieces of memory, by their size

_MATRIX = struct.Struct("5q")  # address, rows, columns, row stride and type
_INTEGER = struct.Struct("q")
_FLOAT = struct.Struct("d")
_ALIGNMENT = 64  # bytes
# Python handles Ctrl-C only between runs of the kernels, so a run is cut after about this many multiplications.
_WORK_PER_SEGMENT = 2**34


def _pack(argument: Argument) -> bytes:
    """An argument as the bytes of its field in a kernel's struct. A tensor is a matrix, and None an empty one."""
    if argument is None:
        return _MATRIX.pack(0, 0, 0, 0, 0)
    if isinstance(argument, int):  # this comes first since most are, and asking for a Tensor takes longer
        return _INTEGER.pack(argument)
    if isinstance(argument, Tensor):
        if not argument.is_cpu or argument.dtype not in DTYPE_CODES or not argument.numel():
            raise ValueError(f"The kernels cannot take {argument.dtype} {list(argument.shape)} on {argument.device}.")
        matrix = argument if argument.ndim == 2 else argument.view(-1, argument.size(-1))
        rows, columns = matrix.shape
        row_stride, column_stride = matrix.stride()
        if column_stride != 1 and columns > 1:
            raise ValueError("The kernels need the elements of a row to be adjacent.")
        return _MATRIX.pack(matrix.data_ptr(), rows, columns, row_stride, DTYPE_CODES[matrix.dtype])
    if isinstance(argument, float):
        return _FLOAT.pack(argument)
    return _INTEGER.pack(argument)


class Immediate:
    """Sends each call to the CPU kernels as it is made. `Program` has the same methods, and records instead."""

    def __init__(self, library: Library, threads: int) -> None:
        self.library = library
        self.threads = threads
        self.constants: dict[object, Any] = {}  # see `ops.constant`

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """An uninitialised buffer for a kernel to write."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def activation(self, x: Tensor) -> Tensor:
        """Makes x contiguous float32, since a user's module or hook may have returned any type or layout."""
        return x.float().contiguous()

    def emit(self, kernel: str, *arguments: Argument, work: int = 0) -> None:
        """Calls a kernel. The arguments are the fields of its struct, in order, and `work` counts multiplications."""
        self.library.run(self._encode(kernel, arguments), self.threads)

    def call(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """Calls a Python function between kernels. Its result has the given shape."""
        return function(*inputs)

    def _encode(self, kernel: str, arguments: Sequence[Argument]) -> bytes:
        """A call as `Library.run` reads it: the kernel's index, and then its struct."""
        packed = b"".join(map(_pack, arguments))
        return _INTEGER.pack(self.library.find_kernel(kernel, len(packed))) + packed


class Program(Immediate):
    """Records calls on fixed buffers, to be replayed by `run`. Nothing is computed before that.

    Consecutive kernel calls are joined into a segment, which the library runs without returning to Python. That has
    nothing to do with a cache's `Segment`.

    Args:
        parent: Gives the library, the threads and the constants.
        spare: The `unused` memory of a program that will not run again. This one takes its blocks from there first,
            because clearing new pages takes the system up to a tenth of a prefill's time.

    Attributes:
        calls_python: Whether any of its steps is a callback into Python.
        unused: Its blocks that no tensor holds.
    """

    def __init__(self, parent: Immediate, spare: Blocks | None = None) -> None:
        super().__init__(parent.library, parent.threads)
        self.constants = parent.constants
        self.calls_python = False
        self._steps: list[bytes | Callable[[], None]] = []  # closed segments, and callbacks into Python
        self._open_segment: list[bytes] = []
        self._open_work = 0
        self._blocks: dict[int, np.ndarray] = {}  # all the memory that it owns, by address
        self.unused: Blocks = defaultdict(list)
        self._spare: Blocks = spare or defaultdict(list)
        self._borrowed: list[torch.UntypedStorage] = []  # others' memory, kept alive since calls hold its address

    def new(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Leases a block of the program's memory, for as long as Python holds the tensor.

        After that no later call can name the block, so it is handed out again. A few blocks thus serve all layers, and
        stay in the processor's cache.
        """
        size = math.prod(shape) * dtype.itemsize
        block_size = 1 << (size - 1).bit_length()  # a power of two, so that steps of other lengths can use it
        unused = self.unused[block_size]
        block = unused.pop() if unused else self._add_block(block_size)
        lease = block[:size]
        give_back = weakref.finalize(lease, unused.append, block)
        give_back.atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape)

    def activation(self, x: Tensor) -> Tensor:
        """Returns x itself, since a conversion by PyTorch would not be replayed."""
        if x.dtype != torch.float32:
            raise ValueError(f"Recorded activations are float32, not {x.dtype}.")
        return x

    def emit(self, kernel: str, *arguments: Argument, work: int = 0) -> None:
        self._open_segment.append(self._encode(kernel, arguments))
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
        self.calls_python = True
        return out

    def run(self) -> None:
        """Replays all that was recorded, on whatever the buffers now hold."""
        self._close_segment()
        self._spare.clear()
        for step in self._steps:
            if isinstance(step, bytes):
                self.library.run(step, self.threads)
            else:
                step()

    def _add_block(self, size: int) -> np.ndarray:
        if self._spare[size]:
            block = self._spare[size].pop()
        else:
            raw = np.empty(size + _ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % _ALIGNMENT
            block = raw[start : start + size]
        self._blocks[block.ctypes.data] = block
        return block

    def _alias(self, x: Tensor) -> Tensor:
        """A tensor on the same memory as x that does not keep its block leased."""
        block = self._blocks.get(x.untyped_storage().data_ptr())
        if block is None:
            return x
        return torch.from_numpy(block).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    def _close_segment(self) -> None:
        if self._open_segment:
            self._steps.append(b"".join(self._open_segment))
        self._open_segment = []
        self._open_work = 0
