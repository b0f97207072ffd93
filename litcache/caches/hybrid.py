"""One strategy for each kind of layer."""

from torch import Tensor

from litcache.caches.base import KVCache, LayerSpec, Marks, State
from litcache.caches.dense import DenseKVCache
from litcache.caches.recurrent import RecurrentKVCache
from litcache.errors import CacheError
from litcache.ops.recurrence import AnyGates


class HybridKVCache(KVCache):
    """Gives each block the part for its kind of layer. The parts default to the exact caches."""

    layer_kinds = ("attention", "recurrent")

    def __init__(self, attention: KVCache | None = None, recurrent: KVCache | None = None) -> None:
        self.attention = DenseKVCache() if attention is None else attention
        self.recurrent = RecurrentKVCache() if recurrent is None else recurrent
        for kind, part in (("attention", self.attention), ("recurrent", self.recurrent)):
            if not isinstance(part, KVCache) or kind not in part.layer_kinds:
                raise CacheError(f"HybridKVCache({kind}=...) needs a KVCache for {kind} layers, not {part!r}.")

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        return part_for(self, layer).allocate(layer, capacity)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor, gates: AnyGates | None = None
    ) -> Tensor:
        recurrent_arguments = () if gates is None else (gates,)
        return part_for(self, state.layer).attend(q, k, v, state, positions, *recurrent_arguments)


def part_for(hybrid: HybridKVCache, layer: LayerSpec) -> KVCache:
    return hybrid.attention if layer.kind == "attention" else hybrid.recurrent
