"""The tensors in a checkpoint's files, read a piece at a time."""

import contextlib
import math
import pickle
import zipfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from litcache.checkpoint.table import Shape
from litcache.errors import LitCacheError, first_line
from litcache.files import read_json_object
from litcache.ops.formats import Format

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# safetensors and GGUF have the same names for these.
FLOAT_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}

_LFS_POINTER_BYTES = 1024  # a pointer is smaller
_MAPPED_BYTES = 2**26
_VALUES_IN_A_PIECE = 2**23


class TensorSource(ABC):
    """The named tensors of one or several files.

    Attributes:
        shapes: The shape of every tensor. That of a quantised one counts weights, not bytes.
        dtypes: The type of floats that every tensor is read as. For one that is not floats, it has the type's name.
        formats: The format of each tensor that is quantised.
        column_orders: For a quantised tensor whose columns are not stored in their order, the index of each.
        metadata: The text that a safetensors file stores beside its tensors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype | str] = {}
        self.formats: dict[str, Format] = {}
        self.column_orders: dict[str, Tensor] = {}
        self.metadata: dict[str, str] = {}

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Reads part of a tensor, along its first dimension. For a quantised one, that is `decode`."""

    def read_codes(self, name: str, start: int, stop: int) -> Tensor:
        """Reads the same part of a quantised tensor, with each row as the bytes of its format."""
        raise KeyError(name)

    def decode(self, name: str, codes: Tensor) -> Tensor:
        """Turns what `read_codes` gave into float32."""
        stored = self.formats[name].decode(codes)[..., : self.shapes[name][-1]]
        order = self.column_orders.get(name)
        return stored if order is None else stored[..., order.argsort()]

    @abstractmethod
    def close(self) -> None:
        """Lets go of the files and their memory. A later read opens them again."""


class SafetensorsSource(TensorSource):
    """Safetensors files, of which one at a time is mapped into memory. One that changes meanwhile is refused."""

    def __init__(self, path: Path, files: list[Path]) -> None:
        super().__init__(path)
        self._files: dict[str, Path] = {}
        self._open_file: Path | None = None
        self._handle: Any = None
        self._bytes_mapped = 0
        self._versions: dict[Path, tuple[int, ...]] = {}
        for file in map(Path.absolute, files):
            handle = _open_safetensors(file)
            self._versions[file] = file_version(file)
            self.metadata |= handle.metadata() or {}
            for name in handle.keys():  # noqa: SIM118  (not a dict)
                if name in self._files:
                    raise LitCacheError(
                        f"{name} is in both {self._files[name]} and {file.name}. Download the model again."
                    )
                view = handle.get_slice(name)
                self._files[name] = file
                self.shapes[name] = tuple(view.get_shape())
                self.dtypes[name] = FLOAT_TYPES.get(view.get_dtype(), view.get_dtype())

    def read(self, name: str, start: int, stop: int) -> Tensor:
        file = self._files[name]
        # Pages read through a mapping count as this process's memory until it is closed.
        if file != self._open_file or self._bytes_mapped > _MAPPED_BYTES:
            self._handle = _open_safetensors(file)
            self._open_file = file
            self._bytes_mapped = 0
        check_unchanged(file, self._versions[file])
        view = self._handle.get_slice(name)
        part: Tensor = view[start:stop] if self.shapes[name] else view[...]  # a scale may have no dimensions
        self._bytes_mapped += part.nbytes
        return part

    def close(self) -> None:
        self._handle = None
        self._open_file = None


class TorchSource(TensorSource):
    """A file from torch.save, opened with `weights_only`, which builds tensors and plain data and runs nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = path.absolute()
        self._version = file_version(self._file)
        self._tensors = _load_state_dict(path)
        for name, tensor in self._tensors.items():
            self.shapes[name] = tuple(tensor.shape)
            self.dtypes[name] = tensor.dtype if tensor.dtype in FLOAT_TYPES.values() else str(tensor.dtype)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if not self._tensors:
            check_unchanged(self._file, self._version)
            self._tensors = _load_state_dict(self._file)
        return self._tensors[name][start:stop].detach()

    def close(self) -> None:
        self._tensors = {}


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    refuse_lfs_pointer(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise LitCacheError(
            f"{path} is damaged, or holds objects other than tensors, which could run code. Save the state dict."
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise LitCacheError(f"{path} is cut off or damaged ({first_line(error)}). Copy it again.") from error
    if isinstance(content, dict) and isinstance(content.get("model"), dict):
        content = content["model"]  # a training checkpoint
    if not _is_state_dict(content):
        raise LitCacheError(f"{path} does not hold a state dict. Save model.state_dict().")
    for name, tensor in content.items():
        if tensor.is_meta or tensor.layout != torch.strided:
            raise LitCacheError(f"{name} in {path} is sparse, or has no values. Save the whole model's dense weights.")
    return dict(content)


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, dict):
        return False
    return all(isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items())


def pieces(shape: Shape, multiple: int = 1) -> list[tuple[int, int]]:
    """Cuts the first dimension into ranges that are small enough to hold in memory beside the model."""
    step = max(1, _VALUES_IN_A_PIECE // math.prod(shape[1:]) // multiple) * multiple
    return [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def shard_names(index: Path) -> list[str]:
    """The files that a model.safetensors.index.json lists."""
    weight_map = read_json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(map(_is_plain_file_name, names)):
        raise LitCacheError(
            f"{index} must have a weight_map of file names in its own folder. Download the model again."
        )
    return sorted(set(names))


def _is_plain_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and "\\" not in name


def open_safetensors_folder(folder: Path) -> TensorSource:
    """The tensors in a folder's model.safetensors, or in the shards that its index lists."""
    if (folder / SINGLE_FILE).exists():
        return SafetensorsSource(folder, [folder / SINGLE_FILE])
    if (folder / INDEX_FILE).exists():
        return SafetensorsSource(folder, [folder / name for name in shard_names(folder / INDEX_FILE)])
    pickled = any(folder.glob("pytorch_model*.bin"))
    remedy = "Its .bin files are pickles: save them again as safetensors." if pickled else "Download the model again."
    raise LitCacheError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. {remedy}")


def file_version(file: Path) -> tuple[int, ...]:
    """Something that differs once the file has been replaced or written to."""
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


def check_unchanged(file: Path, version: tuple[int, ...]) -> None:
    """Refuses a file that no longer has this `file_version`."""
    if file_version(file) != version:
        raise LitCacheError(f"{file} has changed since the model began to load. Load it again.")


def refuse_lfs_pointer(file: Path) -> None:
    """Refuses the few lines of text that a clone without Git LFS has in place of a large file."""
    with contextlib.suppress(OSError):  # whoever reads the file says why that fails
        if file.stat().st_size < _LFS_POINTER_BYTES and b"git-lfs" in file.read_bytes():
            raise LitCacheError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull`.")


def _open_safetensors(file: Path) -> Any:
    if not file.is_file():
        raise LitCacheError(f"{file} is missing. Download the model again.")
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        refuse_lfs_pointer(file)
        raise LitCacheError(f"{file} is cut off or damaged ({first_line(error)}). Download it again.") from error
