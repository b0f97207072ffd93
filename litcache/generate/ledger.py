"""How many bytes the prefix cache holds, with all that sequences share counted once."""

from collections import defaultdict
from collections.abc import Iterable

from litcache.caches.history import Footprint, Piece


class Ledger:
    """The pieces of memory that each sequence refers to.

    Attributes:
        total: Their bytes. It may be too high, since the pool does not say when it drops something by itself.
        holders: The keys of the sequences that refer to each piece.
    """

    def __init__(self) -> None:
        self.total = 0
        self.footprints: dict[str, Footprint] = {}
        self.holders: defaultdict[Piece, set[str]] = defaultdict(set)

    def update(self, key: str, footprint: Footprint | None) -> None:
        """Notes what a sequence refers to now. None is for one that has gone."""
        before = self.footprints.get(key)
        if before == footprint:
            return
        if before is not None:
            self._let_go(key, self.footprints.pop(key).pieces)
        if footprint is not None:
            self.footprints[key] = footprint
            self._hold(key, footprint.pieces)

    def own_storage_bytes(self, key: str) -> int:
        """What freeing the sequence would free, without its checkpoints."""
        return sum(piece.nbytes for piece in self.footprints[key].storage if len(self.holders[piece]) == 1)

    def _hold(self, key: str, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if not self.holders[piece]:
                self.total += piece.nbytes
            self.holders[piece].add(key)

    def _let_go(self, key: str, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.holders[piece].discard(key)
            if not self.holders[piece]:
                self.total -= piece.nbytes
                del self.holders[piece]
