"""A whole cache from outside the package: exact attention, written as plainly as it can be.

PYTHONPATH=extensions litcache generate --kv_cache plain_cache.PlainCache --prompt "..."
"""

import torch
import torch.nn.functional as F

from litcache.kvcache import AppendOnly, KVCache


class PlainCache(KVCache):
    def allocate(self, layer, capacity):
        shape = (capacity, layer.key_heads, layer.key_size)
        return {name: AppendOnly(torch.empty(shape, dtype=layer.dtype, device=layer.device)) for name in "kv"}

    def attend(self, q, k, v, state, positions):
        layer = state.layer
        length = state.length + len(q)
        state["k"][state.length : length] = k
        state["v"][state.length : length] = v
        distance = positions[:, None] - torch.arange(length, device=q.device)
        visible = (distance >= 0) & (distance < (layer.window or length))
        q, k, v = (x.transpose(0, 1).to(q.dtype) for x in (q, state["k"][:length], state["v"][:length]))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=layer.scale, enable_gqa=True).transpose(0, 1)
