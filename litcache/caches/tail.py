"""The private end of a store, to which a sequence's new keys and values are appended."""

import functools
from dataclasses import replace
from enum import IntEnum

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec, State
from litcache.caches.segment import STORED_NAMES
from litcache.ops.tiles import KEY_TILE, untile, write_tiled


class Side(IntEnum):
    """Keys or values, as an index into `LayerSpec.codecs`."""

    KEYS = 0
    VALUES = 1

    @property
    def names(self) -> tuple[str, str]:
        """The names of its tensor and of that tensor's scales."""
        return ("keys", "key_scales") if self is Side.KEYS else ("values", "value_scales")


def stored_side(layer: LayerSpec, side: Side) -> Side:
    """The side whose tensors hold this one."""
    return Side.KEYS if layer.values_are_keys else side


def allocate_tail(layer: LayerSpec, capacity: int) -> dict[str, Tensor]:
    """Empty tensors with room for `capacity` entries in each head, which must fill whole tiles."""

    def empty(name: str, width: int, dtype: torch.dtype) -> Tensor:
        shape = (capacity, width) if name == "values" else (capacity // KEY_TILE, width, KEY_TILE)
        return torch.empty(layer.key_heads, *shape, dtype=dtype, device=layer.device)

    tensors = {}
    for side in [Side.KEYS] if layer.values_are_keys else Side:
        codec = layer.codecs[side]
        name, scales = side.names
        tensors[name] = empty(name, codec.width, codec.dtype)
        if codec.bits:
            tensors[scales] = empty(scales, 2 * codec.groups, torch.float16)
    return tensors


def bytes_per_token(layer: LayerSpec) -> int:
    """What a tail takes for one token, in all heads."""
    one_tile = allocate_tail(replace(layer, device=torch.device("meta")), KEY_TILE)
    return sum(tensor.nbytes for tensor in one_tile.values()) // KEY_TILE


def moved_keys(layer: LayerSpec, keys: Tensor, distance: int) -> Tensor:
    """Keys, [..., entries, size], as they would have been rotated that many positions later."""
    if layer.rope is None:
        return keys
    return ops.REFERENCE.rope(keys, _rotation_by(distance, layer.rope.frequencies, keys.device), layer.key_size)


@functools.lru_cache(maxsize=256)  # a window cache asks for the same distances in every layer
@torch.inference_mode(False)  # or training could not use what inference has left here
def _rotation_by(distance: int, frequencies: Tensor, device: torch.device) -> Tensor:
    positions = torch.tensor([distance], device=device)
    return ops.REFERENCE.rotation(positions, torch.zeros_like(positions), frequencies.to(device), amplitude=1.0)


class Tail:
    """Reads and writes the tensors of `allocate_tail` as [heads, entries, width].

    Entry e is in place e % capacity, so the tail of a sliding window is a ring.
    """

    def __init__(self, state: State) -> None:
        self._state = state

    @property
    def capacity(self) -> int:
        return self._state["keys"].size(1) * KEY_TILE

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Entries [start, stop) of one tensor, as they are stored."""
        capacity = self.capacity
        first = start % capacity
        end = first + stop - start
        if end > capacity:  # they wrap around
            return torch.cat([self.read(name, first, capacity), self.read(name, 0, end - capacity)], dim=1)
        tensor = self._state[name]
        return tensor[:, first:end] if name == "values" else untile(tensor, first, end)

    def write(self, name: str, start: int, entries: Tensor) -> None:
        """The inverse of `read`."""
        capacity = self.capacity
        first = start % capacity
        room = capacity - first
        count = entries.size(1)
        if count > room:  # they wrap around
            self.write(name, first, entries[:, :room])
            self.write(name, 0, entries[:, room:])
        elif name == "values":
            self._state[name][:, first : first + count] = entries
        else:
            write_tiled(self._state[name], first, entries)

    def compact(self, kept: Tensor) -> None:
        """Moves the entries `kept`, [heads, entries], to the front. Codes move as they are."""
        heads, count = kept.shape
        capacity = self.capacity
        rows = (kept + torch.arange(0, heads * capacity, capacity, device=kept.device)[:, None]).view(-1)
        for name in STORED_NAMES:
            if name in self._state:
                tensor = self._state[name]
                by_entry = tensor if name == "values" else tensor.mT
                survivors = by_entry.reshape(heads * capacity, -1).index_select(0, rows)
                self.write(name, 0, survivors.view(heads, count, -1))

    def decode(self, side: Side, start: int, stop: int) -> Tensor:
        """Entries [start, stop) as floats, still in the stored basis."""
        side = stored_side(self._state.layer, side)
        name, scales_name = side.names
        scales = self.read(scales_name, start, stop) if scales_name in self._state else None
        return self._state.layer.codecs[side].decode(self.read(name, start, stop), scales)

    def encode(self, side: Side, start: int, entries: Tensor) -> None:
        """The inverse of `decode`. Values that are the keys are there already."""
        if stored_side(self._state.layer, side) is not side:
            return
        encoded = self._state.layer.codecs[side].encode(entries)
        for name, tensor in zip(side.names, encoded, strict=True):
            if tensor is not None:
                self.write(name, start, tensor)
