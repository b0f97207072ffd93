"""All of a model's sequences, and the operations on them. `Memory` and the decode loop are its two users."""

import itertools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from litcache.caches.base import Inputs
from litcache.caches.batch import Feed
from litcache.caches.sequence import Checkpoint, Sequence
from litcache.caches.storage import Layout, Storage
from litcache.errors import CacheError
from litcache.ranks import Ranks

MICRO_BATCH_TOKENS = 512
MAX_TENTATIVE = 16


class Result(NamedTuple):
    """Of one micro-batch. The inputs last until the next one, and so do logits that are `reused`."""

    logits: Tensor | None
    hidden: Tensor | None
    inputs: dict[int, Inputs]
    reused: bool = False


class Model(Protocol):
    """What the pool needs of the model."""

    vocab_size: int
    long_rope_after: int | None
    ranks: Ranks

    @property
    def backend(self) -> str: ...
    def changes(self, thorough: bool) -> Literal["weights", "code"] | None: ...
    def run(self, feeds: list[Feed], layout: Layout, log: bool, hidden_layers: tuple[int, ...]) -> Result: ...
    def operators(self) -> AbstractContextManager[None]: ...
    def fingerprint(self) -> str: ...


@dataclass
class Append:
    """A sequence's part in `Pool.step`, and what came of it."""

    tokens: list[int]
    logit_count: int  # of the last tokens
    tentative: bool = False
    logits: Tensor | None = None
    hidden: Tensor | None = None


@contextmanager
def without_autograd() -> Iterator[None]:
    """Nor inference mode, whose tensors could not be changed outside it. Asking is far cheaper than switching."""
    if not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


def is_users(key: Hashable) -> bool:
    """Users number their sequences; the decode loop names its own with objects."""
    return isinstance(key, int)


class Pool:
    """A key that holds no sequence stands for an empty one. Call the methods inside `access`."""

    def __init__(
        self, model: Model, make_layout: Callable[[], Layout], batch_size: int, fixed: bool, checkpoint_bytes: int
    ) -> None:
        self.model, self.batch_size, self.checkpoint_bytes = model, batch_size, checkpoint_bytes
        self.sequences: dict[Hashable, Sequence] = {}
        self.closed = False
        self._make_layout, self._fixed = make_layout, fixed
        self._lock = threading.RLock()
        self._clock = itertools.count(1)
        self._start()

    def _start(self) -> None:
        self._spare: list[Storage] = []
        self.layout = self._make_layout()
        self._spare = [Storage(self.layout, self.layout.max_length) for _ in range(self.batch_size * self._fixed)]

    @contextmanager
    def access(self, thorough: bool = False, watch: bool = True) -> Iterator[None]:
        """Locks the pool, and if it is to `watch`, drops whatever a change to the model has made stale."""
        with self._lock, without_autograd():
            if self.closed:
                raise CacheError("These caches have been cleared or set again. Use the model's current Memory.")
            if watch and (change := self.model.changes(thorough)):
                stale = [key for key in self.sequences if change == "weights" or not is_users(key)]
                for key in stale:
                    self.free(key)
                if change == "weights":
                    self._start()
                if lost := list(filter(is_users, stale)):
                    warnings.warn(f"The weights have changed, so sequences {lost} are empty again.", stacklevel=4)
            yield

    def close(self) -> None:
        with self._lock:
            self.closed, self.sequences, self._spare = True, {}, []

    def tokens(self, key: Hashable) -> list[int]:
        return self.sequences[key].tokens if key in self.sequences else []

    def reachable(self, key: Hashable, length: int) -> int:
        return self.sequences[key].reachable(length) if key in self.sequences else 0

    def nbytes(self) -> int:
        own = sum(s.storage.nbytes + (s.tentative.nbytes if s.tentative else 0) for s in self.sequences.values())
        return own + sum(storage.nbytes for storage in self._spare) + self._bytes_in_checkpoints()

    def free(self, key: Hashable) -> None:
        self._recycle(self.sequences.pop(key, None))

    def _recycle(self, sequence: Sequence | None) -> None:
        if sequence is not None and self._fixed and len(self._spare) + len(self.sequences) < self.batch_size:
            self._spare.append(sequence.storage)

    def new_sequence(self, length: int) -> Sequence:
        """An empty sequence with room for `length` tokens, under no key yet."""
        if not self._spare:
            return Sequence(Storage(self.layout, self.layout.max_length if self._fixed else length))
        self._spare[-1].reset(self.layout.replayed)
        return Sequence(self._spare.pop())

    def put(self, key: Hashable, sequence: Sequence) -> None:
        old = self.sequences.pop(key, None)
        self.sequences[key] = sequence
        self._recycle(old)
        self._make_room(0, for_key=key)

    def step(
        self, appends: Mapping[Hashable, Append], hidden_layers: tuple[int, ...] = (), borrow: bool = False
    ) -> None:
        """Checks everything, then runs micro-batches. If one fails, each sequence goes back or is dropped.

        With `borrow`, the logits may be overwritten by the next step.
        """
        for key, append in appends.items():
            self._check_room(key, append)
        before = {key: len(self.tokens(key)) for key in appends}
        for key, append in appends.items():
            self._match_rope(key, before[key] + len(append.tokens))
        started: set[Hashable] = set()
        try:
            for key, append in appends.items():
                length = before[key] + len(append.tokens)
                if key not in self.sequences:
                    self.sequences[key] = self.new_sequence(length)
                    self.sequences[key].long_rope = self._is_long(length)
                self.sequences[key].storage.reserve(length)
                if append.tentative:
                    self.sequences[key].begin_tentative()
            self._run(appends, before, hidden_layers, started, borrow)
        except BaseException:
            for key, append in appends.items():
                if key in started or not before[key]:
                    self._recover(key, before[key], before[key] + len(append.tokens))
            raise

    def truncate(self, key: Hashable, length: int) -> None:
        """`length` must be reachable."""
        if length == 0:
            return self.free(key)
        sequence = self.sequences[key]
        try:
            with self.model.operators():
                sequence.truncate(length)
            self.touch(sequence, length)
            if not self._fixed:
                sequence.storage.trim(length)
        except BaseException:
            self.free(key)
            raise

    def fork(self, source: Hashable, target: Hashable, length: int) -> None:
        """The source must hold `length`, or have a checkpoint there."""
        if length == 0:
            return self.free(target)
        original, copy = self.sequences[source], self.new_sequence(length)
        copy.copy_from(original, length)
        original.tentative = None
        self.touch(copy, length)
        self.put(target, copy)

    def checkpoint(self, key: Hashable) -> bool:
        """Returns False, having changed nothing, if the budget has no room."""
        sequence = self.sequences.get(key)
        if sequence is None:
            return True
        if self.layout.overwritten and len(sequence) not in sequence.checkpoints:
            tensors = sequence.storage.read(self.layout.overwritten, len(sequence), len(sequence))
            if not self._make_room(sum(tensor.nbytes for _, tensor in tensors), for_key=key):
                return False
            sequence.checkpoints[len(sequence)] = sequence.copy_out(self.layout.overwritten)
        sequence.tentative = None
        self.touch(sequence, len(sequence))
        return True

    def touch(self, sequence: Sequence, length: int) -> None:
        if length in sequence.checkpoints:
            sequence.checkpoints[length].last_used = next(self._clock)

    def _bytes_in_checkpoints(self, keys: Collection[Hashable] | None = None) -> int:
        owners = (self.sequences[key] for key in (self.sequences if keys is None else keys))
        return sum(checkpoint.nbytes for checkpoint in {c for owner in owners for c in owner.checkpoints.values()})

    def _make_room(self, nbytes: int, for_key: Hashable) -> bool:
        """Takes from the sequence with the most checkpoints its least recently used, sparing users' while it can."""
        protected = [] if is_users(for_key) else list(filter(is_users, self.sequences))
        if self._bytes_in_checkpoints(protected) + nbytes > self.checkpoint_bytes:
            return False
        while self._bytes_in_checkpoints() + nbytes > self.checkpoint_bytes:

            def expendability(item: tuple[Hashable, Checkpoint]) -> tuple[bool, int, int]:
                key, checkpoint = item
                return not is_users(key), len(self.sequences[key].checkpoints), -checkpoint.last_used

            held = ((key, c) for key, sequence in self.sequences.items() for c in sequence.checkpoints.values())
            _, victim = max(held, key=expendability)
            for sequence in self.sequences.values():
                if sequence.checkpoints.get(victim.length) is victim:
                    del sequence.checkpoints[victim.length]
        return True

    def _check_room(self, key: Hashable, append: Append) -> None:
        past, count = len(self.tokens(key)), len(append.tokens)
        if past + count > self.layout.max_length:
            raise CacheError(
                f"Sequence {key} would have {past + count} tokens, but max_seq_length is {self.layout.max_length}. "
                "Truncate it, or set the caches with a larger max_seq_length."
            )
        pending = self.sequences[key].tentative if past else None
        count += past - pending.base.length if pending else 0
        if append.tentative and count > MAX_TENTATIVE:
            raise CacheError(
                f"Sequence {key} would have {count} tentative tokens, but max_tentative is {MAX_TENTATIVE}. "
                "Settle some first, with truncate or an ordinary step."
            )

    def _is_long(self, length: int) -> bool:
        return self.model.long_rope_after is not None and length > self.model.long_rope_after

    def _match_rope(self, key: Hashable, length: int) -> None:
        """LongRoPE turns every position by other angles once a sequence passes a length, so it is computed again."""
        old = self.sequences.get(key)
        if old is None or old.long_rope == self._is_long(length):
            return
        settled = old.tentative.base.length if old.tentative else len(old)
        self.free(key)
        try:
            sequence = self.sequences[key] = self.new_sequence(length)
            sequence.long_rope = not old.long_rope
            self._run({key: Append(old.tokens[:settled], 0)}, {key: 0}, (), set())
            if old.tentative:
                sequence.begin_tentative()
                self._run({key: Append(old.tokens[settled:], 0, tentative=True)}, {key: settled}, (), set())
        except BaseException:
            self.free(key)
            raise

    def _plan(self, appends: Mapping[Hashable, Append], before: Mapping[Hashable, int]) -> list[dict[Hashable, slice]]:
        plan: list[dict[Hashable, slice]] = []
        done = dict.fromkeys(appends, 0)
        while True:
            pieces, room = {}, MICRO_BATCH_TOKENS
            for key, append in appends.items():
                count = int(
                    min(len(append.tokens) - done[key], room, self.layout.longest_step(before[key] + done[key]))
                )
                if count:
                    pieces[key] = slice(done[key], done[key] + count)
                    done[key], room = done[key] + count, room - count
            if not pieces:
                return plan
            plan.append(pieces)

    def _run(
        self,
        appends: Mapping[Hashable, Append],
        before: Mapping[Hashable, int],
        hidden_layers: tuple[int, ...],
        started: set[Hashable],
        borrow: bool = False,
    ) -> None:
        logits: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        hidden: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        for pieces in (plan := self._plan(appends, before)):
            feeds = []
            started.update(pieces)
            for key, piece in pieces.items():
                append, sequence = appends[key], self.sequences[key]
                wanted = max(0, piece.stop - max(piece.start, len(append.tokens) - append.logit_count))
                feeds.append(sequence.feed(append.tokens[piece], len(sequence), wanted))
            result = self.model.run(feeds, self.layout, any(appends[key].tentative for key in pieces), hidden_layers)
            if result.logits is not None and result.reused and not (borrow and len(plan) == 1):
                result = result._replace(logits=result.logits.clone())
            row = logit_row = 0
            for key, feed in zip(pieces, feeds, strict=True):
                rows = slice(row, row + len(feed.tokens))
                self.sequences[key].advance(feed.tokens, result.inputs if appends[key].tentative else None, rows)
                if result.logits is not None and feed.logits:
                    logits[key].append(result.logits[logit_row : logit_row + feed.logits])
                if result.hidden is not None:
                    hidden[key].append(result.hidden[rows])
                row, logit_row = rows.stop, logit_row + feed.logits
        for key, append in appends.items():
            append.logits, append.hidden = _joined(logits[key]), _joined(hidden[key])

    def _recover(self, key: Hashable, length: int, attempted: int) -> None:
        """After a failed step, only append-only tensors and the untouched part of rings can be trusted."""
        sequence = self.sequences.pop(key, None)
        if sequence is None:
            return
        sequence.floor = max(sequence.floor, self.layout.floor_after(attempted))
        saved = max((n for n in sequence.checkpoints if n <= length), default=0)
        if self.layout.replayed or length < sequence.floor:
            # The decode loop carries on from any length. A user's sequence is as it was, or empty.
            length = saved if saved == length or not is_users(key) else 0
            sequence.tentative = None
            if length:
                sequence.restore(sequence.checkpoints[length])
        sequence.forget_after(length)
        self.sequences[key] = sequence
        if not length:
            self.free(key)


def _joined(parts: list[Tensor]) -> Tensor | None:
    return None if not parts else parts[0] if len(parts) == 1 else torch.cat(parts)
