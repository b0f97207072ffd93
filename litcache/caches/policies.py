"""The built-in eviction policies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.caches.base import LayerSpec, Marks, Mutable
from litcache.caches.entries import Entries
from litcache.caches.evicting import EvictingKVCache

SINKS = 4


class WindowKVCache(EvictingKVCache):
    """The first few tokens, which soak up attention that has nowhere else to go, and the latest (StreamingLLM)."""

    def score(self, entries: Entries) -> Tensor:
        return torch.where(entries.positions < SINKS, entries.length, entries.positions)

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        sinks = torch.zeros(layer.key_heads, SINKS, layer.key_size, dtype=torch.float32, device=layer.device)
        return {**super().allocate(layer, capacity), "sinks": Mutable(sinks)}


class H2OKVCache(EvictingKVCache):
    """Half the budget for the latest tokens, and half for those that have drawn the most attention (H2O)."""

    uses_received = True

    def score(self, entries: Entries) -> Tensor:
        age = entries.length - entries.positions
        # For each query that could see it, or old entries would win by seniority.
        return torch.where(age <= self.budget // 2, torch.inf, entries.received / age)


class SnapKVCache(EvictingKVCache):
    """The latest interval of tokens, and the neighbourhoods that they attend to (SnapKV)."""

    uses_attention = True

    def score(self, entries: Entries) -> Tensor:
        earlier = entries.attention.mean(1)[:, : -self.interval]
        smoothed = F.avg_pool1d(earlier, kernel_size=5, stride=1, padding=2)
        return F.pad(smoothed, (0, self.interval), value=torch.inf)
