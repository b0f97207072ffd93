"""The file or files of one model: a large one is split into parts, of which the first has the metadata."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from litcache.checkpoint.gguf.header import FileTensor, damaged, read_header
from litcache.checkpoint.sources import FLOAT_TYPES, check_unchanged, file_version
from litcache.errors import LitCacheError

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_MAX_PARTS = 1024


def part_names(name: str) -> Sequence[str]:
    """The names of all the parts, given that of any. A file that is not split is its own only part."""
    match = _PART.fullmatch(name)
    if match is None or not 1 <= int(match["number"]) <= int(match["count"]) <= _MAX_PARTS:
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


class GgufFiles:
    """The metadata and the tensors of all parts. Nothing stays open, and a file that changes meanwhile is refused.

    Attributes:
        path: The path of the first part.
    """

    def __init__(self, path: Path) -> None:
        parts = [path.with_name(name) for name in part_names(path.name)]
        if missing := [part for part in parts if not part.is_file()]:
            raise LitCacheError(f"{missing[0]} is missing. Download all {len(parts)} parts into one folder.")
        self.path = parts[0]
        self._versions = {part.absolute(): file_version(part) for part in parts}
        self.tensors: dict[str, FileTensor] = {}
        for number, part in enumerate(parts):
            metadata, tensors = read_header(part)
            place = (metadata.get("split.no", 0), metadata.get("split.count", 1))
            if not all(type(value) is int for value in place):
                raise damaged(part, "split.no or split.count is no number")
            if (place[0], max(place[1], 1)) != (number, len(parts)):  # a merged file has a count of 0
                raise LitCacheError(
                    f"{part} is part {place[0] + 1} of {place[1]}, but is not named so. Give each part its original "
                    "name, which ends like -00001-of-00002.gguf."
                )
            if twice := tensors.keys() & self.tensors.keys():
                raise damaged(part, f"{min(twice)} is in an earlier part too")
            self.tensors |= {name: tensor._replace(file=part.absolute()) for name, tensor in tensors.items()}
            if number == 0:
                self.metadata = metadata

    def row_bytes(self, name: str, start: int, stop: int) -> Tensor:
        """Rows as they are stored, with all dimensions but the last counted as rows.

        Each call maps just those, so their pages stop counting as our memory once the result is dropped.
        """
        tensor = self.tensors[name]
        check_unchanged(tensor.file, self._versions[tensor.file])
        width = tensor.nbytes // math.prod(tensor.shape[:-1])
        if start == stop:
            return torch.empty(0, width, dtype=torch.uint8, device="cpu")
        return torch.from_numpy(
            np.memmap(tensor.file, np.uint8, "c", tensor.offset + start * width, (stop - start, width))
        )

    def decode(self, name: str, rows: Tensor) -> Tensor:
        """The values of some of a tensor's `row_bytes`."""
        import gguf

        kind = self.tensors[name].kind
        if kind in FLOAT_TYPES:
            return rows.view(FLOAT_TYPES[kind])
        try:
            with np.errstate(all="ignore"):
                return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[kind]))
        except NotImplementedError as error:
            raise LitCacheError(
                f"{name} in {self.path} is of type {kind}, which the gguf package cannot decode. "
                "Choose another quantisation of the model."
            ) from error

    def values(self, name: str) -> Tensor:
        """All of a tensor, as floats."""
        shape = self.tensors[name].shape
        return self.decode(name, self.row_bytes(name, 0, math.prod(shape[:-1]))).reshape(shape)
