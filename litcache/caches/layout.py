"""A model's cache slots, and what their tensors imply for every sequence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Mutable, Ring
from litcache.caches.drivers import driver_for
from litcache.errors import CacheError


class TensorKey(NamedTuple):
    """Names one tensor of a sequence."""

    slot: int
    name: str


class Layout:
    """The driver of each cache slot, and their tensors sorted by how they rewind.

    Attributes:
        append_only: Rewinding these is free.
        overwritten: All the others, which a checkpoint copies.
        replayed: Those of the overwritten that are not rings. Taking back tentative tokens replays them from a copy.
        replayed_slots: The slots that have such a tensor.
        evicting_slots: This rank's slots of bounded caches.
        limited_slots: Those, and its rings: all that can take only so many tokens at once.
    """

    def __init__(
        self, layers: Sequence[LayerSpec], strategies: Sequence[KVCache], max_length: int, device: torch.device
    ) -> None:
        self.drivers = [driver_for(strategy, layer) for strategy, layer in zip(strategies, layers, strict=True)]
        self.max_length = max_length
        self.device = device
        self._slots = {(layer.index, layer.part): slot for slot, layer in enumerate(layers)}

        marks: dict[TensorKey, AppendOnly | Mutable] = {}
        for slot, driver in enumerate(self.drivers):
            marks |= {TensorKey(slot, name): mark for name, mark in driver.marks.items()}
        self.keys = list(marks)
        self.append_only = [key for key, mark in marks.items() if isinstance(mark, AppendOnly)]
        self.overwritten = [key for key, mark in marks.items() if isinstance(mark, Mutable)]
        self.replayed = [key for key in self.overwritten if not isinstance(marks[key], Ring)]
        self.replayed_slots = frozenset(key.slot for key in self.replayed)

        # Another rank's block has its slots on the meta device.
        own_slots = [slot for slot, layer in enumerate(layers) if layer.device == device]
        self.evicting_slots = [slot for slot in own_slots if self.drivers[slot].evicts]
        self.limited_slots = [slot for slot in own_slots if self.drivers[slot].evicts or self.drivers[slot].ring]
        self._shared = [driver for driver in self.drivers if driver.layer.is_shared]
        self._rings = {(driver.ring.window, driver.ring.capacity) for driver in self.drivers if driver.ring}

    def slot_of(self, layer: LayerSpec) -> int:
        """The number of the slot that a mixer declared."""
        if (layer.index, layer.part) not in self._slots:
            raise CacheError(f"Block {layer.index} has no cache. Call set_kv_caches again.")
        return self._slots[layer.index, layer.part]

    def longest_span(self, past: int) -> float:
        """The most tokens after `past` that one pass may take.

        Other slots cut a span into pieces as they need. One that later blocks read must hold all that any of its
        tokens sees, so the pass itself ends where that slot would evict or overwrite.
        """
        return min((driver.room(past) for driver in self._shared), default=math.inf)

    def min_rewind_length(self, length: int) -> int:
        """The shortest length whose windows are still whole in every ring, once `length` tokens have been written."""
        shortest = 0
        for window, capacity in self._rings:
            if length > capacity:
                shortest = max(shortest, length - capacity + window - 1)
        return shortest

    def min_rewind_length_of_copy(self, length: int) -> int:
        """The same for rings restored from a checkpoint, which has only the window of its own length."""
        return length if any(length >= window for window, _ in self._rings) else 0

    @property
    def free_rewind_limit(self) -> float:
        """The longest that a sequence can be and still reach every shorter length without checkpoints."""
        if self.replayed:
            return 0
        return min((capacity for _, capacity in self._rings), default=math.inf)
