"""Carries out on the pool what the prefix cache needs between steps: pinning, and going to and from files."""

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
from litcache.generate.prefixes.budget import PrefixBudget, budget_bytes
from litcache.generate.prefixes.cache import CachedSequence, PrefixCache
from litcache.generate.prefixes.disk import DiskCache, Found
from litcache.generate.prefixes.eviction import Shorten
from litcache.generate.prefixes.options import DEFAULT_DIR_BYTES, PrefixOptions
from litcache.generate.scheduled_request import ScheduledRequest
from litcache.runtime.compress import compress, compressible_slots, tokens_observed
from litcache.runtime.executor import Executor
from litcache.runtime.plan import Append, Plan, Reuse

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
        self.cache = PrefixCache(options.prefix_reuse, checkpoints_beyond, fixed=pool.fixed)
        self._disk: DiskCache | None = None
        if options.cache_dir is not None:
            max_bytes = options.cache_dir_bytes or DEFAULT_DIR_BYTES
            self._disk = DiskCache(executor, self.cache, options.cache_dir, max_bytes)
            weakref.finalize(self, self._disk.close)  # when the model is dropped, or Python exits
        self.budget = PrefixBudget(executor, self.cache, self._disk, budget_bytes(executor, options, room))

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
        """Notes whose memory the plan changes, other than by growing."""
        for key in plan.checkpoints:
            self.budget.note_changed(key)
        for reuse in plan.reuses:
            self.budget.note_changed(reuse.source, reuse.target)

    def tidy_up(self) -> None:
        """Takes in the sequences whose requests have ended, and evicts until all fits."""
        self._take_in_released()
        self.budget.enforce()

    # When memory is short

    def free_up(self, nbytes: float) -> bool:
        """Evicts so many bytes, or all that it can. Returns whether there was anything."""
        self._take_in_released()
        return self.budget.free_up(nbytes)

    def discard(self, request: ScheduledRequest) -> None:
        """Frees a running request's sequence. If the request goes on, it waits for another, and is computed again."""
        assert request.key is not None
        key = request.key
        self.cache.release(request, self.view())
        self.budget.evict(Shorten(key, 0))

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
        self.budget.enforce()
        return pinned.key

    def _read_into(self, key: str, tokens: list[int], adapter: str | None, checkpoint_at: Sequence[int]) -> None:
        """Makes a sequence of exactly these tokens, from as many of them as are warm."""
        as_prompt = [*tokens, 0]  # a prompt's last token is never reused
        self._restore_from_disk(as_prompt, adapter, exact=True)
        match = self.cache.match(as_prompt, self.view(), exact=True, adapter=adapter)
        if match.source is not None:
            self.budget.note_changed(match.source.key)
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
            self.budget.note_changed(stray)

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
        self.budget.enforce()
        return loaded

    # The disk tier

    def _restore_from_disk(self, tokens: list[int], adapter: str | None, *, exact: bool = False) -> Found | None:
        """Brings in the longest beginning on disk, if memory has less. Returns what the disk has."""
        if self._disk is None:
            return None
        match = self.cache.match(tokens, self.view(), exact=exact, adapter=adapter)
        if match.source is not None and match.source.lineage.compression is not None:
            return None
        if match.closest is not None:
            self.budget.note_changed(match.closest.key)  # it may share its tail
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

    # Taking sequences in

    def _adopt(self, sequence: CachedSequence) -> None:
        """Keeps a sequence that no request has made."""
        history = self.view()[sequence.key]
        self.cache.keep(sequence, history)
        sequence.prompt_length = len(history.tokens)
        self.budget.note_changed(sequence.key)

    def _take_in_released(self) -> None:
        for sequence in self.cache.take_newly_warm():
            self._note_warm(sequence)

    def _note_warm(self, sequence: CachedSequence) -> None:
        self.budget.note_changed(sequence.key)
        if sequence.key not in self.executor.pool.sequences:
            self.cache.forget(sequence)
        elif self._disk is not None:
            self._disk.note_change(sequence)


def _mark_pinned(executor: Executor, key: str) -> None:
    executor.pool.sequences[key].is_pinned = True
