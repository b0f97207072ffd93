"""Flash decoding over ranks that have one KV head between them: each keeps every so-manyth position."""

from collections.abc import Mapping

import torch
from torch import Tensor

from litcache import ops
from litcache.caches import dense
from litcache.caches.base import AppendOnly, Inputs, LayerSpec, Mutable, State
from litcache.caches.share import Peers, Place

_SCORES_AT_ONCE = 2**24


class ShardedKVCache(dense.DenseKVCache):
    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def allocate(self, layer: LayerSpec, capacity: int) -> Mapping[str, AppendOnly | Mutable]:
        return super().allocate(layer, -(-capacity // self._peers.count))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, state: State, positions: Tensor) -> Tensor:
        count, index = self._peers.count, self._peers.index
        start, end = self._entries(state.length), self._entries(state.length + len(q))

        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for side, x in enumerate((k, v)) if end > start else ():
                dense.write_encoded(state, side, start, x[(index - state.length) % count :: count].transpose(0, 1))
            keys, values = (dense.read_decoded(state, side, 0, end)[0].float() for side in (0, 1))
            held = index + count * torch.arange(end, device=q.device)
            queries = self._peers.stacked(q).float() * state.layer.scale  # [ranks, tokens, heads, size]
            step = max(1, _SCORES_AT_ONCE // max(1, end * count * q.size(1)))
            parts = [
                _partial_attention(some, keys, values, held <= places[:, None, None])
                for some, places in zip(queries.split(step, dim=1), positions.split(step), strict=True)
            ]
            results = self._peers.stacked(torch.cat(parts, dim=1))[:, index]
            return (results[..., -1:].softmax(0) * results[..., :-1]).sum(0).to(q.dtype)

        return dense.in_stored_basis(ops.REFERENCE, state.layer, Inputs(q, k, v), attend_as_stored)

    def _entries(self, length: int) -> int:
        return (length + self._peers.count - 1 - self._peers.index) // self._peers.count

    def _saved_name(self) -> str:
        return dense.DenseKVCache.__name__

    def _place(self, layer: LayerSpec, name: str, shape: torch.Size) -> Place:
        count, index = self._peers.count, self._peers.index
        return {**super()._place(layer, name, shape), 1: range(index, index + count * shape[1], count)}


def _partial_attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """The output, and then its log-sum-exp. Where a shard shows a query nothing, they are 0 and minus infinity."""
    scores = (queries @ keys.T).masked_fill(~visible, -torch.inf)
    log_sum = scores.logsumexp(-1, keepdim=True)
    return torch.cat([torch.where(visible, scores - log_sum, -torch.inf).exp() @ values, log_sum], dim=-1)
