"""The pool as the scheduler sees it while it makes a plan."""

from collections.abc import Mapping

from litcache.caches.history import History, SequenceKey
from litcache.runtime.plan import Reuse

_EMPTY = History()


class PoolView:
    """The pool's sequences as they will be once the `reuses` planned so far have been carried out."""

    def __init__(self, histories: Mapping[SequenceKey, History]) -> None:
        self._present = histories
        self._planned: dict[SequenceKey, History] = {}
        self.reuses: list[Reuse] = []

    def __getitem__(self, key: SequenceKey) -> History:
        if key in self._planned:
            return self._planned[key]
        return self._present.get(key, _EMPTY)

    def keys(self) -> list[SequenceKey]:
        return list(self._present)

    def reuse(self, source: SequenceKey, target: SequenceKey, length: int) -> None:
        self.reuses.append(Reuse(source, target, length))
        self._planned[target] = self[source].rewound(length)

    def free(self, key: SequenceKey) -> None:
        self.reuse(key, key, 0)
