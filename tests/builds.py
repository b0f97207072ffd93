"""The builds of the kernels that the tests take: the installed ones, or those that .ci/instruction_sets names.

LITCACHE_TEST_LIBRARY has their files, separated as in PATH. If they are for another processor, LITCACHE_TEST_DRIVER
has the command that runs csrc/driver.cpp in an emulator.
"""

import atexit
import ctypes
import os
import shlex
import struct
import subprocess
import weakref
from pathlib import Path

import numpy as np
import torch

from litcache.ops.library import Library, runnable_libraries

ALIGNMENT = 64

# Each storage whose address anyone has asked for, by its start. Only these can be named in a call.
_storages = weakref.WeakValueDictionary()
# Those of them that hold int64, and so perhaps further addresses.
_tables = weakref.WeakValueDictionary()
_data_ptr = torch.Tensor.data_ptr


def libraries_under_test():
    files = [Path(file) for file in os.environ.get("LITCACHE_TEST_LIBRARY", "").split(os.pathsep) if file]
    driver = shlex.split(os.environ.get("LITCACHE_TEST_DRIVER", ""))
    if not files:
        return runnable_libraries()
    return {file.stem: EmulatedLibrary(file, driver) if driver else Library(file) for file in files}


class EmulatedLibrary:
    """Stands in for a `Library`. It writes each run out as a case for the driver, with all the memory that it names."""

    def __init__(self, file, driver):
        torch.Tensor.data_ptr = _noting_data_ptr
        self._driver = subprocess.Popen([*driver, file], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self._driver.communicate)

    def find_kernel(self, name, argument_bytes):
        self._send(struct.pack("c7x2q", b"f", argument_bytes, len(name)), name.encode())
        (index,) = struct.unpack("q", self._receive(8))
        assert index >= 0, f"The build has no kernel {name} of {argument_bytes} bytes."
        return index

    def run(self, calls, threads):
        case = Case(calls)
        pointers = np.array(case.pointers, np.int64)
        header = struct.pack("c7x4q", b"r", threads, len(calls), len(case.image), len(pointers))
        self._send(header, case.image, pointers.tobytes())
        case.write_back(self._receive(len(case.image)))

    def _send(self, *pieces):
        self._driver.stdin.writelines(pieces)
        self._driver.stdin.flush()

    def _receive(self, size):
        data = self._driver.stdout.read(size)
        assert len(data) == size, f"The driver ended with status {self._driver.wait()}."
        return data


class Case:
    """Calls, and after them every storage that they reach, as one image of memory.

    Attributes:
        pointers: Each place in the image that holds an address, with the place that this now stands for.
    """

    def __init__(self, calls):
        self.image = bytearray(calls)
        self.pointers = []
        self._alive = sorted(_storages.items())
        self._starts = np.array([start for start, _ in self._alive])
        self._ends = np.array([start + storage.nbytes() for start, storage in self._alive])
        self._offsets = {}  # by index in `_alive`
        self._follow_pointers(0, len(calls))

    def write_back(self, image):
        """Copies what the kernels left in the image to the storages."""
        for index, offset in self._offsets.items():
            start, storage = self._alive[index]
            ctypes.memmove(start, image[offset : offset + storage.nbytes()], storage.nbytes())

    def _follow_pointers(self, offset, size):
        words = np.frombuffer(self.image[offset : offset + size], np.int64)
        owners = np.searchsorted(self._starts, words, "right") - 1
        # An empty run of entries may begin where its storage ends.
        for i in np.flatnonzero((owners >= 0) & (words <= self._ends[owners])):
            target = self._offset_of(owners[i]) + words[i] - self._starts[owners[i]]
            self.pointers.append((offset + 8 * i, target))

    def _offset_of(self, index):
        if index not in self._offsets:
            start, storage = self._alive[index]
            self.image += bytes((start - len(self.image)) % ALIGNMENT)
            self._offsets[index] = len(self.image)
            self.image += ctypes.string_at(start, storage.nbytes())
            if start in _tables:
                self._follow_pointers(self._offsets[index], storage.nbytes() // 8 * 8)
        return self._offsets[index]


def _noting_data_ptr(tensor):
    storage = tensor.untyped_storage()
    if storage.data_ptr():
        _storages[storage.data_ptr()] = storage
        if tensor.dtype == torch.int64:
            _tables[storage.data_ptr()] = storage
    return _data_ptr(tensor)
