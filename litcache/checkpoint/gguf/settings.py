"""How a file's metadata gives the fields of a `Config`, and back.

An architecture is a list of `Setting`s, each of which knows both directions. Keys are written without the
architecture's name, with which they begin in a file.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from litcache.checkpoint.family import NEEDED
from litcache.checkpoint.table import Shape
from litcache.errors import LitCacheError, check_integer, check_number
from litcache.model.config import Config

Fields = dict[str, Any]  # arguments of `Config`

MAX_HEADS = 2**10


class FileFacts:
    """What a file says about its model. It checks each value's type, and remembers which keys were asked for.

    Args:
        values: The metadata, of which only the architecture's own keys count.
        shapes: The shape of each tensor, by name.
        read_vector: Gives the values of a tensor.
    """

    def __init__(
        self,
        architecture: str,
        values: Mapping[str, Any],
        shapes: Mapping[str, Shape],
        read_vector: Callable[[str], Tensor],
    ) -> None:
        self._prefix = architecture + "."
        self._values = {key.removeprefix(self._prefix): values[key] for key in values if key.startswith(self._prefix)}
        self.shapes = shapes
        self._read_vector = read_vector
        self._asked: set[str] = set()
        self.vectors_read: set[str] = set()
        self._block_tensors: dict[str, dict[int, Shape]] = {}
        for name, shape in shapes.items():
            if match := re.fullmatch(r"blk\.([0-9]{1,4})\.(.+)", name):
                self._block_tensors.setdefault(match[2], {})[int(match[1])] = shape

    def get(self, key: str, kind: type, default: Any = NEEDED) -> Any:
        """The value of a key. A whole number may be given for each block, if all that have one agree."""
        value = self.raw(key)
        if value is None:
            if default is NEEDED:
                raise LitCacheError(f"{self.full(key)} is missing.")
            return default
        if kind is int and isinstance(value, np.ndarray):
            return self.only(key, self._integers(key, value))
        if kind is int:
            check_integer(self.full(key), _brief(value), minimum=0, maximum=2**31)
        elif kind is float:
            check_number(self.full(key), _brief(value), minimum=-1e38, maximum=1e38)
            return float(str(np.float32(value)))  # the shortest decimal that is stored so, as config.json had it
        elif not isinstance(value, kind):
            raise LitCacheError(f"{self.full(key)} must be a {kind.__name__}, not {_brief(value)!r}.")
        return value

    def by_block(self, key: str, count: int, default: Any = NEEDED) -> list[int]:
        """A whole number or a flag for each block, though the file may give one for all."""
        value = self.raw(key)
        if not isinstance(value, np.ndarray):
            return [self.get(key, int, default)] * count
        if len(value) < count:
            raise LitCacheError(f"{self.full(key)} has {len(value)} entries for {count} blocks.")
        return self._integers(key, value[:count])

    def only(self, key: str, values: list[int]) -> int:
        """The one value that the blocks have. A 0 stands for a block that has no such part."""
        distinct = set(values) - {0}
        if len(distinct) > 1:
            raise LitCacheError(f"{self.full(key)} differs between the blocks, which is not supported.")
        return max(distinct, default=0)

    def raw(self, key: str) -> Any:
        """The value of a key, unchecked, or None."""
        self._asked.add(key)
        return self._values.get(key)

    def ignore(self, *keys: str) -> None:
        """Says that these keys are known but not needed, so that they are not reported as unknown."""
        self._asked.update(keys)

    def vector(self, name: str, length: int) -> list[float]:
        """The values of a tensor that holds settings, and no weights."""
        if self.shapes.get(name) != (length,):
            raise LitCacheError(f"{name} must be a tensor of {length} numbers.")
        self.vectors_read.add(name)
        return self._read_vector(name).float().tolist()

    def in_blocks(self, name: str, count: int) -> dict[int, Shape]:
        """The shape of a tensor in each of the first blocks that has it, by the block's index."""
        return {index: shape for index, shape in self._block_tensors.get(name, {}).items() if index < count}

    def unasked(self) -> list[str]:
        """The keys that no setting has read or ignored."""
        return [key for key in self._values if key not in self._asked]

    def full(self, key: str) -> str:
        """The key as the file has it, for a message."""
        return self._prefix + key

    def _integers(self, key: str, values: np.ndarray) -> list[int]:
        if values.dtype.kind not in "iub" or len(values) > 2**12 or (values < 0).any():
            raise LitCacheError(f"{self.full(key)} must have a whole number for each block.")
        return [int(value) for value in values]


def _brief(value: Any) -> Any:
    """The value itself if it is a number, and otherwise a beginning that is short enough for a message."""
    return value if isinstance(value, int | float) else str(value[:8])


class Setting(ABC):
    """Some keys and tensors of a file, and the fields of `Config` that they stand for."""

    @abstractmethod
    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        """Gives more fields. `fields` has those of the architecture's earlier settings."""

    @abstractmethod
    def write(self, config: Config) -> dict[str, Any]:
        """Gives values by key, and tensors by name. It may lose what those cannot express."""


@dataclass(frozen=True)
class Key(Setting):
    """One key that is one field. With a default of None, an absent key leaves the field as it is."""

    key: str
    field: str
    kind: type = int
    default: Any = NEEDED

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        value = facts.get(self.key, self.kind, self.default)
        return {} if value is None else {self.field: value}

    def write(self, config: Config) -> dict[str, Any]:
        value = getattr(config, self.field)
        return {} if value is None else {self.key: self.kind(value)}


@dataclass(frozen=True)
class Implied(Setting):
    """A key that llama.cpp wants, and that tells us nothing: it follows from the tensors, or has no effect on text."""

    key: str
    value: Callable[[Config], Any]

    def read(self, facts: FileFacts, fields: Fields) -> Fields:
        facts.ignore(self.key)
        return {}

    def write(self, config: Config) -> dict[str, Any]:
        return {self.key: self.value(config)}
