"""Cache strategies, and the `Memory` that keeps every sequence's state."""

from litcache.caches.base import AppendOnly, KVCache, LayerSpec, Mutable, State
from litcache.caches.dense import DenseKVCache
from litcache.caches.entries import Entries
from litcache.caches.evicting import EvictingKVCache
from litcache.caches.hybrid import HybridKVCache
from litcache.caches.recurrent import RecurrentKVCache
from litcache.compression.base import Compressor
from litcache.compression.probes import Probe
from litcache.model.step import Step as Batch
from litcache.runtime.memory import Memory

__all__ = [
    "AppendOnly",
    "Batch",
    "Compressor",
    "DenseKVCache",
    "Entries",
    "EvictingKVCache",
    "HybridKVCache",
    "KVCache",
    "LayerSpec",
    "Memory",
    "Mutable",
    "Probe",
    "RecurrentKVCache",
    "State",
]
