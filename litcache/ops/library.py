"""Finds the compiled kernels, and picks the instruction set that this processor runs best."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP threads)

from litcache.errors import check_choice, first_line

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # best first


class Library:
    """One build of csrc/library.cpp."""

    def __init__(self, path: Path) -> None:
        self._c = ctypes.CDLL(str(path))
        self._c.litcache_find_kernel.argtypes = [ctypes.c_char_p, ctypes.c_int64]
        self._c.litcache_find_kernel.restype = ctypes.c_int64
        self._c.litcache_run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
        self._c.litcache_run.restype = self._c.litcache_supports.restype = ctypes.c_bool

    def supports(self, instruction_set: str) -> bool:
        return bool(self._c.litcache_supports(instruction_set.encode()))

    def find_kernel(self, name: str, argument_bytes: int) -> int:
        index: int = self._c.litcache_find_kernel(name.encode(), argument_bytes)
        if index < 0:
            raise RuntimeError(f"The compiled kernel {name!r} does not match this code. Install litcache again.")
        return index

    def run(self, calls: bytes, threads: int) -> None:
        if not self._c.litcache_run(calls, len(calls), threads):
            raise MemoryError("No memory is left for the kernels' scratch space.")


@functools.cache
def runnable_libraries() -> dict[str, Library]:
    """By instruction set, best first. Warns, once, if there are none."""
    # An editable install keeps the built files in a second folder.
    folders = sys.modules[__package__].__path__
    files = {
        name: list(filter(Path.exists, (Path(folder, f"libkernels_{name}.so") for folder in folders)))
        for name in INSTRUCTION_SETS
    }
    reason = "they were not built"
    try:
        if files["portable"]:
            portable = Library(files["portable"][0])
            return {name: Library(paths[0]) for name, paths in files.items() if paths and portable.supports(name)}
    except OSError as error:
        reason = first_line(error)
    warnings.warn(
        f"Running on PyTorch's operators, several times slower than litcache's own kernels ({reason}). "
        "Install GCC or Clang, then install litcache again.",
        stacklevel=2,
    )
    return {}


def best_library() -> Library | None:
    libraries = runnable_libraries()
    if libraries and (forced := os.environ.get("LITCACHE_ISA")):
        check_choice("LITCACHE_ISA", forced, libraries)
        return libraries[forced]
    return next(iter(libraries.values()), None)
