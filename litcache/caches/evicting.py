"""A bounded attention cache, whose policy is one function."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.caches import dense
from litcache.caches.base import Addresses, AppendOnly, KVCache, LayerSpec, Mutable, State, with_kernels
from litcache.caches.share import Place
from litcache.errors import CacheError, check_integer
from litcache.ops.attention import causal_mask

MIN_BUDGET = 8

_LONGEST_INTERVAL = 64


class Entries:
    """What one sequence holds in one layer, oldest first. Each KV head has its own entries.

    Attributes:
        length: The tokens seen so far.
        positions: [heads, entries]: where each entry came in the sequence.
    """

    def __init__(self, state: State, length: int, count: int) -> None:
        self._state, self._count, self.length = state, count, length
        kept = state["positions"][:, :count]
        since = torch.arange(length - count + kept.size(1), length, device=kept.device)
        self.positions = torch.cat([kept, since.expand(len(kept), -1)], dim=1)

    @cached_property
    def keys(self) -> Tensor:
        """[heads, entries, size], with RoPE applied."""
        return dense.change_basis(ops.REFERENCE, self._state.layer, 0, self._stored(0))

    @cached_property
    def values(self) -> Tensor:
        """[heads, entries, size]."""
        return dense.change_basis(ops.REFERENCE, self._state.layer, 1, self._stored(1))

    @cached_property
    def attention(self) -> Tensor:
        """[heads, interval, entries]: the weights that the latest tokens gave, averaged over each group of heads."""
        if "queries" not in self._state:
            raise CacheError("Entries.attention is not being kept. Set uses_attention = True on the policy.")
        layer, queries = self._state.layer, self._state["queries"]
        grouped = (queries * layer.scale).unflatten(1, (layer.key_heads, -1)).permute(1, 2, 0, 3)
        scores = (grouped.flatten(1, 2) @ self._stored(0).mT).unflatten(1, (-1, len(queries)))
        # Only the latest entries can be hidden from any of these queries.
        hidden = ~causal_mask(len(queries), len(queries), None, queries.device)
        scores[..., -len(queries) :].masked_fill_(hidden, -torch.inf)
        weights: Tensor = scores.softmax(-1).mean(1)
        return weights

    @cached_property
    def received(self) -> Tensor:
        """[heads, entries]: the sum of the weights that every token so far has given, averaged in the same way."""
        if "received" not in self._state:
            raise CacheError("Entries.received is not being kept. Set uses_received = True on the policy.")
        earlier = self._state["received"]
        return F.pad(earlier, (0, self._count - earlier.size(1))) + self.attention.sum(1)

    def _stored(self, side: int) -> Tensor:
        return dense.read_decoded(self._state, side, 0, self._count).float()


@with_kernels
class EvictingKVCache(dense.DenseKVCache):
    """Keeps the `budget` entries of each KV head that `score` ranks highest.

    It evicts only at multiples of `interval` tokens, so the result does not depend on how the input is split, and
    holds up to `interval` more entries in between.
    """

    uses_attention: ClassVar[bool] = False  # whether `score` reads Entries.attention
    uses_received: ClassVar[bool] = False  # or Entries.received

    def __init__(self, budget: int) -> None:
        check_integer("kv_budget", budget, minimum=MIN_BUDGET, error=CacheError)
        self.budget = int(budget)
        self.interval = min(_LONGEST_INTERVAL, 2 ** (self.budget.bit_length() - 3))  # at most a quarter of it

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """[heads, entries]. The highest stay; of equal scores, the later."""

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        tensors = dense.allocate_store(layer, dense.whole_tiles(min(capacity, self.budget + self.interval)))
        return {name: Mutable(tensor) for name, tensor in (tensors | self._notes(layer)).items()}

    def _notes(self, layer: LayerSpec) -> dict[str, Tensor]:
        """What is kept beside keys and values. Entries past the budget are the latest tokens, and need no note."""
        positions = torch.arange(self.budget, dtype=torch.int32, device=layer.device).repeat(layer.key_heads, 1)
        notes = {"positions": positions}
        if self.uses_received:
            notes["received"] = torch.zeros_like(positions, dtype=torch.float32)
        if self.uses_attention or self.uses_received:
            # Nothing is evicted within an interval, so its weights can be worked out afterwards from its queries.
            notes["queries"] = positions.new_zeros(
                self.interval, layer.query_heads, layer.key_size, dtype=torch.float32
            )
        return notes

    def _or_dense(self, layer: LayerSpec, max_length: int) -> KVCache:
        """The exact cache, for a layer that could never exceed the budget."""
        if min(layer.window or max_length, max_length) <= self.budget:
            return dense.DenseKVCache()
        if layer.window:
            raise CacheError(
                f"kv_cache {type(self).__name__} cannot evict inside block {layer.index}'s sliding window of "
                f"{layer.window}. Raise kv_budget from {self.budget} to at least that."
            )
        return self

    def _entries(self, length: int) -> int:
        last_pause = (length - 1) // self.interval * self.interval
        return length - max(0, last_pause - self.budget)

    def _observe(self, q: Tensor, state: State) -> None:
        if "queries" in state:
            end, latest = state.length + len(q), q[-self.interval :].float()
            state["queries"][torch.arange(end - len(latest), end, device=q.device) % self.interval] = latest

    def _addresses(self, state: State) -> Addresses:
        queries = state["queries"].data_ptr() if "queries" in state else 0
        return super()._addresses(state)._replace(budget=self.budget, interval=self.interval, queries=queries)

    def _place(self, layer: LayerSpec, name: str, shape: torch.Size) -> Place:
        if layer._share and name in ("queries", "positions", "received", "sinks"):
            return {1: layer._share.query_heads} if name == "queries" else {0: layer._share.key_heads}
        return super()._place(layer, name, shape)

    def _next_pause(self, past: int) -> float:
        return (max(past, 0 if self.uses_received else self.budget) // self.interval + 1) * self.interval

    def _upkeep(self, state: State, past: int) -> None:
        count = self._entries(past)
        entries = Entries(state, past, count)
        if count <= self.budget:
            state["received"][:, :count] = entries.received
            return
        scores = self.score(entries)
        if not isinstance(scores, Tensor) or scores.shape != entries.positions.shape:
            raise CacheError(f"{type(self).__name__}.score must return a tensor of {list(entries.positions.shape)}.")
        self._keep(state, entries, scores.argsort(dim=1, stable=True)[:, -self.budget :].sort().values)

    def _keep(self, state: State, entries: Entries, kept: Tensor) -> None:
        """Moves the entries `kept`, [heads, budget], to the front. Codes move as they are."""
        if self.uses_received:
            state["received"] = entries.received.gather(1, kept)
        state["positions"] = entries.positions.gather(1, kept)
        count = entries.positions.size(1)
        rows = (kept + count * torch.arange(len(kept), device=kept.device)[:, None]).flatten()
        for name in dense.STORED:
            if name in state:
                held = dense.read_entries(state, name, 0, count).flatten(0, 1)
                dense.write_entries(state, name, 0, held.index_select(0, rows).unflatten(0, kept.shape))
