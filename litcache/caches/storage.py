"""The tensors of one sequence in every cache slot: growth, sharing, and copies in and out."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from litcache.caches.base import Mutable, State
from litcache.caches.drivers.base import copy_into_corner
from litcache.caches.history import Allocation
from litcache.caches.layout import Layout, TensorKey
from litcache.caches.segment import Segment, total_length
from litcache.caches.store import Store
from litcache.ops.table import STATE_WIDTH, StateRow, pack_states

SegmentsBySlot = Mapping[int, tuple[Segment, ...]]

_GROWTH = 1.25
_CAPACITY_STEP = 64
_TAIL_OFFSET = StateRow._fields.index("tail_offset")


class Storage:
    """A `State` for each cache slot, with room for `capacity` tokens, and the table by which kernels find them."""

    def __init__(self, layout: Layout, length: int, shared: SegmentsBySlot | None = None) -> None:
        """Allocates room for at least `length` tokens. The `shared` segments already hold the first of them."""
        self.layout = layout
        self.capacity = self._capacity_for(length)
        self.states = [State(driver.layer, {}) for driver in layout.drivers]
        self._table: Tensor | None = None
        for slot in range(len(self.states)):
            self._start_tail(slot, shared.get(slot, ()) if shared else (), self.capacity)

    @property
    def private_bytes(self) -> int:
        return sum(tensor.nbytes for state in self._own_states() for tensor in state.values())

    def segments(self) -> Iterator[Segment]:
        for state in self._own_states():
            yield from state.segments

    def allocations(self) -> frozenset[Allocation]:
        """Its own memory and its segments, with the slots of other ranks as if they were here."""
        private = sum(tensor.nbytes for state in self.states for tensor in state.values())
        shared = (
            Allocation(id(segment.tensors), segment.nbytes) for state in self.states for segment in state.segments
        )
        return frozenset({Allocation(id(self), private), *shared})

    def address(self) -> int:
        """The address of its table of states. It stays the same throughout a step."""
        if self._table is None:
            rows = []
            for driver, state in zip(self.layout.drivers, self.states, strict=True):
                rows.append(driver.rows(state) if driver.has_kernels else (StateRow(), ()))
            device = self.layout.device if self.layout.device.type == "cuda" else "cpu"
            self._table = torch.tensor(pack_states(rows), dtype=torch.int64, device=device)
        return self._table.data_ptr()

    def evict(self, slot: int, past: int) -> None:
        """Lets a bounded cache make room, if it is due to, before the tokens that follow `past`."""
        state = self.states[slot]
        offset = state.tail_offset
        self.layout.drivers[slot].evict(state, past)
        if self._table is not None and state.tail_offset != offset:
            self._table[slot * STATE_WIDTH + _TAIL_OFFSET] = state.tail_offset

    def reserve(self, length: int) -> None:
        """Makes room for this many tokens. The private part grows by a share of itself, so growing is rare."""
        if length > self.capacity:
            shared = self._shared_length()
            self._resize(max(length, shared + int((self.capacity - shared) * _GROWTH)))

    def trim(self, length: int) -> None:
        """Gives back memory after a deep cut."""
        if self.capacity > 4 * max(length, _CAPACITY_STEP):
            self._resize(length)

    def share(self, length: int, held: int) -> SegmentsBySlot:
        """The segments that a fork of the first `length` tokens starts with. This sequence has `held` tokens in all.

        A long tail first becomes a segment, and a new tail begins after it.
        """
        shared = {}
        for slot, (driver, state) in enumerate(zip(self.layout.drivers, self.states, strict=True)):
            if not driver.shares_segments:
                continue
            if Store(state).is_worth_sharing(length):
                self.capacity = min(self.capacity, self._capacity_for(held))
                frozen = Segment.from_tail(state, held - state.tail_offset)
                self._start_tail(slot, (*state.segments, frozen), self.capacity)
            shared[slot] = Store(state).segments_within(length)
        return shared

    def rewind_segments(self, length: int) -> None:
        """Lets go of what its segments hold beyond `length`, so that the tail can carry on from there."""
        for slot, state in enumerate(self.states):
            if length >= total_length(state.segments):
                continue
            self.capacity = min(self.capacity, self._capacity_for(length))
            store = Store(state)
            kept = store.segments_within(length)
            rest = {name: store.read(name, total_length(kept), length) for name in state}
            self._start_tail(slot, kept, self.capacity)
            for name, entries in rest.items():
                store.tail.write(name, 0, entries)

    def replace_with_segments(self, segments: Mapping[int, Segment], length: int) -> None:
        """In these slots, one segment now stands for all `length` tokens, and the old memory is freed."""
        self.capacity = length
        for slot, segment in segments.items():
            self._start_tail(slot, (segment,), length)

    def copy_from(self, source: "Storage", keys: Iterable[TensorKey], length: int, min_rewind_length: int) -> None:
        """Copies these tensors of another sequence at this length, but for what the two share."""
        for key in keys:
            state = self.states[key.slot]
            if state.segments:
                rest = Store(source.states[key.slot]).read(key.name, state.tail_offset, length)
                self.write([(key, rest)], length)
            else:
                self.write(source.read([key], length, min_rewind_length), length)

    def read(
        self, keys: Iterable[TensorKey], length: int, min_rewind_length: int
    ) -> Iterator[tuple[TensorKey, Tensor]]:
        """Each tensor as files hold it: see `Driver.read`."""
        for key in keys:
            yield key, self.layout.drivers[key.slot].read(self.states[key.slot], key.name, length, min_rewind_length)

    def write(self, tensors: Iterable[tuple[TensorKey, Tensor]], length: int) -> None:
        """The inverse of `read`."""
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for key, tensor in tensors:
            driver = self.layout.drivers[key.slot]
            state = self.states[key.slot]
            if not tensor.is_cpu and driver.layer.kind == "recurrent" and tensor.shape == state[key.name].shape:
                targets.append(state[key.name])
                sources.append(tensor)
                continue
            resized = type(state.marks[key.name]) is Mutable and tensor.shape != state[key.name].shape
            if resized and not driver.has_kernels:  # it was copied at another capacity: nothing may linger beyond it
                state[key.name] = driver.allocate(self.capacity)[key.name].tensor
            if driver.evicts:
                self._table = None
            driver.write(state, key.name, tensor, length)
        _copy_all(targets, sources)

    def reset(self) -> None:
        """Readies it for another sequence: what later tokens build on gets its first values again."""
        self._table = None
        for slot in self.layout.replayed_slots:
            state = self.states[slot]
            state.tail_offset = 0
            for name, mark in self.layout.drivers[slot].allocate(self.capacity).items():
                if type(mark) is Mutable:
                    state[name] = mark.tensor

    def _own_states(self) -> list[State]:
        """The states of this rank's slots. Those of other ranks are on the meta device."""
        return [state for state in self.states if state.layer.device == self.layout.device]

    def _shared_length(self) -> int:
        return max((total_length(state.segments) for state in self.states), default=0)

    def _capacity_for(self, length: int) -> int:
        rounded = math.ceil(max(length, 1) / _CAPACITY_STEP) * _CAPACITY_STEP
        return min(self.layout.max_length, rounded)

    def _start_tail(self, slot: int, segments: tuple[Segment, ...], capacity: int) -> None:
        """Gives a slot these segments, and after them new, empty tensors."""
        state = self.states[slot]
        shared = total_length(segments)
        marks = dict(self.layout.drivers[slot].allocate(max(1, capacity - shared)))
        self._table = None
        state.marks, state.segments, state.tail_offset = marks, segments, shared  # at once, should Ctrl-C come

    def _resize(self, length: int) -> None:
        capacity = self._capacity_for(length)
        self._table = None
        self.capacity = min(self.capacity, capacity)
        # One slot at a time, so that the peak is small, and a failure leaves every slot usable.
        for driver, state in zip(self.layout.drivers, self.states, strict=True):
            marks = dict(driver.allocate(max(1, capacity - total_length(state.segments))))
            for name, mark in marks.items():
                if mark.tensor.shape == state[name].shape:
                    marks[name] = state.marks[name]
                else:
                    copy_into_corner(mark.tensor, state[name])
            state.marks = marks
        self.capacity = capacity


def copies_of(tensors: list[Tensor]) -> list[Tensor]:
    """A contiguous copy of each."""
    if not tensors or tensors[0].is_cpu:
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    copies = [tensor.new_empty(tensor.shape) for tensor in tensors]
    _copy_all(copies, tensors)
    return copies


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target. On a GPU that takes one launch for many tensors."""
    own = [index for index, target in enumerate(targets) if not target.is_meta]  # the rest are another rank's
    if own:
        torch._foreach_copy_([targets[i] for i in own], [sources[i] for i in own])


def bytes_in(storages: Iterable[Storage]) -> int:
    """The memory that these hold together, with each shared segment counted once."""
    private = 0
    shared: dict[int, int] = {}
    for storage in storages:
        private += storage.private_bytes
        shared |= {id(segment.tensors): segment.nbytes for segment in storage.segments()}
    return private + sum(shared.values())
