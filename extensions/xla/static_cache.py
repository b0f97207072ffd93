"""A cache whose shapes never change, so that XLA compiles one graph for every decoded token."""

import torch
import torch.nn.functional as F

from litcache.kvcache import AppendOnly, KVCache


class StaticKVCache(KVCache):
    def __init__(self, length):
        self._length = length

    def allocate(self, layer, capacity):
        # Zeros, since a masked slot is still multiplied.
        shape = (layer.key_heads, max(capacity, self._length), layer.key_size)
        return {name: AppendOnly(torch.zeros(shape, dtype=layer.dtype, device=layer.device), dim=1) for name in "kv"}

    def attend(self, q, k, v, state, positions):
        """It reads only `positions`, which is data on the device: a host integer would become part of the graph."""
        layer = state.layer
        for name, new in (("k", k), ("v", v)):
            state[name].index_copy_(1, positions, new.transpose(0, 1).to(layer.dtype))
        slots = state["k"].size(1)
        distance = positions[:, None] - torch.arange(slots, device=q.device)
        visible = (distance >= 0) & (distance < (layer.window or slots))
        keys, values = (state[name].to(q.dtype).repeat_interleave(q.size(1) // layer.key_heads, 0) for name in "kv")
        output = F.scaled_dot_product_attention(q.transpose(0, 1), keys, values, visible, scale=layer.scale)
        return output.transpose(0, 1)
