"""The built-in eviction policies."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.caches.base import LayerSpec, Marks, Mutable
from litcache.caches.entries import Entries
from litcache.caches.evicting import EvictingKVCache, interval_for
from litcache.errors import CacheError, check_integer

SINKS = 4  # the first tokens, which soak up attention that has nowhere else to go


def most_pinned(budget: int) -> int:
    """The longest beginning that a window can pin: it must leave room for an interval of the latest tokens."""
    return budget - interval_for(budget)


class WindowKVCache(EvictingKVCache):
    """Keeps the first tokens, which soak up attention, and the latest (StreamingLLM).

    Args:
        budget: The tokens that it keeps, the pinned ones included.
        pinned: How many of the first tokens it keeps for good, such as those of a system prompt.
    """

    def __init__(self, budget: int, pinned: int = SINKS) -> None:
        super().__init__(budget)
        check_integer("pinned", pinned, error=CacheError)
        if pinned > most_pinned(self.budget):
            raise CacheError(
                f"A window with a kv_budget of {self.budget} can pin at most {most_pinned(self.budget)} tokens, not "
                f"{pinned}, since it also needs the latest ones. Raise kv_budget, or pin fewer."
            )
        self.pinned = int(pinned)

    def score(self, entries: Entries) -> Tensor:
        return torch.where(entries.positions < self.pinned, entries.length, entries.positions)

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        sinks = torch.zeros(layer.key_heads, self.pinned, layer.key_size, dtype=torch.float32, device=layer.device)
        return {**super().allocate(layer, capacity), "sinks": Mutable(sinks)}

    def options(self) -> dict[str, Any]:
        """The options, less a `pinned` that is the default, as in caches saved before it could be chosen."""
        options = super().options()
        if self.pinned == SINKS:
            del options["pinned"]
        return options


class H2OKVCache(EvictingKVCache):
    """Half the budget for the latest tokens, and half for those that have drawn the most attention (H2O)."""

    uses_received = True

    def score(self, entries: Entries) -> Tensor:
        age = entries.length - entries.positions
        # The attention is averaged over the queries that could see it, or old entries would win by seniority.
        return torch.where(age <= self.budget // 2, torch.inf, entries.received / age)


class SnapKVCache(EvictingKVCache):
    """The latest interval of tokens, and the neighbourhoods that they attend to (SnapKV)."""

    uses_attention = True

    def score(self, entries: Entries) -> Tensor:
        earlier = entries.attention.mean(1)[:, : -self.interval]
        smoothed = F.avg_pool1d(earlier, kernel_size=5, stride=1, padding=2)
        return F.pad(smoothed, (0, self.interval), value=torch.inf)
