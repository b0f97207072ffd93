"""What a sequence holds, as plain data. It is all that the scheduler knows of the caches."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

SequenceKey = int | str  # users number their sequences, and the prefix cache names its own


def is_users(key: SequenceKey) -> bool:
    return isinstance(key, int)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the beginning that two lists of tokens share."""
    low = 0
    high = min(len(a), len(b))
    while low < high:  # comparing slices is far quicker than a loop over tokens
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Allocation(NamedTuple):
    """Memory that is freed as a whole, once no sequence refers to it."""

    identity: int
    nbytes: int


class Footprint(NamedTuple):
    """The memory that a sequence refers to. Others may share any of it."""

    storage: frozenset[Allocation]
    checkpoints: Mapping[int, Allocation]  # by length

    @property
    def allocations(self) -> frozenset[Allocation]:
        return self.storage.union(self.checkpoints.values())


class Compression(NamedTuple):
    """How the beginning of a sequence was compressed. Its forks have the same."""

    number: int  # a later compression has a higher one
    length: int  # the tokens that it covers; the sequence can go back to none of them
    method: str


class History(NamedTuple):
    """A sequence's tokens, and the lengths that it can go back to. The default is an empty sequence."""

    tokens: Sequence[int] = ()
    min_rewind_length: int = 0  # it reaches every length from here on
    checkpoints: Collection[int] = ()  # and these
    compression: Compression | None = None
    adapter: str | None = None  # the named adapter that computed it

    def reachable(self, length: int) -> int:
        """The largest length up to this one that it can go back to, or be forked at."""
        length = min(length, len(self.tokens))
        if length >= self.min_rewind_length:
            return length
        return max((saved for saved in self.checkpoints if saved <= length), default=0)

    def rewound(self, length: int) -> "History":
        """What it can be counted on to hold after going back to a reachable length."""
        if length == 0:
            return History()
        checkpoints = [saved for saved in self.checkpoints if saved <= length]
        shortest = min(self.min_rewind_length, length)
        return self._replace(tokens=self.tokens[:length], min_rewind_length=shortest, checkpoints=checkpoints)
