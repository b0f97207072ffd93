"""The state of a delta-rule layer."""

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec, Marks, Mutable, State
from litcache.errors import CacheError
from litcache.ops.convolution import convolution
from litcache.ops.delta_rule import Gates


class RecurrentKVCache(KVCache):
    """Keeps the delta rule's matrix and the convolution's last inputs: float32, and one size for any length."""

    layer_kinds = ("recurrent",)

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        def zeros(*shape: int) -> Mutable:
            return Mutable(torch.zeros(shape, dtype=torch.float32, device=layer.device))

        channels = 2 * layer.key_heads * layer.key_size + layer.value_heads * layer.value_size
        return {
            "conv": zeros(layer.conv_size - 1, channels),
            "state": zeros(layer.value_heads, layer.key_size, layer.value_size),
        }

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor, gates: Gates | None = None
    ) -> Tensor:
        if gates is None:
            raise CacheError("RecurrentKVCache.attend needs the layer's gates. Pass them on as the sixth argument.")
        # The operators take a batch of sequences.
        dtype = q.dtype
        gates = Gates(gates.log_decay[None], gates.erase[None], gates.write[None], gates.conv_weight)
        (q, k, v), conv = convolution((q[None], k[None], v[None]), gates.conv_weight, state["conv"][None])
        output, matrix = ops.current().delta_rule(q, k, v, gates, state["state"][None], dtype)
        state["conv"] = conv[0]
        state["state"] = matrix[0]
        return output[0]
