"""One strategy for each kind of layer."""

from collections.abc import Mapping

from torch import Tensor

from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Mutable, State
from litcache.caches.dense import DenseKVCache
from litcache.caches.recurrent import RecurrentKVCache
from litcache.errors import CacheError
from litcache.ops.delta_rule import Gates


class HybridKVCache(KVCache):
    """Gives each block the part for its kind of layer. The parts default to the exact caches."""

    layer_kinds = ("attention", "recurrent")

    def __init__(self, attention: KVCache | None = None, recurrent: KVCache | None = None) -> None:
        self.attention = DenseKVCache() if attention is None else attention
        self.recurrent = RecurrentKVCache() if recurrent is None else recurrent
        for kind, part in (("attention", self.attention), ("recurrent", self.recurrent)):
            if not isinstance(part, KVCache) or kind not in part.layer_kinds:
                raise CacheError(f"HybridKVCache({kind}=...) needs a KVCache for {kind} layers, not {part!r}.")

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        return self._for_layer(layer).allocate(layer, capacity)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor, gates: Gates | None = None
    ) -> Tensor:
        return self._for_layer(state.layer).attend(q, k, v, state, positions, *([gates] if gates else []))

    def _for_layer(self, layer: LayerSpec) -> KVCache:
        return (self.attention if layer.kind == "attention" else self.recurrent)._for_layer(layer)
