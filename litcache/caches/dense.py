"""Softmax attention over a store of keys and values, as floats or as codes."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import Addresses, AppendOnly, Inputs, KVCache, LayerSpec, Mutable, Ring, State, with_kernels
from litcache.caches.share import Place
from litcache.ops.attention import KEY_TILE, untile, write_tiled
from litcache.ops.reference import Operators

SIDES = (("keys", "key_scales"), ("values", "value_scales"))  # the scales exist only beside codes
STORED = tuple(name for side in SIDES for name in side)


def whole_tiles(slots: int) -> int:
    return -(-slots // KEY_TILE) * KEY_TILE


def allocate_store(layer: LayerSpec, slots: int) -> dict[str, Tensor]:
    def empty(name: str, width: int, dtype: torch.dtype) -> Tensor:
        shape = (slots, width) if name == "values" else (slots // KEY_TILE, width, KEY_TILE)
        return torch.empty(layer.key_heads, *shape, dtype=dtype, device=layer.device)

    tensors = {}
    for (name, scales), codec in zip(SIDES, layer._codecs, strict=True):
        tensors[name] = empty(name, codec.width, codec.dtype)
        if codec.bits:
            tensors[scales] = empty(scales, 2 * codec.groups, torch.float16)
    return tensors


def read_entries(state: State, name: str, start: int, stop: int) -> Tensor:
    """Entries [start, stop) of one stored tensor, as [heads, entries, width]."""
    parts = [
        state[name][:, first:end] if name == "values" else untile(state[name], first, end)
        for first, end in _slot_ranges(state, start, stop)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def write_entries(state: State, name: str, start: int, entries: Tensor) -> None:
    for first, end in _slot_ranges(state, start, start + entries.size(1)):
        part, entries = entries[:, : end - first], entries[:, end - first :]
        if name == "values":
            state[name][:, first:end] = part
        else:
            write_tiled(state[name], first, part)


def read_decoded(state: State, side: int, start: int, stop: int) -> Tensor:
    """Keys (side 0) or values (side 1) as floats; those that are coded, in the Hadamard basis."""
    stored, scales = (read_entries(state, name, start, stop) if name in state else None for name in SIDES[side])
    assert stored is not None
    return state.layer._codecs[side].decode(stored, scales)


def write_encoded(state: State, side: int, start: int, entries: Tensor) -> None:
    for name, tensor in zip(SIDES[side], state.layer._codecs[side].encode(entries), strict=True):
        if tensor is not None:
            write_entries(state, name, start, tensor)


def change_basis(operators: Operators, layer: LayerSpec, side: int, x: Tensor) -> Tensor:
    """Into the basis that a side is stored in, or back. Codes lose far less once outliers are spread out."""
    return operators.hadamard(x) if layer._codecs[side].bits else x


def _slot_ranges(state: State, start: int, stop: int) -> list[tuple[int, int]]:
    """Where entries [start, stop) are: in one range of slots, or in two if they wrap around."""
    slots = state["values"].size(1)
    first = start % slots
    end = first + stop - start
    return [(first, end)] if end <= slots else [(first, slots), (0, end - slots)]


def in_stored_basis(operators: Operators, layer: LayerSpec, inputs: Inputs, attend: Callable[..., Tensor]) -> Tensor:
    q, k, v = (change_basis(operators, layer, side, x) for side, x in ((0, inputs.q), (0, inputs.k), (1, inputs.v)))
    return change_basis(operators, layer, 1, attend(q, k, v))


@with_kernels
class DenseKVCache(KVCache):
    """Keeps every key and value that the layer can still see: all of them, or its sliding window."""

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        if not layer.window:
            return {name: AppendOnly(x, dim=1) for name, x in allocate_store(layer, whole_tiles(capacity)).items()}
        # The slack beyond the window is the longest step that the ring can take, or take back.
        ring = whole_tiles(layer.window + min(max(layer.window // 8, 16), 128))
        store = allocate_store(layer, min(whole_tiles(capacity), ring))
        return {name: Ring(x, layer.window, ring) for name, x in store.items()}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        layer, end = state.layer, self._entries(state.length + len(q))
        start = end - len(q)

        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._observe(q, state)
            for side, x in enumerate((k, v)):
                write_encoded(state, side, start, x.transpose(0, 1))
            keys, values = (read_decoded(state, side, _oldest_needed(layer, start), end) for side in (0, 1))
            heard = ops.current().causal_attention(
                q.transpose(0, 1)[None], keys[None], values[None], layer.scale, layer.window
            )
            return heard[0].transpose(0, 1)

        return in_stored_basis(ops.REFERENCE, layer, Inputs(q, k, v), attend_as_stored)

    def _entries(self, length: int) -> int:
        """How many entries there are once this many tokens have been seen."""
        return length

    def _observe(self, q: Tensor, state: State) -> None:
        """Sees each step's queries, in the basis of the stored keys."""

    def _attend_natively(self, kernels: Operators, inputs: Inputs, table: Tensor, layer: LayerSpec) -> Tensor:
        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return kernels.cached_attention(q, k, v, table, layer.index, layer.scale, layer.window, layer._codecs)

        return in_stored_basis(kernels, layer, inputs, attend_as_stored)

    def _addresses(self, state: State) -> Addresses:
        pointers = [state[name].data_ptr() if name in state else 0 for name in STORED]
        return Addresses(*pointers)._replace(slots=state["values"].size(1))

    def _place(self, layer: LayerSpec, name: str, shape: torch.Size) -> Place:
        return {0: layer._share.key_heads} if layer._share and name in STORED else super()._place(layer, name, shape)

    def _read(self, state: State, name: str, length: int, floor: int) -> Tensor:
        """Stored tensors are [heads, entries, width], oldest first."""
        if name not in STORED:
            return super()._read(state, name, length, floor)
        return read_entries(state, name, _oldest_needed(state.layer, floor), self._entries(length))

    def _write(self, state: State, name: str, tensor: Tensor, length: int) -> None:
        if name not in STORED:
            return super()._write(state, name, tensor, length)
        return write_entries(state, name, self._entries(length) - tensor.size(1), tensor)


def _oldest_needed(layer: LayerSpec, position: int) -> int:
    return max(0, position + 1 - layer.window) if layer.window else 0
