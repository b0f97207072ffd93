"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader takes seconds over a large vocabulary, and believes every count. This one checks each count
against a limit and against the size of the file, before it allocates anything.
"""

import itertools
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from litcache.checkpoint.sources import refuse_lfs_pointer
from litcache.checkpoint.table import Shape
from litcache.errors import LitCacheError

MAGIC = b"GGUF"
SUFFIX = ".gguf"

MAX_HEADER_BYTES = 2**26
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_STRINGS = 2**21  # in all lists together; Gemma's tokens and merges are 780,000
MAX_NAME_BYTES = 2**10

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32

# The codes of the types of metadata.
_BOOL, _STRING, _ARRAY = 7, 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", _BOOL: "B", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class FileTensor(NamedTuple):
    """Where a tensor lies in a file. Its shape is in PyTorch's order, which is the reverse of the header's."""

    file: Path
    kind: str  # GGUF's name for its type, such as "Q4_K"
    shape: Shape
    offset: int
    nbytes: int


class GgufHeader(NamedTuple):
    """What a file says before its tensors' data. Lists of numbers are NumPy arrays, and lists of strings are lists."""

    metadata: dict[str, Any]
    tensors: dict[str, FileTensor]


def is_gguf(path: Path) -> bool:
    """Whether this is a GGUF file, by its name or, as Ollama's have no suffix, by its first bytes."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC or path.suffix.lower() == SUFFIX
    except OSError:  # `read_header` says why
        return path.suffix.lower() == SUFFIX


def read_header(path: Path) -> GgufHeader:
    """Reads a header, and checks that the file has all the data that it describes."""
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise damaged(path, "it does not begin as a GGUF file does")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _HeaderParser(path, content).parse()
    except OSError as error:
        raise LitCacheError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def damaged(path: Path, fault: str) -> LitCacheError:
    """The error for a GGUF file that cannot be what its writer meant."""
    return LitCacheError(f"{path} is cut off or damaged: {fault}. Download it again.")


class _HeaderParser:
    """Goes through a header once, from its beginning."""

    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path = path
        self._content = content
        self._position = len(MAGIC)
        self._end = min(len(content), MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def parse(self) -> GgufHeader:
        self._check_version()
        tensor_count = self._count("tensors", MAX_TENSORS)
        key_count = self._count("keys", MAX_KEYS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name("key", metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, FileTensor] = {}
        for _ in range(tensor_count):
            name = self._new_name("tensor", tensors)
            tensors[name] = self._tensor(name)
        return GgufHeader(metadata, self._placed(tensors, metadata.get("general.alignment", _DEFAULT_ALIGNMENT)))

    def _check_version(self) -> None:
        version = self._number("I", "the version")
        if version in [known << 24 for known in _VERSIONS]:
            raise LitCacheError(f"{self._path} is for big-endian machines. Get the usual, little-endian file.")
        if version not in _VERSIONS:
            raise LitCacheError(f"{self._path} is of GGUF version {version}, and only 2 and 3 are read. Get another.")

    def _value(self, key: str) -> Any:
        code = self._number("I", key)
        if code == _STRING:
            return self._strings(1, key)[0]
        if code == _ARRAY:
            return self._array(key)
        number = self._number(self._number_type(code, key), key)
        return bool(number) if code == _BOOL else number

    def _array(self, key: str) -> list[str] | np.ndarray:
        code = self._number("I", key)
        if code == _STRING:
            count = self._count(f"strings in {key}", self._strings_left)
            self._strings_left -= count
            return self._strings(count, key)
        dtype = np.dtype("<" + self._number_type(code, key))
        count = self._count(f"numbers in {key}", MAX_HEADER_BYTES)
        numbers = np.frombuffer(self._take(count * dtype.itemsize, key), dtype)
        return numbers != 0 if code == _BOOL else numbers

    def _tensor(self, name: str) -> FileTensor:
        import gguf

        dimensions = self._number("I", name)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise damaged(self._path, f"{name} has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q", name) for _ in range(dimensions)]))
        code = self._number("I", name)
        if code not in gguf.GGML_QUANT_SIZES:
            raise LitCacheError(
                f"{name} in {self._path} has the type number {code}, which the gguf package does not know. "
                "Upgrade gguf, or choose another quantisation of the model."
            )
        kind = gguf.GGMLQuantizationType(code)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % block_size:
            raise damaged(self._path, f"{name} has the shape {list(shape)}, which is impossible for {kind.name}")
        nbytes = math.prod(shape) // block_size * block_bytes
        return FileTensor(self._path, kind.name, shape, self._number("Q", name), nbytes)

    def _placed(self, tensors: dict[str, FileTensor], alignment: Any) -> dict[str, FileTensor]:
        """Counts the offsets from the file's beginning. No two may overlap, so none claims more than the file has."""
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
            raise damaged(self._path, "general.alignment is no power of 2")
        data = -(-self._position // alignment) * alignment
        in_order = sorted(tensors, key=lambda name: tensors[name].offset)
        for before, after in itertools.pairwise(in_order):
            if tensors[before].offset + tensors[before].nbytes > tensors[after].offset:
                raise damaged(self._path, f"{before} and {after} overlap")
        for name in reversed(in_order):
            tensor = tensors[name]
            end = data + tensor.offset + tensor.nbytes
            if end > len(self._content):
                raise damaged(self._path, f"it has {len(self._content):,} bytes, and {name} ends at {end:,}")
            if tensor.offset % alignment:
                raise damaged(self._path, f"{name} is not aligned")
        return {name: tensor._replace(offset=data + tensor.offset) for name, tensor in tensors.items()}

    def _new_name(self, what: str, earlier: dict[str, Any]) -> str:
        length = self._count(f"bytes in the name of a {what}", MAX_NAME_BYTES)
        name = self._take(length, f"the name of a {what}").decode(errors="replace")
        if not name or not name.isprintable():  # names are quoted in messages
            raise damaged(self._path, f"a {what} has the name {name[:60]!r}")
        if name in earlier:
            raise damaged(self._path, f"it has the {what} {name} twice")
        return name

    def _strings(self, count: int, key: str) -> list[str]:
        """Reads so many strings. Most of the time goes here, so the loop calls nothing of ours."""
        content, position, end = self._content, self._position, self._end
        read_length = _LENGTH.unpack_from
        strings = []
        try:
            for _ in range(count):
                start = position + _LENGTH.size
                position = start + read_length(content, position)[0]
                if position > end:
                    raise self._ends_in(key)
                strings.append(content[start:position].decode())
        except struct.error as error:
            raise self._ends_in(key) from error
        except UnicodeDecodeError as error:
            raise damaged(self._path, f"{key} has text that is not UTF-8") from error
        self._position = position
        return strings

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("Q", f"the number of {what}")
        if count > limit:
            raise damaged(self._path, f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number_type(self, code: int, key: str) -> str:
        if code not in _NUMBERS:
            raise damaged(self._path, f"{key} is a list of lists" if code == _ARRAY else f"{key} is of no known type")
        return _NUMBERS[code]

    def _number(self, letter: str, what: str) -> Any:
        """Reads one number, whose type the `struct` module writes as `letter`."""
        return struct.unpack("<" + letter, self._take(struct.calcsize("<" + letter), what))[0]

    def _take(self, count: int, what: str) -> bytes:
        start = self._position
        self._position += count
        if self._position > self._end:
            raise self._ends_in(what)
        return self._content[start : self._position]

    def _ends_in(self, what: str) -> LitCacheError:
        if self._end == MAX_HEADER_BYTES:
            return damaged(self._path, f"in {what}, its header passes the limit of {MAX_HEADER_BYTES // 2**20} MiB")
        return damaged(self._path, f"it ends in {what}")
