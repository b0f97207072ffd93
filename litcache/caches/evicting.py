"""A bounded attention cache, whose policy is one function. drivers/evicting.py carries out the evictions."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec, Marks, Mutable, State
from litcache.caches.dense import DenseKVCache
from litcache.caches.entries import Entries
from litcache.caches.stored_basis import (
    stored_queries,
)
from litcache.caches.tail import allocate_tail
from litcache.errors import CacheError, check_integer
from litcache.ops.tiles import whole_tiles

MIN_BUDGET = 8

_LONGEST_INTERVAL = 64


def interval_for(budget: int) -> int:
    """The tokens between evictions: the largest power of two within a quarter of the budget, up to a limit."""
    return min(_LONGEST_INTERVAL, 1 << (budget.bit_length() - 3))


class EvictingKVCache(DenseKVCache):
    """Keeps the `budget` entries of each KV head that `score` ranks highest.

    It evicts only at multiples of `interval` tokens, so the result does not depend on how the input is split, and
    holds up to `interval` more entries in between.
    """

    # What is costly is kept only for a policy that declares it.
    uses_queries: ClassVar[bool] = False  # whether `score` reads Entries.queries
    uses_attention: ClassVar[bool] = False  # or Entries.attention
    uses_received: ClassVar[bool] = False  # or Entries.received
    uses_inputs: ClassVar[bool] = False  # or Entries.inputs

    def __init__(self, budget: int) -> None:
        check_integer("kv_budget", budget, minimum=MIN_BUDGET, error=CacheError)
        self.budget = int(budget)
        self.interval = interval_for(self.budget)

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """[heads, entries]. The highest stay; of equal scores, the later."""

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        tensors = allocate_tail(layer, whole_tiles(min(capacity, self.budget + self.interval)))
        positions = torch.arange(self.budget, dtype=torch.int32, device=layer.device).repeat(layer.key_heads, 1)
        tensors["positions"] = positions
        if self.uses_received:
            tensors["received"] = torch.zeros_like(positions, dtype=torch.float32)
        if keeps_queries(self):
            # Nothing is evicted within an interval, so its weights can be worked out afterwards from its queries.
            shape = (self.interval, layer.query_heads, layer.key_size)
            tensors["queries"] = positions.new_zeros(shape, dtype=torch.float32)
        if self.uses_inputs:
            tensors["inputs"] = positions.new_zeros(self.interval, layer.input_size, dtype=torch.float32)
        return {name: Mutable(tensor) for name, tensor in tensors.items()}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        if "queries" in state:
            latest = stored_queries(ops.REFERENCE, state.layer, q[-self.interval :])
            end = state.length + len(q)
            places = torch.arange(end - len(latest), end, device=q.device) % self.interval
            state["queries"][places] = latest.float()
        return super().attend(q, k, v, state, positions)


def keeps_queries(policy: EvictingKVCache) -> bool:
    return policy.uses_queries or policy.uses_attention or policy.uses_received
