"""Carries out on the pool what the prefix cache needs between steps: evicting, pinning, and going to and from files."""

import math
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from litcache.caches.history import SequenceKey
from litcache.caches.saved import LoadedCache
from litcache.compression.base import Compressor
from litcache.compression.selection import Keep, checked_keep
from litcache.errors import CacheError
from litcache.generate.followers import carry_out, lead, on_every_rank
from litcache.generate.pool_view import PoolView
from litcache.generate.prefixes.cache import CachedSequence, PrefixCache
from litcache.generate.prefixes.disk import DiskCache, Found
from litcache.generate.prefixes.eviction import DropCheckpoint, Eviction, EvictionPolicy, Shorten
from litcache.generate.prefixes.ledger import Ledger
from litcache.generate.prefixes.options import DEFAULT_DIR_BYTES, PrefixOptions
from litcache.generate.scheduled_request import ScheduledRequest
from litcache.runtime.compress import compress, compressible_slots, tokens_observed
from litcache.runtime.executor import Executor
from litcache.runtime.plan import Append, Plan, Reuse

_MIN_CACHE_BYTES = 2 * 2**30
_SHARE_OF_FREE_MEMORY = 0.5
_PIN_CHECKPOINTS = (1, 16)  # tokens before its end
_READ_ATTEMPTS = 4  # after a damaged file, a shorter beginning may still be whole


class PrefixKeeper:
    """Keeps the prefix cache within its budget, and its disk tier up to date. Call it inside `Executor.access`.

    Of several ranks, only the first keeps account. The others follow what it does to the pool.

    Args:
        room: The bytes that are free on the device, if that is known.
    """

    def __init__(self, executor: Executor, options: PrefixOptions, room: float = math.inf) -> None:
        self.executor = executor
        pool = executor.pool
        checkpoints_beyond = pool.layout.free_rewind_limit if pool.checkpoint_bytes else math.inf
        self.cache = PrefixCache(options.prefix_reuse, checkpoints_beyond, pool.fixed)
        self._budget = _budget(executor, options, room)
        self._ledger = Ledger()
        self._changed: set[str] = set()  # since the ledger was brought up to date
        self._disk: DiskCache | None = None
        if options.cache_dir is not None:
            max_bytes = options.cache_dir_bytes or DEFAULT_DIR_BYTES
            self._disk = DiskCache(executor, self.cache, options.cache_dir, max_bytes)
            weakref.finalize(self, self._disk.close)  # when the model is dropped, or Python exits

    def flush(self) -> None:
        """Returns once all that is warm is on disk too, if there is a disk tier."""
        if self._disk is not None:
            self._disk.close()

    def view(self) -> PoolView:
        return PoolView(self.executor.pool.histories)

    # Around a step

    def before_admitting(self, requests: Iterable[ScheduledRequest]) -> None:
        """Brings into memory what the disk has of these prompts."""
        if self._disk is None:
            return
        self._disk.save_idle()
        if self.executor.pool.fixed:  # any of them may be about to make way
            self._disk.save_idle(seconds=0)
        for request in requests:
            if not request.has_searched_disk:
                request.has_searched_disk = True
                if (found := self._restore_from_disk(request.tokens_to_match, request.adapter)) is not None:
                    request.disk_branch_point = found.branch_point

    def before_running(self, plan: Plan) -> None:
        if plan.checkpoints:
            self._note_changed(plan.checkpoints)
        for reuse in plan.reuses:
            self._note_changed([reuse.source, reuse.target])

    def tidy_up(self) -> None:
        """Takes in the sequences whose requests have ended, and evicts until all fits."""
        self._take_in_released()
        if self._changed:
            self._evict()

    # When memory is short

    @property
    def evictable_bytes(self) -> int:
        """At most so much is freed by evicting all that can be."""
        footprints = self._ledger.footprints
        pinned = [key for key, sequence in self.cache.sequences.items() if sequence.is_pinned and key in footprints]
        staying = {allocation for key in pinned for allocation in footprints[key].storage}
        return self._ledger.total - sum(allocation.nbytes for allocation in staying)

    def free_up(self, nbytes: float) -> bool:
        """Evicts so many bytes, or all that it can. Returns whether there was anything."""
        self._take_in_released()
        self._note_changed(self._stale_keys())
        self._update_ledger()
        before = self._ledger.total
        self._evict(int(max(0, before - nbytes)))
        return self._ledger.total < before

    def discard(self, request: ScheduledRequest) -> None:
        """Frees a running request's sequence. If the request goes on, it waits for another, and is computed again."""
        assert request.key is not None
        sequence = self.cache.sequences[request.key]
        self.cache.release(request, self.view())
        self._carry_out(Shorten(sequence.key, 0))
        self._update_ledger()

    # Pinned prefixes

    def pin(self, tokens: list[int], compressor: Compressor | None, keep: Keep, adapter: str | None = None) -> str:
        """Reads a prefix, perhaps compresses it, and keeps it until `unpin`. Returns its key."""
        return lead(self.executor, partial(self._pin, tokens, compressor, keep, adapter))

    def _pin(self, tokens: list[int], compressor: Compressor | None, keep: Keep, adapter: str | None) -> str:
        if not self.cache.reuse:
            raise CacheError("A prefix would not be used, because prefix_reuse is off. Turn it on.")
        pool = self.executor.pool
        if pool.fixed and pool.room_beside_users() == 1:
            raise CacheError("A prefix would leave no fixed cache to generate in. Free one, or raise batch_size.")
        if compressor is not None:
            checked_keep(keep, len(compressible_slots(self.executor, compressor)))

        # A hybrid needs a checkpoint for a prompt that is just the prefix, or for the tokens that a method observes.
        from_the_end = _PIN_CHECKPOINTS if compressor is None else [tokens_observed(compressor, len(tokens))]
        pinned = self.cache.new_sequence(is_pinned=True)
        try:
            self._read_into(pinned.key, tokens, adapter, [len(tokens) - count for count in from_the_end if count])
            if compressor is not None:
                compress(self.executor, pinned.key, compressor, keep)
                pool.checkpoint(pinned.key)  # which its forks take along, and so can go back to it
        except BaseException:
            if not self.executor.ranks.is_out_of_step:
                on_every_rank(self.executor, Executor.truncate, pinned.key, 0)
            raise
        on_every_rank(self.executor, _mark_pinned, pinned.key)
        self._adopt(pinned)
        if compressor is None:
            pinned.overrides = self.cache.compressions_within(tokens, adapter)
        self._note_warm(pinned)
        self._evict()
        return pinned.key

    def _read_into(self, key: str, tokens: list[int], adapter: str | None, checkpoint_at: Sequence[int]) -> None:
        """Makes a sequence of exactly these tokens, from as many of them as are warm."""
        as_prompt = [*tokens, 0]  # a prompt's last token is never reused
        self._restore_from_disk(as_prompt, adapter, exact=True)
        match = self.cache.match(as_prompt, self.view(), exact=True, adapter=adapter)
        if match.source is not None:
            self._note_changed([match.source.key])
            carry_out(self.executor, Plan(reuses=[Reuse(match.source.key, key, match.reusable)]))
        start = match.reusable
        for stop in sorted({*checkpoint_at, len(tokens)}):
            if stop > start:
                appends: dict[SequenceKey, Append] = {key: Append(tokens[start:stop], adapter=adapter)}
                carry_out(self.executor, Plan(appends=appends, checkpoints=[key] if stop in checkpoint_at else []))
                start = stop

    def unpin(self, key: str) -> None:
        lead(self.executor, partial(self._unpin, key))

    def _unpin(self, key: str) -> None:
        if self._disk is not None:
            self._disk.save(key)
        self.cache.unpin(key)
        for stray in self.cache.strays(self.executor.pool.sequences):
            on_every_rank(self.executor, Executor.truncate, stray, 0)
            self._note_changed([stray])

    # Saved caches

    def save(self, path: Path, note: bytes) -> None:
        """Writes the conversation used last."""
        lead(self.executor, partial(self._save, path, note))

    def _save(self, path: Path, note: bytes) -> None:
        latest = self.cache.latest
        if latest is None or not self.executor.pool.tokens(latest.key):
            raise CacheError("There is no conversation to save. Generate something first.")
        on_every_rank(self.executor, Executor.save, latest.key, path, note, has_collectives=True)

    def load(self, path: Path) -> LoadedCache:
        """Reads a saved conversation into the prefix cache. If the file is refused, nothing has made way for it."""
        return lead(self.executor, partial(self._load, path))

    def _load(self, path: Path) -> LoadedCache:
        pool = self.executor.pool
        if not self.cache.reuse:
            raise CacheError("A saved cache would not be used, because prefix_reuse is off. Turn it on.")
        if pool.fixed and not self.cache.has_room(pool.room_beside_users()):
            raise CacheError("Every sequence is in use. Wait for a reply to finish, or raise batch_size.")
        sequence = self.cache.new_sequence()
        loaded = on_every_rank(self.executor, Executor.load, sequence.key, path, spoils=[sequence.key])
        self._adopt(sequence)
        self._evict()
        return loaded

    # The disk tier

    def _restore_from_disk(self, tokens: list[int], adapter: str | None, exact: bool = False) -> Found | None:
        """Brings in the longest beginning on disk, if memory has less. Returns what the disk has."""
        if self._disk is None:
            return None
        match = self.cache.match(tokens, self.view(), exact, adapter)
        if match.source is not None and match.source.lineage.compression is not None:
            return None
        self._note_changed([] if match.closest is None else [match.closest.key])  # it may share its tail
        for _ in range(_READ_ATTEMPTS):
            found = self._disk.find(tokens, adapter, in_memory=match.reusable)
            if found is None or found.length == 0:
                return found
            sequence = self.cache.new_sequence()
            if self._disk.restore(found, sequence.key, tokens, adapter, match.closest):
                self._adopt(sequence)
                self.executor.pool.checkpoint(sequence.key)  # a length that served once may well serve again
                return found
        return None

    # The budget

    def _adopt(self, sequence: CachedSequence) -> None:
        """Keeps a sequence that no request has made."""
        history = self.view()[sequence.key]
        self.cache.keep(sequence, history)
        sequence.prompt_length = len(history.tokens)
        self._note_changed([sequence.key])

    def _take_in_released(self) -> None:
        for sequence in self.cache.take_newly_warm():
            self._note_warm(sequence)

    def _note_warm(self, sequence: CachedSequence) -> None:
        self._note_changed([sequence.key])
        if sequence.key not in self.executor.pool.sequences:
            self.cache.forget(sequence)
        elif self._disk is not None:
            self._disk.note_change(sequence)

    def _note_changed(self, keys: Iterable[SequenceKey]) -> None:
        self._changed.update(map(str, keys))

    def _evict(self, budget: int | None = None) -> None:
        budget = self._budget if budget is None else budget
        self._update_ledger()
        if self._ledger.total > budget:
            self._note_changed(self._stale_keys())
            self._update_ledger()
        for eviction in EvictionPolicy(self.cache, self._ledger, self.view()).evictions(budget):
            self._carry_out(eviction)
            self._update_ledger()

    def _carry_out(self, eviction: Eviction) -> None:
        if isinstance(eviction, DropCheckpoint):
            self._note_changed(eviction.keys)
            if self._disk is not None:
                for key in eviction.keys:
                    self._disk.save_before_losing(key, eviction.length)
            on_every_rank(self.executor, _drop_checkpoint, eviction)
            return
        self._note_changed([eviction.key])
        if self._disk is not None:
            self._disk.save(eviction.key)
        self.cache.shorten(self.cache.sequences[eviction.key], self.view()[eviction.key], eviction.length)
        on_every_rank(self.executor, Executor.truncate, eviction.key, eviction.length, spoils=[eviction.key])

    def _update_ledger(self) -> None:
        """A sequence that is in use is not yet being kept warm, so only its checkpoints count."""
        pool = self.executor.pool
        for key in self._changed:
            sequence = self.cache.sequences.get(key)
            if sequence is None or key not in pool.sequences:
                self._ledger.update(key, None)
            else:
                self._ledger.update(key, pool.footprint(key, with_storage=sequence.request is None))
                self._mark_branch_points(sequence)
        self._changed.clear()

    def _mark_branch_points(self, sequence: CachedSequence) -> None:
        """The pool has budgets of its own for checkpoints, and knows nothing of the tree."""
        checkpoints = self.executor.pool.sequences[sequence.key].checkpoints
        if not checkpoints:
            return
        for node in self.cache.path(sequence):
            if node.is_branch_point and node.length in checkpoints and not checkpoints[node.length].is_branch_point:
                on_every_rank(self.executor, _mark_branch_point, sequence.key, node.length)

    def _stale_keys(self) -> list[str]:
        """Those that the pool has dropped by itself, or taken checkpoints from."""
        sequences = self.executor.pool.sequences
        stale = []
        for key, footprint in self._ledger.footprints.items():
            is_gone = key not in sequences or key not in self.cache.sequences
            if is_gone or sequences[key].checkpoints.keys() != footprint.checkpoints.keys():
                stale.append(key)
        return stale


def _mark_pinned(executor: Executor, key: str) -> None:
    executor.pool.sequences[key].is_pinned = True


def _mark_branch_point(executor: Executor, key: str, length: int) -> None:
    executor.pool.sequences[key].checkpoints[length].is_branch_point = True


def _drop_checkpoint(executor: Executor, eviction: DropCheckpoint) -> None:
    for key in eviction.keys:
        del executor.pool.sequences[key].checkpoints[eviction.length]


def _budget(executor: Executor, options: PrefixOptions, room: float) -> int:
    """By default it follows the free memory, or else the weights, since larger models have larger caches."""
    if not options.prefix_reuse:
        return 0
    if options.cache_bytes is not None:
        return options.cache_bytes
    if room < math.inf:
        return max(0, int(room * _SHARE_OF_FREE_MEMORY))
    return max(_MIN_CACHE_BYTES, sum(weight.nbytes for weight in executor.network.parameters()) // 4)
