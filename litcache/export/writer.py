"""Writing a GGUF file whose rows arrive in any order."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from litcache.checkpoint.table import Shape

_Type = gguf.GGUFValueType
# llama.cpp insists on each key's type. Its counts and ids are unsigned.
_SCALAR_TYPES = {bool: _Type.BOOL, int: _Type.UINT32, float: _Type.FLOAT32, str: _Type.STRING}


class TensorWriter:
    """Puts rows of bytes in their places in an open file that has only its header so far."""

    def __init__(self, file: BinaryIO, sizes: Mapping[str, int]) -> None:
        self._file = file
        self._offsets = {}
        self.unwritten = dict(sizes)  # bytes of each tensor
        end = _aligned(file.seek(0, os.SEEK_END))
        for name, size in sizes.items():
            self._offsets[name] = end
            end += _aligned(size)
        file.truncate(end)

    def write(self, name: str, places: Tensor, rows: Tensor) -> None:
        """Writes rows of a tensor, given as uint8 [rows, bytes]. `places` has the index of each in the tensor."""
        places, order = places.sort()
        rows = rows[order]
        # Each stretch of consecutive places takes one write.
        starts = [0, *(torch.where(places.diff() != 1)[0] + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            self._file.seek(self._offsets[name] + int(places[start]) * rows.size(1))
            self._file.write(rows[start:stop].contiguous().numpy().data)
        self.unwritten[name] -= rows.numel()


def write_header(
    path: Path, architecture: str, metadata: Mapping[str, Any], shapes: Mapping[str, Shape], types: Mapping[str, str]
) -> dict[str, int]:
    """Writes the metadata and the list of tensors, and returns the size of each in bytes."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        _add(writer, key, value)
    sizes = {}
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        columns, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        sizes[name] = math.prod(shape) // columns * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return sizes


def _add(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), gguf.GGUFValueType[value.dtype.name.upper()])
    elif isinstance(value, np.ndarray):
        writer.add_key_value(key, value.tolist(), _Type.ARRAY, gguf.GGUFValueType[value.dtype.name.upper()])
    elif isinstance(value, list | tuple):
        writer.add_key_value(key, list(value), _Type.ARRAY)
    else:
        writer.add_key_value(key, value, _SCALAR_TYPES[type(value)])


def _aligned(size: int) -> int:
    padded: int = gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT)
    return padded
