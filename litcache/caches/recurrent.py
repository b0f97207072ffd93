"""The state of a recurrent layer: the delta rule, Mamba-2, or a gated convolution."""

from functools import partial

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec, Marks, Mutable, State
from litcache.errors import CacheError
from litcache.ops.recurrence import AnyGates, recurrence, with_per_token


class RecurrentKVCache(KVCache):
    """Keeps the convolution's last inputs, and a matrix if the layer has one: float32, and one size for any length."""

    layer_kinds = ("recurrent",)

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        def zeros(*shape: int) -> Mutable:
            return Mutable(torch.zeros(shape, dtype=torch.float32, device=layer.device))

        values = layer.value_heads * layer.value_size
        if layer.rule == "convolution":
            return {"conv": zeros(layer.conv_size - 1, values)}
        return {
            "conv": zeros(layer.conv_size - 1, 2 * layer.key_heads * layer.key_size + values),
            "state": zeros(layer.value_heads, layer.key_size, layer.value_size),
        }

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor, gates: AnyGates | None = None
    ) -> Tensor:
        if gates is None:
            raise CacheError("RecurrentKVCache.attend needs the layer's gates. Pass them on as the sixth argument.")
        # The operators take a batch of sequences.
        gates = with_per_token(gates, [gate[None] for gate in gates.per_token])
        before = {name: tensor[None] for name, tensor in state.items()}
        delta_rule = partial(ops.current().delta_rule, dtype=q.dtype)
        output, after = recurrence((q[None], k[None], v[None]), gates, before, own_delta_rule=delta_rule)
        for name, tensor in after.items():
            state[name] = tensor[0]
        return output[0]
