"""Flash decoding over ranks that have one KV head between them."""

import math

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec, Marks, State
from litcache.caches.dense import DenseKVCache
from litcache.caches.stored_basis import (
    in_stored_basis,
    queries_in_stored_basis,
)
from litcache.caches.tail import Side, Tail
from litcache.collectives import PeerGroup
from litcache.ops.attention import attention_weights

_SCORES_AT_ONCE = 2**24


class ShardedKVCache(DenseKVCache):
    """The exact cache, split by position: of n peers, peer i keeps positions i, i + n, i + 2n and so on.

    Each attends with the queries of all, and the results are merged by their log-sum-exp.
    """

    def __init__(self, peers: PeerGroup) -> None:
        self.peers = peers

    def own_positions(self, length: int) -> range:
        """The positions that this rank keeps of a sequence this long."""
        return range(self.peers.index, length, self.peers.count)

    def allocate(self, layer: LayerSpec, capacity: int) -> Marks:
        return super().allocate(layer, math.ceil(capacity / self.peers.count))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self._append(k, v, state)
            return self._merged(q, state, positions)

        return in_stored_basis(ops.REFERENCE, state.layer, q, k, v, attend_as_stored)

    def attend_again(self, q: Tensor, state: State, positions: Tensor) -> Tensor:
        return queries_in_stored_basis(ops.REFERENCE, state.layer, q, lambda q: self._merged(q, state, positions))

    def _merged(self, q: Tensor, state: State, positions: Tensor) -> Tensor:
        """The output for this rank's queries, over the entries of all peers."""
        results = self.peers.stacked(self._attend_for_all(q, state, positions))[:, self.peers.index]
        return ops.REFERENCE.merge_shares(results, state.layer.sinks, q.dtype)

    def _append(self, k: Tensor, v: Tensor, state: State) -> None:
        own_rows = slice((self.peers.index - state.length) % self.peers.count, None, self.peers.count)
        start = len(self.own_positions(state.length))
        if len(k[own_rows]):
            Tail(state).encode(Side.KEYS, start, k[own_rows].transpose(0, 1))
            Tail(state).encode(Side.VALUES, start, v[own_rows].transpose(0, 1))

    def _attend_for_all(self, q: Tensor, state: State, positions: Tensor) -> Tensor:
        """[peers, tokens, heads, size + 1]: each query's output over this rank's entries, then its log-sum-exp."""
        count = len(self.own_positions(state.length + len(q)))
        keys = Tail(state).decode(Side.KEYS, 0, count)[0].float()
        values = Tail(state).decode(Side.VALUES, 0, count)[0].float()
        key_positions = self.peers.index + self.peers.count * torch.arange(count, device=q.device)
        queries = self.peers.stacked(q).float()
        tokens_at_once = max(1, _SCORES_AT_ONCE // max(1, count * self.peers.count * q.size(1)))
        parts = []
        for start in range(0, len(q), tokens_at_once):
            some = slice(start, start + tokens_at_once)
            visible = key_positions <= positions[some, None, None]
            weights, log_sums = attention_weights(queries[:, some], keys, state.layer.attention_options, visible)
            parts.append(torch.cat([weights @ values, log_sums], dim=-1))
        return torch.cat(parts, dim=1)
