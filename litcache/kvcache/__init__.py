"""Cache strategies, and the `Memory` that keeps every sequence's state."""

from litcache.kvcache.base import AppendOnly, KVCache, LayerSpec, Mutable, State
from litcache.kvcache.batch import Batch
from litcache.kvcache.dense import DenseKVCache
from litcache.kvcache.evicting import Entries, EvictingKVCache
from litcache.kvcache.hybrid import HybridKVCache
from litcache.kvcache.memory import Memory
from litcache.kvcache.recurrent import RecurrentKVCache

__all__ = [
    "AppendOnly",
    "Batch",
    "DenseKVCache",
    "Entries",
    "EvictingKVCache",
    "HybridKVCache",
    "KVCache",
    "LayerSpec",
    "Memory",
    "Mutable",
    "RecurrentKVCache",
    "State",
]
