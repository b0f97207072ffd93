"""How much memory the devices have left for caches, and how much a sequence will take."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from litcache.caches.layout import Layout
from litcache.runtime.executor import Executor

_HEADROOM = 0.05  # of a device's memory is left for activations, logits, graphs and fragmentation
_LENGTH_STEP = 64  # storage grows by at least so many tokens
_TYPICAL_LENGTH = 4096


class DeviceMemory(NamedTuple):
    """A device's bytes."""

    free: float
    total: float


def device_memory(device: torch.device) -> DeviceMemory | None:
    """A device's memory, or None if that is unknown, as on a CPU. What PyTorch holds but does not use is free."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return DeviceMemory(free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total)


def room_for_caches(executor: Executor, if_emptied: bool = False) -> float:
    """The bytes by which the sequences can still grow before any rank's headroom is touched. Every rank must ask.

    With `if_emptied`, it is all that a single sequence could ever have, with no headroom and no other sequence.
    """
    layout = executor.pool.layout
    memory = device_memory(layout.device)
    room = math.inf
    if memory is not None and (share := _own_share(layout)):
        own_room = memory.free + executor.pool.nbytes() if if_emptied else memory.free - _HEADROOM * memory.total
        room = own_room / share
    return min(executor.ranks.collect(room))


class SequenceSizes:
    """The bytes of a sequence by its length. As in the prefix cache's ledger, other ranks' blocks count too."""

    def __init__(self, layout: Layout) -> None:
        self._max_length = layout.max_length
        self._sharing = [driver.shares_segments for driver in layout.drivers]
        self._by_slot = functools.lru_cache(maxsize=1024)(functools.partial(_bytes_by_slot, layout))

    def nbytes(self, length: int, shared: int = 0) -> int:
        """The bytes of a sequence, without the segments of its first `shared` tokens, which another holds already."""
        whole = self._by_slot(self._capacity(length))
        tail = self._by_slot(self._capacity(length - shared))
        return sum(own if shares else full for shares, own, full in zip(self._sharing, tail, whole, strict=True))

    def _capacity(self, length: int) -> int:
        return min(self._max_length, math.ceil(max(1, length) / _LENGTH_STEP) * _LENGTH_STEP)


def _bytes_by_slot(layout: Layout, capacity: int) -> list[int]:
    """What each slot allocates for a sequence with room for so many tokens."""
    sizes = []
    for driver in layout.drivers:
        marks = driver.strategy.allocate(replace(driver.layer, device=torch.device("meta")), capacity)
        sizes.append(sum(mark.tensor.nbytes for mark in marks.values()))
    return sizes


def _own_share(layout: Layout) -> float:
    """The part of a sequence's bytes that this rank holds. It is less than all if others have some of the blocks."""
    is_own = [driver.layer.device == layout.device for driver in layout.drivers]
    if all(is_own):
        return 1
    sizes = _bytes_by_slot(layout, min(layout.max_length, _TYPICAL_LENGTH))
    return sum(size for size, own in zip(sizes, is_own, strict=True) if own) / sum(sizes)
