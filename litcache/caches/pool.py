"""All of a model's sequences, and the memory that they share. It knows nothing of the model."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from litcache.caches.bounded_checkpoints import make_room_in_bounded_cache
from litcache.caches.history import Allocation, Compression, Footprint, History, SequenceKey, is_users
from litcache.caches.layout import Layout
from litcache.caches.segment import Segment
from litcache.caches.sequence import Checkpoint, SequenceState
from litcache.caches.storage import SegmentsBySlot, Storage, bytes_in


class _Histories(Mapping[SequenceKey, History]):
    """The sequences' histories. Each is made when it is asked for, so that many warm ones slow no step."""

    def __init__(self, sequences: Mapping[SequenceKey, SequenceState]) -> None:
        self._sequences = sequences

    def __getitem__(self, key: SequenceKey) -> History:
        return self._sequences[key].history()

    def __iter__(self) -> Iterator[SequenceKey]:
        return iter(self._sequences)

    def __len__(self) -> int:
        return len(self._sequences)


class Pool:
    """Sequences by key, within a budget for checkpoints. A key that holds no sequence stands for an empty one.

    With `fixed` storage, `batch_size` storages of the full length are allocated at once and handed from one sequence
    to the next. Call the methods inside `Executor.access`.

    Args:
        bounds_all: Whether `checkpoint_bytes` is for the prefix cache's checkpoints too, and not only for users'.
    """

    def __init__(self, layout: Layout, batch_size: int, fixed: bool, checkpoint_bytes: int, bounds_all: bool) -> None:
        self.layout = layout
        self.batch_size = batch_size
        self.fixed = fixed
        self.checkpoint_bytes = checkpoint_bytes
        self._bounds_all = bounds_all
        self.sequences: dict[SequenceKey, SequenceState] = {}
        self.histories: Mapping[SequenceKey, History] = _Histories(self.sequences)
        self._clock = itertools.count(1)
        self._spare = [Storage(layout, layout.max_length) for _ in range(batch_size if fixed else 0)]

    # What it holds

    def tokens(self, key: SequenceKey) -> list[int]:
        return self.sequences[key].tokens if key in self.sequences else []

    def reachable(self, key: SequenceKey, length: int) -> int:
        return self.sequences[key].reachable(length) if key in self.sequences else 0

    def footprint(self, key: SequenceKey, *, with_storage: bool) -> Footprint:
        """The memory that a sequence refers to. Fixed storage is left out: freeing the sequence would not free it."""
        sequence = self.sequences[key]
        storage = sequence.storage.allocations() if with_storage and not self.fixed else frozenset()
        checkpoints = {length: Allocation(id(saved), saved.nbytes) for length, saved in sequence.checkpoints.items()}
        return Footprint(storage, checkpoints)

    def nbytes(self) -> int:
        storages = [*self._spare, *(sequence.storage for sequence in self.sequences.values())]
        tentative = sum(sequence.tentative.nbytes for sequence in self.sequences.values() if sequence.tentative)
        return bytes_in(storages) + tentative + self.bytes_in_checkpoints(self.sequences)

    def bytes_in_checkpoints(self, keys: Iterable[SequenceKey]) -> int:
        checkpoints = {checkpoint for key in keys for checkpoint in self.sequences[key].checkpoints.values()}
        return sum(checkpoint.nbytes for checkpoint in checkpoints)

    def room_beside_users(self) -> int:
        """How many sequences the decode loop may run. With fixed storage, users' and pinned ones take from that."""
        if not self.fixed:
            return self.batch_size
        return max(1, self.batch_size - sum(map(self._is_protected, self.sequences)))

    # Changing sequences

    def reserve(self, key: SequenceKey, length: int, in_use: Collection[SequenceKey]) -> SequenceState:
        """The key's sequence, new if need be, with room for `length` tokens. Those `in_use` do not make way for it."""
        if key not in self.sequences:
            self.sequences[key] = SequenceState(self._new_storage(length, in_use))
        sequence = self.sequences[key]
        sequence.storage.reserve(length)
        sequence.last_used = next(self._clock)
        return sequence

    @contextmanager
    def replacing(
        self, key: SequenceKey, length: int, in_use: Collection[SequenceKey] = (), shared: SegmentsBySlot | None = None
    ) -> Iterator[SequenceState]:
        """Gives an empty sequence to fill, which then takes the key.

        If filling fails, the key keeps its old sequence. With fixed storage it loses it, as the memory is the same.
        """
        if self.fixed:
            self.free(key)
        sequence = SequenceState(self._new_storage(length, in_use, shared))
        try:
            yield sequence
        except BaseException:
            self._recycle(sequence.storage)
            raise
        sequence.last_used = next(self._clock)
        self.sequences[key] = sequence
        self._make_room_for_checkpoint(0, key)

    def free(self, key: SequenceKey) -> None:
        if key in self.sequences:
            self._recycle(self.sequences.pop(key).storage)

    def truncate(self, key: SequenceKey, length: int) -> None:
        """Goes back to a reachable length. If that fails, the sequence is dropped."""
        if length == 0:
            self.free(key)
            return
        sequence = self.sequences[key]
        try:
            sequence.truncate(length)
            self.touch_checkpoint(sequence, length)
            if not self.fixed:
                sequence.storage.trim(length)
        except BaseException:
            self.free(key)
            raise

    def fork(self, source: SequenceKey, target: SequenceKey, length: int, in_use: Collection[SequenceKey] = ()) -> None:
        """Makes the target the first `length` tokens of the source, whose history must reach that length."""
        if length == 0:
            self.free(target)
            return
        original = self.sequences[source]
        shared = None if self.fixed else original.storage.share(length, len(original))
        with self.replacing(target, length, {source, *in_use}, shared) as copy:
            copy.copy_from(original, length)
            self.touch_checkpoint(copy, length)
        original.tentative = None

    def recover(self, key: SequenceKey, length: int, attempted: int) -> None:
        """After a step from `length` to `attempted` has failed, a user's sequence is as it was, or empty.

        One of the prefix cache's may also be shorter, since its request is fed whatever it lacks.
        """
        sequence = self.sequences.pop(key, None)  # so that it stays dropped if this fails too
        if sequence is None:
            return
        reached = sequence.recover(length, attempted)
        self.sequences[key] = sequence
        if reached == 0 or (is_users(key) and reached < length):
            self.free(key)

    def release(self) -> None:
        """Frees all its memory, fixed storage included."""
        self.sequences.clear()
        self._spare.clear()

    def replace_with_compressed(self, key: SequenceKey, segments: Mapping[int, Segment], method: str) -> None:
        """These segments now stand for all of the sequence in their slots. If that fails, it is dropped."""
        sequence = self.sequences.pop(key)
        sequence.storage.replace_with_segments(segments, len(sequence))
        sequence.tentative = None
        sequence.checkpoints = {at: saved for at, saved in sequence.checkpoints.items() if at == len(sequence)}
        sequence.compression = self.new_compression(len(sequence), method)
        self.sequences[key] = sequence

    def new_compression(self, length: int, method: str) -> Compression:
        return Compression(next(self._clock), length, method)

    def _is_protected(self, key: SequenceKey) -> bool:
        return is_users(key) or self.sequences[key].is_pinned

    def _new_storage(
        self, length: int, in_use: Collection[SequenceKey], shared: SegmentsBySlot | None = None
    ) -> Storage:
        if not self.fixed:
            return Storage(self.layout, length, shared)
        # The prefix cache's sequences make way, since they can be computed again.
        expendable = [key for key in self.sequences if not self._is_protected(key) and key not in in_use]
        expendable.sort(key=lambda key: self.sequences[key].last_used)
        while expendable and not self._spare:
            self.free(expendable.pop(0))
        if self._spare:
            self._spare[-1].reset()
            return self._spare.pop()
        warnings.warn(
            f"All {self.batch_size} fixed caches hold sequences of yours, so one more is allocated to generate in. "
            "Free one, or raise batch_size.",
            stacklevel=2,
        )
        return Storage(self.layout, self.layout.max_length)

    def _recycle(self, storage: Storage) -> None:
        if self.fixed and len(self._spare) + len(self.sequences) < self.batch_size:
            self._spare.append(storage)

    # Checkpoints

    def checkpoint(self, key: SequenceKey) -> bool:
        """Makes the present length reachable later. Returns False, having changed nothing, if there is no room."""
        if key not in self.sequences:
            return True
        sequence = self.sequences[key]
        length = len(sequence)
        if self.layout.overwritten and length not in sequence.checkpoints:
            tensors = sequence.storage.read(self.layout.overwritten, length, length)
            sizes = {tensor_key: tensor.nbytes for tensor_key, tensor in tensors}
            if not is_users(key) and not make_room_in_bounded_cache(sequence, sizes):
                return False
            if not self._make_room_for_checkpoint(sum(sizes.values()), key):
                return False
            sequence.checkpoints[length] = sequence.copy_out(self.layout.overwritten)
        sequence.tentative = None
        self.touch_checkpoint(sequence, length)
        return True

    def touch_checkpoint(self, sequence: SequenceState, length: int) -> None:
        """Marks the checkpoint at this length, if there is one, as just used."""
        if length in sequence.checkpoints:
            sequence.checkpoints[length].last_used = next(self._clock)

    def _make_room_for_checkpoint(self, nbytes: int, owner: SequenceKey) -> bool:
        """Drops checkpoints until this many more bytes fit. Users' checkpoints make way only for users'."""
        if not self.layout.overwritten:
            return True
        if not self._bounds_all and not is_users(owner):  # then cache_bytes alone bounds it
            return True
        users = list(filter(is_users, self.sequences))
        bounded = list(self.sequences) if self._bounds_all else users
        protected = [] if is_users(owner) else users
        if self.bytes_in_checkpoints(protected) + nbytes > self.checkpoint_bytes:
            return False
        while self.bytes_in_checkpoints(bounded) + nbytes > self.checkpoint_bytes:
            victim = self._most_expendable_checkpoint(bounded)
            for sequence in self.sequences.values():
                if sequence.checkpoints.get(victim.length) is victim:
                    del sequence.checkpoints[victim.length]
        return True

    def _most_expendable_checkpoint(self, keys: Iterable[SequenceKey]) -> Checkpoint:
        """The least recently used checkpoint of the sequence that has the most.

        While there are others, it spares users', branch points, and the only way back to a compressed beginning.
        """

        def expendability(held: tuple[SequenceKey, Checkpoint]) -> tuple[bool, bool, int, int]:
            key, checkpoint = held
            sequence = self.sequences[key]
            is_ordinary = not checkpoint.is_branch_point and checkpoint.length != sequence.compressed_length
            return not is_users(key), is_ordinary, len(sequence.checkpoints), -checkpoint.last_used

        held = [(key, each) for key in keys for each in self.sequences[key].checkpoints.values()]
        _, checkpoint = max(held, key=expendability)
        return checkpoint
