"""How many bytes the prefix cache holds, with all that sequences share counted once."""

from collections import defaultdict
from collections.abc import Iterable

from litcache.caches.history import Allocation, Footprint


class Ledger:
    """The memory that each sequence refers to.

    Attributes:
        total: The bytes of all. It may be too high, since the pool does not say when it drops something by itself.
        holders: The keys of the sequences that refer to each allocation.
    """

    def __init__(self) -> None:
        self.total = 0
        self.footprints: dict[str, Footprint] = {}
        self.holders: defaultdict[Allocation, set[str]] = defaultdict(set)

    def update(self, key: str, footprint: Footprint | None) -> None:
        """Notes what a sequence refers to now. None is for one that has gone."""
        before = self.footprints.get(key)
        if before == footprint:
            return
        if before is not None:
            self._let_go(key, self.footprints.pop(key).allocations)
        if footprint is not None:
            self.footprints[key] = footprint
            self._hold(key, footprint.allocations)

    def own_storage_bytes(self, key: str) -> int:
        """What freeing the sequence would free, without its checkpoints."""
        return sum(
            allocation.nbytes for allocation in self.footprints[key].storage if len(self.holders[allocation]) == 1
        )

    def _hold(self, key: str, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            if not self.holders[allocation]:
                self.total += allocation.nbytes
            self.holders[allocation].add(key)

    def _let_go(self, key: str, allocations: Iterable[Allocation]) -> None:
        for allocation in allocations:
            self.holders[allocation].discard(key)
            if not self.holders[allocation]:
                self.total -= allocation.nbytes
                del self.holders[allocation]
