"""Finds the compiled kernels, and picks the instruction set that this processor runs best."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import torch  # noqa: F401  (loaded first, so that the kernels share its OpenMP threads)

from litcache.errors import check_choice, first_line

INSTRUCTION_SETS = ("avx512", "avx_vnni", "avx2", "neon_dot", "neon", "portable")  # best first


class Library:
    """The compiled kernels for one instruction set: a build of csrc/library.cpp, loaded by ctypes."""

    def __init__(self, path: Path) -> None:
        self._c = ctypes.CDLL(str(path))
        self._c.litcache_find_kernel.argtypes = [ctypes.c_char_p, ctypes.c_int64]
        self._c.litcache_find_kernel.restype = ctypes.c_int64
        self._c.litcache_run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
        self._c.litcache_run.restype = ctypes.c_bool
        self._c.litcache_supports.restype = ctypes.c_bool

    def supports(self, instruction_set: str) -> bool:
        """Whether this processor can run the instruction set."""
        return bool(self._c.litcache_supports(instruction_set.encode()))

    def find_kernel(self, name: str, argument_bytes: int) -> int:
        """The index by which calls name a kernel. The size of its struct is checked, to catch a stale build."""
        index: int = self._c.litcache_find_kernel(name.encode(), argument_bytes)
        if index < 0:
            raise RuntimeError(f"The compiled kernel {name!r} does not match this code. Install litcache again.")
        return index

    def run(self, calls: bytes, threads: int) -> None:
        """Runs encoded calls in order."""
        if not self._c.litcache_run(calls, len(calls), threads):
            raise MemoryError("No memory is left for the kernels' scratch space.")


@functools.cache
def runnable_libraries() -> dict[str, Library]:
    """The builds that this processor can run, by instruction set, best first. Warns, once, if there are none."""
    files = _built_files()
    reason = "they were not built"
    remedy = "Install GCC or Clang, then install litcache again."
    checkout = Path(__file__).parents[2]
    if not files and (checkout / "CMakeLists.txt").exists():
        remedy = (
            f"This is the source in {checkout}, which hides any installed litcache. "
            "Install GCC or Clang and run `pip install -e .` there, or start Python in another folder."
        )
    try:
        if "portable" in files:
            portable = Library(files["portable"])  # the one build that is safe to ask on any processor
            return {name: Library(path) for name, path in files.items() if portable.supports(name)}
    except OSError as error:
        reason = first_line(error)
    warnings.warn(
        f"Running on PyTorch's operators, several times slower than litcache's own kernels ({reason}). {remedy}",
        stacklevel=2,
    )
    return {}


def best_library() -> Library | None:
    """The build that LITCACHE_ISA names, or else the fastest. It is None if no build can run."""
    libraries = runnable_libraries()
    forced = os.environ.get("LITCACHE_ISA")
    if libraries and forced:
        check_choice("LITCACHE_ISA", forced, libraries)
        return libraries[forced]
    return next(iter(libraries.values()), None)


def _built_files() -> dict[str, Path]:
    """The file of each instruction set that was built, best first."""
    # An editable install keeps the built files in a second folder.
    folders = sys.modules[__package__].__path__
    files: dict[str, Path] = {}
    for name in INSTRUCTION_SETS:
        for folder in folders:
            path = Path(folder, f"libkernels_{name}.so")
            if path.exists():
                files.setdefault(name, path)
    return files
