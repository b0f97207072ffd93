"""The tensors of one sequence in every layer: growth, and copies in and out."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from litcache.caches.base import Addresses, AppendOnly, KVCache, LayerSpec, Mutable, Ring, State, copy_into_corner
from litcache.errors import CacheError

Key = tuple[int, str]  # a layer, and the name of one of its tensors

_GROWTH = 1.25
_CAPACITY_STEP = 64


class Layout:
    """Each layer's strategy, and what its tensors imply for all sequences."""

    def __init__(self, layers: Sequence[LayerSpec], strategies: Sequence[KVCache], max_length: int) -> None:
        self.layers, self.strategies, self.max_length = layers, strategies, max_length
        marked = {(layer.index, name): x for layer in layers for name, x in self.allocate(layer.index, 1).items()}
        self.device = next((layer.device for layer in layers if layer.device.type != "meta"), layers[0].device)
        self.keys = list(marked)
        self.append_only = [key for key, x in marked.items() if isinstance(x, AppendOnly)]
        self.overwritten = [key for key, x in marked.items() if isinstance(x, Mutable)]  # what a checkpoint copies
        self.replayed = [key for key in self.overwritten if not isinstance(marked[key], Ring)]
        self.logged_layers = frozenset(index for index, _ in self.replayed)
        self.pausing = list({id(s): s for s in strategies if s._next_pause(0) != math.inf}.values())
        self._rings = {(x.window, x.slots) for x in marked.values() if isinstance(x, Ring)}

    def allocate(self, index: int, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        strategy = self.strategies[index]
        marked = strategy.allocate(self.layers[index], capacity)
        if not isinstance(marked, Mapping) or not all(isinstance(x, AppendOnly | Mutable) for x in marked.values()):
            raise CacheError(
                f"{type(strategy).__name__}.allocate must return {{name: AppendOnly(...) or Mutable(...)}}."
            )
        return marked

    def floor_after(self, length: int) -> int:
        """The shortest length whose windows are whole in every ring, once `length` tokens have been written."""
        return max((length - slots + window - 1 for window, slots in self._rings if length > slots), default=0)

    def floor_of_copy(self, length: int) -> int:
        """The same for rings restored from a checkpoint, which has only the window of its own length."""
        return length if any(length >= window for window, _ in self._rings) else 0

    def longest_step(self, past: int) -> float:
        """More tokens would overwrite part of the first one's window, or pass a point of eviction."""
        in_rings = (max(slots - past, slots - window + 1) for window, slots in self._rings)
        return min((*in_rings, *(strategy._next_pause(past) - past for strategy in self.pausing)), default=math.inf)

    def rewinds_freely(self, length: int) -> bool:
        """Whether a sequence this long reaches every shorter length without checkpoints."""
        return not self.replayed and self.floor_after(length) == 0


class Storage:
    def __init__(self, layout: Layout, length: int) -> None:
        self.layout = layout
        self.capacity = self._capacity_for(length)
        self.states = [State(layer, layout.allocate(layer.index, self.capacity)) for layer in layout.layers]
        self._table = np.zeros((len(self.states), len(Addresses._fields)), np.int64)
        self._table_is_current = False
        self._on_device = torch.from_numpy(self._table)

    @property
    def nbytes(self) -> int:
        own = (state for state in self.states if state.layer.device == self.layout.device)
        return sum(tensor.nbytes for state in own for tensor in state.values())

    def addresses(self) -> int:
        """Where the kernels find this storage."""
        if not self._table_is_current:
            for row, strategy, state in zip(self._table, self.layout.strategies, self.states, strict=True):
                row[:] = strategy._addresses(state) if strategy._has_kernels() else 0
            if self.layout.device.type == "cuda":
                self._on_device = torch.from_numpy(self._table).to(self.layout.device)
            self._table_is_current = True
        return self._on_device.data_ptr()

    def upkeep(self, past: int) -> None:
        if due := [strategy for strategy in self.layout.pausing if past and strategy._next_pause(past - 1) == past]:
            for strategy, state in zip(self.layout.strategies, self.states, strict=True):
                if strategy in due and state.layer.device == self.layout.device:
                    strategy._upkeep(state, past)

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            self._resize(max(length, int(self.capacity * _GROWTH)))

    def trim(self, length: int) -> None:
        """Gives back memory after a deep cut."""
        if self.capacity > 4 * max(length, _CAPACITY_STEP):
            self._resize(length)

    def reset(self, keys: Iterable[Key]) -> None:
        """Gives these tensors their first values again."""
        for index, name in keys:
            self.states[index][name] = self.layout.allocate(index, self.capacity)[name].tensor

    def read(self, keys: Iterable[Key], length: int, floor: int) -> Iterator[tuple[Key, Tensor]]:
        for index, name in keys:
            yield (index, name), self.layout.strategies[index]._read(self.states[index], name, length, floor)

    def write(self, tensors: Iterable[tuple[Key, Tensor]], length: int) -> None:
        for key, tensor in tensors:
            index, name = key
            state, strategy = self.states[index], self.layout.strategies[index]
            resized = type(state._marked[name]) is Mutable and tensor.shape != state[name].shape
            if resized and not strategy._has_kernels():
                self.reset([key])  # copied at another capacity: nothing may linger beyond it
            strategy._write(state, name, tensor, length)

    def _capacity_for(self, length: int) -> int:
        return min(self.layout.max_length, -(-max(length, 1) // _CAPACITY_STEP) * _CAPACITY_STEP)

    def _resize(self, length: int) -> None:
        capacity = self._capacity_for(length)
        self._table_is_current = False
        self.capacity = min(self.capacity, capacity)
        # One layer at a time, so that the peak is small, and a failure leaves every layer usable.
        for index, state in enumerate(self.states):
            marked = dict(self.layout.allocate(index, capacity))
            for name, new in marked.items():
                if new.tensor.shape == state[name].shape:
                    marked[name] = state._marked[name]
                else:
                    copy_into_corner(new.tensor, state[name])
            state._marked = marked
        self.capacity = capacity
