"""The exact cache of softmax attention."""

from torch import Tensor

from litcache import ops
from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Marks, Ring, State
from litcache.caches.store import Store
from litcache.caches.stored_basis import in_stored_basis, queries_in_stored_basis
from litcache.caches.tail import allocate_tail
from litcache.ops.tiles import whole_tiles

# A ring's slack beyond its window is the most tokens that it can take at once, or take back.
_MIN_SLACK = 16
_MAX_SLACK = 128
_SHARED_SLACK = 512  # later blocks need all of a step's windows at once, so less would shorten every step


class DenseKVCache(KVCache):
    """Keeps every key and value that the layer can still see: all of them, or its sliding window."""

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        capacity = whole_tiles(capacity)
        if not layer.window:
            return {name: AppendOnly(tensor, dim=1) for name, tensor in allocate_tail(layer, capacity).items()}
        slack = min(max(layer.window // 8, _MIN_SLACK), _MAX_SLACK)
        ring = whole_tiles(layer.window + (_SHARED_SLACK if layer.is_shared else slack))
        tail = allocate_tail(layer, min(capacity, ring))
        return {name: Ring(tensor, layer.window, ring) for name, tensor in tail.items()}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        return in_stored_basis(ops.REFERENCE, state.layer, q, k, v, Store(state).attend)

    def attend_again(self, q: Tensor, state: State, positions: Tensor) -> Tensor:
        """Attends with a later block's queries, for the tokens that `attend` has just stored."""
        return queries_in_stored_basis(ops.REFERENCE, state.layer, q, Store(state).attend_again)
