"""Keeps what is warm within `cache_bytes`: it counts the memory, and carries out what the eviction policy chooses."""

import math

from litcache.caches.history import SequenceKey
from litcache.generate.followers import on_every_rank
from litcache.generate.pool_view import PoolView
from litcache.generate.prefixes.cache import CachedSequence, PrefixCache
from litcache.generate.prefixes.disk import DiskCache
from litcache.generate.prefixes.eviction import DropCheckpoint, Eviction, EvictionPolicy, Shorten
from litcache.generate.prefixes.ledger import Ledger
from litcache.generate.prefixes.options import PrefixOptions
from litcache.runtime.executor import Executor

_MIN_CACHE_BYTES = 2 * 2**30
_SHARE_OF_FREE_MEMORY = 0.5


def budget_bytes(executor: Executor, options: PrefixOptions, room: float) -> int:
    """The budget. By default it follows the free `room`, or else the weights: larger models have larger caches."""
    if not options.prefix_reuse:
        return 0
    if options.cache_bytes is not None:
        return options.cache_bytes
    if room < math.inf:
        return max(0, int(room * _SHARE_OF_FREE_MEMORY))
    return max(_MIN_CACHE_BYTES, sum(weight.nbytes for weight in executor.network.parameters()) // 4)


class PrefixBudget:
    """Evicts from the prefix cache until it fits in `max_bytes`. With a disk tier, what goes is written first."""

    def __init__(self, executor: Executor, cache: PrefixCache, disk: DiskCache | None, max_bytes: int) -> None:
        self._executor = executor
        self._cache = cache
        self._disk = disk
        self._max_bytes = max_bytes
        self._ledger = Ledger()
        self._changed: set[str] = set()  # since the ledger was brought up to date

    @property
    def evictable_bytes(self) -> int:
        """The most that evicting could free."""
        footprints = self._ledger.footprints
        pinned = [key for key, sequence in self._cache.sequences.items() if sequence.is_pinned and key in footprints]
        staying = {allocation for key in pinned for allocation in footprints[key].storage}
        return self._ledger.total - sum(allocation.nbytes for allocation in staying)

    def note_changed(self, *keys: SequenceKey) -> None:
        """Has the memory of these sequences counted again."""
        self._changed.update(map(str, keys))

    def enforce(self) -> None:
        """Evicts until all fits. After a step that has changed nothing, it does nothing."""
        if not self._changed:
            return
        self._update_ledger()
        if self._ledger.total > self._max_bytes:
            self._recount_stale()
            self._evict_down_to(self._max_bytes)

    def free_up(self, nbytes: float) -> bool:
        """Evicts so many bytes, or all that it can. Returns whether there was anything."""
        self._recount_stale()
        before = self._ledger.total
        self._evict_down_to(int(max(0, before - nbytes)))
        return self._ledger.total < before

    def evict(self, eviction: Eviction) -> None:
        """Carries out one eviction, on every rank."""
        if isinstance(eviction, DropCheckpoint):
            self._drop_checkpoint(eviction)
        else:
            self._shorten(eviction)
        self._update_ledger()

    def _evict_down_to(self, nbytes: int) -> None:
        view = PoolView(self._executor.pool.histories)
        for eviction in EvictionPolicy(self._cache, self._ledger, view).evictions(nbytes):
            self.evict(eviction)

    def _drop_checkpoint(self, eviction: DropCheckpoint) -> None:
        self.note_changed(*eviction.keys)
        if self._disk is not None:
            for key in eviction.keys:
                self._disk.save_before_losing(key, eviction.length)
        on_every_rank(self._executor, _delete_checkpoint, eviction)

    def _shorten(self, eviction: Shorten) -> None:
        key, length = eviction
        self.note_changed(key)
        if self._disk is not None:
            self._disk.save(key)
        self._cache.shorten(self._cache.sequences[key], PoolView(self._executor.pool.histories)[key], length)
        on_every_rank(self._executor, Executor.truncate, key, length, spoils=[key])

    def _update_ledger(self) -> None:
        """Counts the changed sequences. One that is in use is not yet warm, so only its checkpoints count."""
        pool = self._executor.pool
        for key in self._changed:
            sequence = self._cache.sequences.get(key)
            if sequence is None or key not in pool.sequences:
                self._ledger.update(key, None)
            else:
                self._ledger.update(key, pool.footprint(key, with_storage=sequence.request is None))
                self._mark_branch_points(sequence)
        self._changed.clear()

    def _recount_stale(self) -> None:
        """Updates the ledger, also for the sequences that the pool has dropped by itself or taken checkpoints from."""
        sequences = self._executor.pool.sequences
        for key, footprint in self._ledger.footprints.items():
            is_gone = key not in sequences or key not in self._cache.sequences
            if is_gone or sequences[key].checkpoints.keys() != footprint.checkpoints.keys():
                self.note_changed(key)
        self._update_ledger()

    def _mark_branch_points(self, sequence: CachedSequence) -> None:
        """Tells the pool which checkpoints to spare. It has budgets of its own, and knows nothing of the tree."""
        checkpoints = self._executor.pool.sequences[sequence.key].checkpoints
        if not checkpoints:
            return
        for node in self._cache.path(sequence):
            if node.is_branch_point and node.length in checkpoints and not checkpoints[node.length].is_branch_point:
                on_every_rank(self._executor, _mark_branch_point, sequence.key, node.length)


def _mark_branch_point(executor: Executor, key: str, length: int) -> None:
    executor.pool.sequences[key].checkpoints[length].is_branch_point = True


def _delete_checkpoint(executor: Executor, eviction: DropCheckpoint) -> None:
    for key in eviction.keys:
        del executor.pool.sequences[key].checkpoints[eviction.length]
