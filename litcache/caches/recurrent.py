"""The state of a delta-rule layer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import Addresses, AppendOnly, Inputs, KVCache, LayerSpec, Mutable, State, with_kernels
from litcache.caches.share import Place
from litcache.errors import CacheError
from litcache.ops.delta_rule import Gates, convolve_and_recur
from litcache.ops.reference import Operators


@with_kernels
class RecurrentKVCache(KVCache):
    """Keeps the delta rule's matrix and the convolution's last inputs: float32, and one size for any length."""

    layer_kinds = ("recurrent",)

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        channels = 2 * layer.key_heads * layer.key_size + layer.value_heads * layer.value_size
        shapes = {
            "conv": (layer.conv_size - 1, channels),
            "state": (layer.value_heads, layer.key_size, layer.value_size),
        }
        return {
            name: Mutable(torch.zeros(shape, dtype=torch.float32, device=layer.device))
            for name, shape in shapes.items()
        }

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor, gates: Gates | None = None
    ) -> Tensor:
        if gates is None:
            raise CacheError("RecurrentKVCache.attend needs the layer's gates. Pass them on as the sixth argument.")
        batched = Gates(gates.log_decay[None], gates.erase[None], gates.write[None], gates.conv_weight)
        output, conv, matrix = convolve_and_recur(
            q[None], k[None], v[None], batched, state["conv"][None], state["state"][None], ops.current().delta_rule
        )
        state["conv"], state["state"] = conv[0], matrix[0]
        return output[0]

    def _attend_natively(self, kernels: Operators, inputs: Inputs, table: Tensor, layer: LayerSpec) -> Tensor:
        q, k, v, gates = inputs
        if gates is None or gates.conv_weight.size(1) != layer.conv_size:
            raise CacheError(f"Layer {layer.index} no longer has the convolution that its cache was made for.")
        return kernels.cached_delta_rule(q, k, v, gates, table, layer.index)

    def _addresses(self, state: State) -> Addresses:
        return Addresses(first=state["conv"].data_ptr(), second=state["state"].data_ptr())

    def _place(self, layer: LayerSpec, name: str, shape: torch.Size) -> Place:
        if layer._share and name in ("conv", "state"):
            channels = [channel for some in layer._share.channels for channel in some]
            return {1: channels} if name == "conv" else {0: layer._share.value_heads}
        return super()._place(layer, name, shape)
