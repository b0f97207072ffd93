"""The disk tier of the prefix cache: what is written and when, and what a prompt finds there."""

import threading
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from litcache.caches import blocks
from litcache.caches.blocks import BLOCK_TOKENS, PrefixHashes
from litcache.caches.history import History, common_length
from litcache.caches.sequence import SequenceState
from litcache.caches.storage import SegmentsBySlot
from litcache.files.bounded_folder import BoundedFolder
from litcache.generate.prefixes.cache import CachedSequence, PrefixCache
from litcache.generate.prefixes.eviction import turn_checkpoint
from litcache.model.step import is_long
from litcache.runtime.executor import Executor, without_autograd
from litcache.runtime.scope import scope_of

FOLDER_NAME = "litcache-prefixes-v1"  # a later format gets a folder of its own
IDLE_SECONDS = 3.0
_LOCK_SECONDS = 30

# The kinds of file. A conversation's next turn replaces the states of its last, but those at branch points stay.
_BLOCK = ".block"
_TURN = ".turn"
_BRANCH = ".branch"
_SAME_TURN = "same_turn"  # a tensor in a turn's files: the hashes of all of them, for the next turn to replace

_SHORTEST = 64  # tokens; fewer are computed about as quickly as a state is read
_MIN_GAIN = 16  # tokens that a state must add to the one before it, or to what memory has
_QUESTION_LENGTHS = (32, 256)  # a long new text may be a document and then a question of up to so many tokens
_LONG_TEXT = 256


class Found(NamedTuple):
    """What the disk has of a prompt."""

    hashes: PrefixHashes
    length: int  # the longest beginning that can be resumed from, or 0 if that is no gain
    kind: str  # of the file that ends there
    branch_point: int  # where the prompt parts from a text on disk, or 0 if that is not known


class _Unsaved(NamedTuple):
    """A sequence that has changed since it was written."""

    since: float
    scope: str


class DiskCache:
    """Copies warm sequences to a folder, and back. Call its methods inside the executor's `access`."""

    def __init__(self, executor: Executor, cache: PrefixCache, cache_dir: Path, max_bytes: int) -> None:
        self._executor = executor
        self._cache = cache
        self._folder = BoundedFolder(cache_dir / FOLDER_NAME, max_bytes)
        self._scopes: dict[str | None, str | None] = {}
        self._generation = executor.generation
        self._unsaved: dict[str, _Unsaved] = {}  # by key, the oldest first
        self._turn_hashes: WeakKeyDictionary[SequenceState, set[str]] = WeakKeyDictionary()
        self._timer: threading.Timer | None = None

    # Reading

    def find(self, tokens: Sequence[int], adapter: str | None, in_memory: int) -> Found | None:
        """Looks for more of a prompt than is `in_memory`. At least its last token is left to be computed."""
        scope = self._scope(adapter)
        if scope is None or len(tokens) <= max(in_memory + _MIN_GAIN, _SHORTEST):
            return None
        hashes = _hashes(scope, tokens[:-1], is_long(len(tokens), self._executor.long_rope_after))
        in_blocks = 0
        while in_blocks + BLOCK_TOKENS < len(tokens) and self._folder.has(hashes.at(in_blocks + BLOCK_TOKENS) + _BLOCK):
            in_blocks += BLOCK_TOKENS
        candidates = range(in_memory + _MIN_GAIN, min(len(tokens), in_blocks + BLOCK_TOKENS))
        length, kind = self._last_resume_point(hashes, candidates, in_blocks)

        lacks_a_state = in_blocks >= max(length, in_memory) + BLOCK_TOKENS
        if lacks_a_state:
            return Found(hashes, length, kind, branch_point=in_blocks)
        return Found(hashes, length, kind, branch_point=length if kind == _BRANCH else 0)

    def _last_resume_point(self, hashes: PrefixHashes, candidates: range, in_blocks: int) -> tuple[int, str]:
        """The longest candidate on disk, and its kind of file. Append-only caches can also resume after any block."""
        needs_state = bool(self._executor.pool.layout.overwritten)
        for length in reversed(candidates):
            name = hashes.at(length)
            for kind in (_BRANCH, _TURN):
                if self._folder.has(name + kind):
                    return length, kind
            if length == in_blocks and not needs_state:
                return length, _BLOCK
        return 0, _BLOCK

    def restore(
        self, found: Found, key: str, tokens: Sequence[int], adapter: str | None, closest: CachedSequence | None
    ) -> bool:
        """Makes the key that beginning of a prompt, sharing what it can with the `closest` sequence in memory.

        Returns False if a file turns out to be damaged, or gone.
        """
        pool = self._executor.pool
        long_rope = is_long(len(tokens), self._executor.long_rope_after)
        tokens = tokens[: found.length]
        shared = self._shared_segments(closest, tokens, long_rope)
        start = blocks.first_missing(pool.layout, shared, found.length)
        lengths = {found.hashes.at(stop) + _BLOCK: stop for stop in _block_ends(start, found.length)}
        lengths[found.hashes.at(found.length) + found.kind] = found.length

        files = []
        for name in lengths:
            if (tensors := self._folder.read(name)) is None:
                return False
            files.append(tensors)
        sequence = blocks.restore(pool, key, tokens, shared, files)
        sequence.long_rope = long_rope
        sequence.adapter = adapter
        self._turn_hashes[sequence] = _hashes_in(files[-1][_SAME_TURN]) if found.kind == _TURN else set()
        now = time.time_ns()
        for name, length in lengths.items():
            self._folder.touch(name, _used_at(now, length))
        return True

    def _shared_segments(
        self, closest: CachedSequence | None, tokens: Sequence[int], long_rope: bool
    ) -> SegmentsBySlot:
        pool = self._executor.pool
        source = None if closest is None else pool.sequences.get(closest.key)
        if source is None or pool.fixed or source.long_rope != long_rope:
            return {}
        return source.storage.share(common_length(source.tokens, tokens), len(source))

    # Writing

    def note_change(self, sequence: CachedSequence) -> None:
        """Has a sequence written once it has been idle for a while, unless it is compressed and so only approximate."""
        self._unsaved.pop(sequence.key, None)
        scope = self._scope(sequence.lineage.adapter)
        if scope is not None and sequence.lineage.compression is None:
            self._unsaved[sequence.key] = _Unsaved(time.monotonic(), scope)
            self._set_timer()

    def save_idle(self, seconds: float | None = None) -> None:
        """Writes the sequences that have not changed for so long; by default, for `IDLE_SECONDS`."""
        latest = time.monotonic() - (IDLE_SECONDS if seconds is None else seconds)
        while self._unsaved:
            key, unsaved = next(iter(self._unsaved.items()))
            if unsaved.since > latest:
                return
            self.save(key)

    def save_before_losing(self, key: str, checkpoint: int) -> None:
        """Writes a sequence now, if this checkpoint of it is one that would be written."""
        if key in self._unsaved and key in self._executor.pool.sequences:
            history = self._executor.pool.sequences[key].history()
            if checkpoint in self._resume_points(self._cache.sequences[key], history):
                self.save(key)

    def save(self, key: str) -> None:
        """Copies what the disk lacks of a sequence, to be written in the background. One in use waits for its end."""
        unsaved = self._unsaved.pop(key, None)
        sequence = self._cache.sequences.get(key)
        state = self._executor.pool.sequences.get(key)
        if unsaved is None or sequence is None or state is None or sequence.request is not None:
            return
        points = self._resume_points(sequence, state.history())
        hashes = _hashes(unsaved.scope, state.tokens, state.long_rope)
        now = time.time_ns()
        for stop in _block_ends(0, max(points, default=0)):
            name = hashes.at(stop) + _BLOCK
            if not self._folder.touch(name, _used_at(now, stop)):
                entries = blocks.copy_entries(state, stop - BLOCK_TOKENS, stop)
                self._folder.write_later(name, entries, _used_at(now, stop))

        turn_hashes = {hashes.at(length) for length, kind in points.items() if kind == _TURN}
        for length, kind in points.items():
            name = hashes.at(length)
            used_at = _used_at(now, length + 1)
            if self._folder.touch(name + _BRANCH, used_at) or self._folder.touch(name + kind, used_at):
                continue
            tensors = blocks.copy_state(state, length)
            if kind == _TURN:
                tensors[_SAME_TURN] = _as_tensor(turn_hashes)
            self._folder.write_later(name + kind, tensors, used_at)
        for name in self._turn_hashes.get(state, set()) - turn_hashes:
            self._folder.remove(name + _TURN)
        self._turn_hashes[state] = turn_hashes

    def close(self) -> None:
        """Writes all that is warm, and waits for the disk.

        It takes the lock itself. The garbage collector may call it in any thread, even one that the lock's holder is
        waiting for, so it does not wait for ever.
        """
        has_work = bool(self._unsaved) or self._timer is not None
        if has_work and self._executor.lock.acquire(timeout=_LOCK_SECONDS):
            try:
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer = None
                with without_autograd():
                    self.save_idle(seconds=0)
            finally:
                self._executor.lock.release()
        self._folder.flush()

    def _resume_points(self, sequence: CachedSequence, history: History) -> dict[int, str]:
        """The few lengths whose states are worth their size, ascending, each with its kind of file."""
        end = len(history.tokens)
        branch_points = {history.reachable(node.length) for node in self._cache.path(sequence) if node.is_branch_point}
        if sequence.is_pinned:
            branch_points.add(end)
        for question in _QUESTION_LENGTHS:
            document = history.reachable(max(0, sequence.prompt_length - question))
            if document - sequence.reused_length >= _LONG_TEXT:
                branch_points.add(document)

        points = {}
        previous = _SHORTEST - _MIN_GAIN
        for length in sorted({*branch_points, turn_checkpoint(sequence, history), end}):
            # A next turn most often starts after the reply, however short that is.
            ends_a_reply = length > max(sequence.prompt_length, _SHORTEST) and length == end
            if ends_a_reply or length - previous >= _MIN_GAIN:
                points[length] = _BRANCH if length in branch_points else _TURN
                previous = length
        return points

    def _set_timer(self) -> None:
        """Has idle sequences written later. Steps write them too, but there may be no further step."""
        if self._unsaved and (self._timer is None or not self._timer.is_alive()):
            self._timer = threading.Timer(IDLE_SECONDS, self._on_timer)
            self._timer.daemon = True
            self._timer.start()

    def _on_timer(self) -> None:
        with self._executor.lock:
            if self._timer is not threading.current_thread():  # it was cancelled while it waited for the lock
                return
            try:
                with without_autograd():
                    self.save_idle()
            finally:
                self._timer = None  # only now, so that `close` waits for this
            self._set_timer()

    def _scope(self, adapter: str | None) -> str | None:
        """All but the tokens that decides what is cached under this adapter; None if that cannot be told."""
        if self._generation != self._executor.generation:
            self._generation = self._executor.generation
            self._scopes.clear()
        if adapter not in self._scopes:
            self._scopes[adapter] = scope_of(self._executor, adapter)
            if self._scopes[adapter] is None:
                warnings.warn("cache_dir is not used while the model has a hook or a foreign module.", stacklevel=1)
        return self._scopes[adapter]


def _hashes(scope: str, tokens: Sequence[int], long_rope: bool) -> PrefixHashes:
    return PrefixHashes(f"{scope}\nlong_rope={long_rope}", tokens)


def _as_tensor(hashes: set[str]) -> Tensor:
    return torch.tensor([list(bytes.fromhex(each)) for each in sorted(hashes)], dtype=torch.uint8, device="cpu")


def _hashes_in(tensor: Tensor) -> set[str]:
    return {bytes(row).hex() for row in tensor.tolist()}


def _block_ends(start: int, length: int) -> range:
    return range(start + BLOCK_TOKENS, length + 1, BLOCK_TOKENS)


def _used_at(now: int, length: int) -> int:
    """A file's time of use: a little older than those before it in the text, without which it is of no use."""
    return now - 1000 * length
