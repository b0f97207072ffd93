"""How a module says which of its weights a rank keeps under tensor parallelism. parallel/tensor.py carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from litcache.caches.base import LayerSpec
from litcache.errors import LitCacheError
from litcache.ops.packed import GROUP


class IndivisibleError(LitCacheError):
    """A module cannot be shared out over that many ranks."""


class Rank(NamedTuple):
    """One of `total` ranks. Its methods say which heads or units it gets."""

    number: int
    total: int

    def heads(self, count: int, may_share: bool = False) -> range:
        """Its share of this many heads. If they `may_share`, several adjacent ranks can have the same one."""
        if count % self.total and not (may_share and self.total % count == 0):
            raise IndivisibleError(f"{count} heads cannot be shared out over {self.total} devices.")
        first = self.number * count // self.total
        return range(first, first + max(1, count // self.total))

    def units(self, count: int) -> range:
        """Its share of an MLP's units: whole quantisation groups where it can, so that they round as on one device."""
        if count < self.total:
            raise IndivisibleError(f"{count} units cannot be shared out over {self.total} devices.")
        has_whole_groups = count % GROUP == 0 and count // GROUP >= self.total
        size = GROUP if has_whole_groups else 1
        groups = count // size
        return channels(range(self.number * groups // self.total, (self.number + 1) * groups // self.total), size)


def channels(heads: range, size: int, offset: int = 0) -> range:
    """The channels of these heads, if each has `size` of them and the first head's begin at `offset`."""
    return range(offset + heads.start * size, offset + heads.stop * size)


@dataclass(frozen=True)
class Shards:
    """What one rank keeps of a module, by the names of its parts. A part that is not named stays whole.

    Attributes:
        outputs: The rows of a `Linear` or a parameter, or the features of a `Norm`.
        inputs: The columns of a `Linear` or a parameter, whose output is then this rank's part of a sum.
        attributes: New values, such as sizes.
        caches: A mixer's cache slots.
    """

    outputs: Mapping[str, Sequence[range]] = field(default_factory=dict)
    inputs: Mapping[str, range] = field(default_factory=dict)
    attributes: Mapping[str, object] = field(default_factory=dict)
    caches: Sequence[LayerSpec] = ()


class Shardable(nn.Module, ABC):
    """A mixer or an MLP. Its `forward` ends with `sum_over_ranks`, so a wrapper or hook sees the whole result."""

    def __init__(self) -> None:
        super().__init__()
        self.sum_over_ranks: nn.Module = nn.Identity()

    @abstractmethod
    def shards(self, rank: Rank) -> Shards:
        """What this rank keeps. Raises a `LitCacheError` if the module cannot be shared out so."""
