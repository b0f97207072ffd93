"""Cache strategies, and the `Memory` that keeps every sequence's state."""

from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Mutable, State
from litcache.caches.batch import Batch
from litcache.caches.dense import DenseKVCache
from litcache.caches.evicting import Entries, EvictingKVCache
from litcache.caches.hybrid import HybridKVCache
from litcache.caches.memory import Memory
from litcache.caches.recurrent import RecurrentKVCache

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
