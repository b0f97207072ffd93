"""Exact softmax attention."""

from collections.abc import Mapping

import torch
from torch import Tensor

from litcache.kvcache.base import AppendOnly, Inputs, KVCache, LayerSpec, Mutable, Ring, State, with_kernels
from litcache.ops.attention import KEY_TILE, attention, causal_mask, untile, write_tiled
from litcache.ops.native import NativeOperators


def _whole_tiles(slots: int) -> int:
    return -(-slots // KEY_TILE) * KEY_TILE


def _slot_ranges(start: int, stop: int, slots: int) -> list[tuple[int, int]]:
    """Where positions [start, stop) are: in one range of slots, or in two if they wrap around."""
    first = start % slots
    end = first + stop - start
    return [(first, end)] if end <= slots else [(first, slots), (0, end - slots)]


@with_kernels
class DenseKVCache(KVCache):
    """Keeps every key and value that the layer can still see: all of them, or its sliding window."""

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        slots = _whole_tiles(capacity)
        if layer.window:
            # The slack beyond the window is the longest step that the ring can take, or take back.
            ring = _whole_tiles(layer.window + min(max(layer.window // 8, 16), 128))
            slots = min(slots, ring)
        shapes = {
            "keys": (layer.key_heads, slots // KEY_TILE, layer.key_size, KEY_TILE),
            "values": (layer.value_heads, slots, layer.value_size),
        }
        tensors = {name: torch.empty(shape, dtype=layer.dtype, device=layer.device) for name, shape in shapes.items()}
        return {
            name: Ring(x, layer.window, ring) if layer.window else AppendOnly(x, dim=1) for name, x in tensors.items()
        }

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        layer, length = state.layer, state.length + len(q)
        self._write(state, "keys", k.transpose(0, 1), length)
        self._write(state, "values", v.transpose(0, 1), length)
        keys, values = (self._read(state, name, length, floor=state.length) for name in ("keys", "values"))
        mask = causal_mask(len(q), keys.size(1), layer.window, q.device) if len(q) > 1 else None
        return attention(q.transpose(0, 1)[None], keys[None], values[None], layer.scale, mask)[0].transpose(0, 1)

    def _attend_natively(self, kernels: NativeOperators, inputs: Inputs, table: Tensor, layer: LayerSpec) -> Tensor:
        q, k, v, _ = inputs
        return kernels.cached_attention(q, k, v, table, layer.index, layer.scale, layer.window, layer.dtype)

    def _addresses(self, state: State) -> tuple[int, int, int]:
        return state["keys"].data_ptr(), state["values"].data_ptr(), state["values"].size(1)

    def _read(self, state: State, name: str, length: int, floor: int) -> Tensor:
        """Keys and values are [heads, tokens, size], oldest first."""
        if name not in ("keys", "values"):
            return super()._read(state, name, length, floor)
        start = max(0, floor + 1 - state.layer.window) if state.layer.window else 0
        parts = [
            untile(state[name], first, end) if name == "keys" else state[name][:, first:end]
            for first, end in _slot_ranges(start, length, state["values"].size(1))
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _write(self, state: State, name: str, tensor: Tensor, length: int) -> None:
        """Stores the tokens of `tensor` as the last of `length`."""
        if name not in ("keys", "values"):
            return super()._write(state, name, tensor, length)
        slots = state["values"].size(1)
        tensor = tensor[:, -slots:]
        for first, end in _slot_ranges(length - tensor.size(1), length, slots):
            part, tensor = tensor[:, : end - first], tensor[:, end - first :]
            if name == "keys":
                write_tiled(state[name], first, part)
            else:
                state[name][:, first:end] = part
        return None
