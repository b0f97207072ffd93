"""The decode loop's sequences: which one a prompt carries on from, and which make way."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

from litcache.caches import saved
from litcache.caches.pool import Pool
from litcache.caches.sequence import common_length
from litcache.errors import CacheError
from litcache.generate.request import Request

MAX_IDLE_BYTES = 2**30  # beside the conversation used last

_REWRITTEN_TAIL = 4  # tokens at a prompt's end that a template may change in the next turn, such as an open <think>
_RECENT_BOUNDARIES = 3


@dataclass(eq=False)
class Slot:
    """The key of a sequence in the pool."""

    prompt_length: int
    request: Request | None = None


class Prefixes:
    """At most `batch_size` sequences, in use or kept warm. Call the methods inside the pool's `access`."""

    def __init__(self, pool: Pool, reuse: bool) -> None:
        self._pool, self._reuse = pool, reuse
        self._slots: list[Slot] = []  # least recently used first

    def has_room(self) -> bool:
        return len(self._slots) < self._pool.batch_size or any(map(self._can_make_way, self._slots))

    def best(self, tokens: list[int]) -> tuple[Slot | None, int, int]:
        """The slot with the longest usable prefix of these tokens, that length, and the longest that any has."""
        best, reach, longest = None, 0, 0
        for slot in sorted(self._slots, key=lambda slot: slot.request is None) if self._reuse else ():
            common = common_length(self._pool.tokens(slot), tokens)
            usable = self._pool.reachable(slot, min(common, len(tokens) - 1))  # the last token's logits are needed
            longest = max(longest, common)
            if usable and usable >= reach:
                best, reach = slot, usable
        return best, reach, longest

    def assign(self, request: Request) -> Slot | None:
        """Gives the request a sequence that holds as much of it as any can. There must be room.

        Returns the slot that it was forked from, if it was.
        """
        source, reach, diverged = self.best(request.tokens)
        slot = source if source is not None and self._is_continued(source, request) else self._vacancy(source)
        if slot.request is not None:
            slot.request.key = None  # an open stream that nobody reads: it is assigned again if they come back
        slot.request, slot.prompt_length, request.key = request, request.prompt_length, slot
        self._mark_used(slot)
        try:
            if slot is source:
                self._pool.truncate(slot, reach)
            else:
                self._pool.free(slot)
                self._pool.fork(source, slot, reach)
        except BaseException:
            self._pool.free(slot)
            raise
        if request.cached_tokens is None:
            request.cached_tokens = reach
            request.pauses |= self._checkpoint_lengths(request, diverged) if self._reuse else set()
        return None if slot is source else source

    def release(self, request: Request) -> None:
        slot, request.key = request.key, None
        if not isinstance(slot, Slot):
            return
        slot.request = None
        self._mark_used(slot)
        idle = [other for other in self._slots[:-1] if other.request is None]
        while idle and (not self._reuse or self._bytes_in(idle) > MAX_IDLE_BYTES):
            self._drop(idle.pop(0))

    def drop_unusable(self) -> None:
        """Without reuse, the last conversation is kept only for `save`, until the next begins."""
        for slot in [slot for slot in self._slots if slot.request is None and not self._reuse]:
            self._drop(slot)

    def save(self, path: Path, note: bytes) -> None:
        if not self._slots or not self._pool.tokens(self._slots[-1]):
            raise CacheError("There is no conversation to save. Generate something first.")
        saved.save(self._pool, self._slots[-1], path, note)

    def load(self, path: Path) -> saved.Loaded:
        if not self._reuse:
            raise CacheError("A saved cache would not be used, because prefix_reuse is off. Turn it on.")
        if not self.has_room():
            raise CacheError("Every sequence is in use. Wait for a reply to finish, or raise batch_size.")
        slot = Slot(0)
        loaded = saved.load(self._pool, slot, path)
        slot.prompt_length = loaded.length
        if len(self._slots) >= self._pool.batch_size:
            self._drop(self._vacancy(None))
        self._slots.append(slot)
        return loaded

    def _can_make_way(self, slot: Slot) -> bool:
        return slot.request is None or not slot.request.wanted

    def _is_continued(self, slot: Slot, request: Request) -> bool:
        """Whether this is the slot's own conversation, rather than another with the same beginning."""
        common = common_length(self._pool.tokens(slot), request.tokens)
        return slot.request is None and common >= min(
            slot.prompt_length - _REWRITTEN_TAIL, len(self._pool.tokens(slot))
        )

    def _vacancy(self, source: Slot | None) -> Slot:
        if len(self._slots) < self._pool.batch_size:
            return Slot(0)
        return min(filter(self._can_make_way, self._slots), key=lambda slot: (slot.request is not None, slot is source))

    def _mark_used(self, slot: Slot) -> None:
        self._slots = [*(other for other in self._slots if other is not slot), slot]

    def _drop(self, slot: Slot) -> None:
        if slot.request is not None:
            slot.request.key = None
        self._pool.free(slot)
        self._slots.remove(slot)

    def _bytes_in(self, keys: Iterable[Hashable]) -> int:
        own = sum(self._pool.sequences[key].storage.nbytes for key in keys if key in self._pool.sequences)
        return max(self._pool.model.ranks.collect(own))

    def _checkpoint_lengths(self, request: Request, diverged: int) -> set[int]:
        """Where a later prompt is likely to part from this one."""
        if self._pool.layout.rewinds_freely(request.max_length) or not self._pool.checkpoint_bytes:
            return set()
        end = request.prompt_length
        ladder = [end - 1, *(end - 2**power for power in range(4, end.bit_length()))]
        return {*ladder, *request.boundaries[:1], *request.boundaries[-_RECENT_BOUNDARIES:], min(diverged, end - 1)}
