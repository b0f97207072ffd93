"""What an eviction policy sees."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.store import Store
from litcache.caches.tail import Side, change_basis
from litcache.errors import CacheError
from litcache.ops.attention import attention_weights, causal_mask


class Entries:
    """What one sequence holds in one layer, oldest first. Each KV head has its own entries.

    Attributes:
        length: The tokens seen so far.
        positions: [heads, entries]: where each entry came in the sequence.
    """

    def __init__(self, state: State, length: int) -> None:
        self._state = state
        self._store = Store(state)
        self._count = self._store.tail_entries(length)
        self.length = length
        # Positions are noted only up to the budget. The entries beyond it are the latest tokens.
        noted = state["positions"][:, : self._count]
        unnoted = self._count - noted.size(1)
        latest = torch.arange(length - unnoted, length, device=noted.device)
        self.positions = torch.cat([noted, latest.expand(len(noted), -1)], dim=1)

    @cached_property
    def keys(self) -> Tensor:
        """[heads, entries, size], with RoPE applied."""
        return change_basis(ops.REFERENCE, self._state.layer, Side.KEYS, self._stored(Side.KEYS))

    @cached_property
    def values(self) -> Tensor:
        """[heads, entries, size]."""
        return change_basis(ops.REFERENCE, self._state.layer, Side.VALUES, self._stored(Side.VALUES))

    @cached_property
    def attention(self) -> Tensor:
        """[heads, interval, entries]: the weights that the latest tokens gave, averaged over each group of heads."""
        if "queries" not in self._state:
            raise CacheError("Entries.attention is not being kept. Set uses_attention = True on the policy.")
        layer = self._state.layer
        queries = self._state["queries"]  # [interval, query heads, size]
        interval = len(queries)
        group = layer.query_heads // layer.key_heads
        by_kv_head = queries.transpose(0, 1).reshape(layer.key_heads, group * interval, -1)
        mask = causal_mask(interval, self._count, None, queries.device).repeat(group, 1)
        weights, _ = attention_weights(by_kv_head, self._stored(Side.KEYS), layer.attention_options, mask)
        return weights.view(layer.key_heads, group, interval, -1).mean(1)

    @cached_property
    def received(self) -> Tensor:
        """[heads, entries]: the sum of the weights that every token so far has given, averaged in the same way."""
        if "received" not in self._state:
            raise CacheError("Entries.received is not being kept. Set uses_received = True on the policy.")
        earlier = self._state["received"]
        return F.pad(earlier, (0, self._count - earlier.size(1))) + self.attention.sum(1)

    def _stored(self, side: Side) -> Tensor:
        return self._store.tail.decode(side, 0, self._count).float()
