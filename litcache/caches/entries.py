"""What an eviction policy or a compressor sees."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.store import Store
from litcache.caches.stored_basis import (
    change_basis,
    given_keys,
)
from litcache.caches.tail import Side
from litcache.errors import CacheError
from litcache.ops.attention import attention_scores, share_beside_sinks

_WEIGHTS_AT_ONCE = 2**24


class Observation(NamedTuple):
    """What a run of tokens gave one layer: the sequence's latest tokens, or a probe's, which come after its end."""

    start: int  # the position of the first
    queries: Tensor | None = None  # [tokens, query heads, size], with RoPE applied
    inputs: Tensor | None = None  # [tokens, width]
    keys: Tensor | None = None  # of a probe: [tokens, KV heads, size]
    span: range | None = None  # of a probe: the positions that it is about


class Entries:
    """What one sequence holds in one layer, oldest first. Each KV head has its own entries.

    docs/writing-a-cache.md lists the members and their shapes. Each is computed when it is first read.
    """

    def __init__(self, state: State, length: int, observation: Observation) -> None:
        self._state = state
        self._store = Store(state)
        self._observation = observation
        self.layer = state.layer
        self.length = length
        self.span = range(length) if observation.span is None else observation.span

    @cached_property
    def positions(self) -> Tensor:
        """[heads, entries]: where each entry came in the sequence, and -1 where it is padding."""
        return self._store.positions(self.length)

    @cached_property
    def held(self) -> Tensor:
        """[heads, entries]. Once compressed, a head with fewer entries than the most begins with padding."""
        return self.positions >= 0

    @cached_property
    def keys(self) -> Tensor:
        """[heads, entries, size], with RoPE applied."""
        stored = self._as_stored(Side.KEYS)
        if not self.layer.codecs[Side.KEYS].bits:  # floats are stored as they are given
            return stored
        return given_keys(self.layer, stored.transpose(0, 1)).transpose(0, 1)

    @cached_property
    def values(self) -> Tensor:
        """[heads, entries, size]."""
        return change_basis(ops.REFERENCE, self.layer, Side.VALUES, self._as_stored(Side.VALUES))

    @cached_property
    def biases(self) -> Tensor:
        """[heads, entries]: what an earlier compression adds to each entry's score. Padding has minus infinity."""
        return self._store.biases(self.positions.size(1))

    @cached_property
    def keys_before_rope(self) -> Tensor:
        """[heads, entries, size]."""
        return self._rotated(self.keys, self.positions, backwards=True)

    @cached_property
    def value_output_norms(self) -> Tensor:
        """[heads, group, entries]: the norm of each value after each query head's part of the output projection."""
        layer = self.layer
        if layer.output_weight is None:
            raise CacheError(
                f"Block {layer.index} does not say which weight projects its values. Do without the norms."
            )
        weight = ops.REFERENCE.lookup(
            layer.output_weight, torch.arange(layer.output_weight.shape[0], device=layer.device)
        )
        values = self.values[:, None]
        if layer.value_weight is not None:
            values = values[..., -layer.value_weight.size(-1) :] @ layer.value_weight.float().mT
        by_head = weight.float().T.reshape(layer.key_heads, self._group, values.size(-1), -1)
        squares = ((values @ (by_head @ by_head.mT)) * values).sum(-1)
        return squares.clamp(min=0).sqrt()

    @cached_property
    def queries(self) -> Tensor:
        """[heads, group, tokens, size]: those of the observed tokens, with RoPE applied."""
        queries = self._observed(self._observation.queries, "queries", "uses_queries")
        return queries.float().view(queries.size(0), self.layer.key_heads, self._group, -1).permute(1, 2, 0, 3)

    @cached_property
    def query_positions(self) -> Tensor:
        """[tokens]."""
        start = self._observation.start
        return torch.arange(start, start + self.queries.size(2), device=self.layer.device)

    @cached_property
    def queries_before_rope(self) -> Tensor:
        """[heads, group, tokens, size]."""
        return self._rotated(self.queries, self.query_positions, backwards=True)

    @cached_property
    def inputs(self) -> Tensor:
        """[tokens, width]: what the layer's projections were given for the observed tokens."""
        return self._observed(self._observation.inputs, "inputs", "uses_inputs").float()

    @cached_property
    def probe_keys(self) -> Tensor:
        """[heads, tokens, size]: the keys of a probe's own tokens."""
        if self._observation.keys is None:
            raise CacheError("Entries.probe_keys is there only in `score`, for a Compressor that has probes.")
        return self._observation.keys.float().transpose(0, 1)

    @cached_property
    def attention(self) -> Tensor:
        """[heads, tokens, entries]: the weights that the observed tokens gave, averaged over each group of heads."""
        self._observed(self._observation.queries, "attention", "uses_attention")
        blocks = [self._attention(tokens) for tokens in self._blocks_of_tokens()]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    @cached_property
    def received(self) -> Tensor:
        """[heads, entries]: the sum of the weights that every token so far has given, averaged in the same way."""
        if "received" in self._state:  # a bounded cache has added up those before its latest interval
            earlier = self._state["received"]
            return F.pad(earlier, (0, self.positions.size(1) - earlier.size(1))) + self.attention.sum(1)
        if self._observation.start > 0 or self._observation.queries is None:
            raise CacheError("Entries.received is not being kept. Set uses_received = True on your class.")
        return torch.stack([self._attention(tokens).sum(1) for tokens in self._blocks_of_tokens()]).sum(0)

    def with_rope(self, x: Tensor, positions: Tensor) -> Tensor:
        """Vectors, [..., tokens, size], as this layer would rotate them at these positions."""
        return self._rotated(x, positions, backwards=False)

    @property
    def _group(self) -> int:
        return self.layer.query_heads // self.layer.key_heads

    def _observed(self, tensor: Tensor | None, name: str, flag: str) -> Tensor:
        if tensor is None:
            raise CacheError(f"Entries.{name} is not being kept. Set {flag} = True on your class.")
        return tensor

    def _as_stored(self, side: Side) -> Tensor:
        return self._store.decode(side, 0, self._store.tail_entries(self.length)).float()

    def _blocks_of_tokens(self) -> list[slice]:
        tokens = self.queries.size(2)
        size = math.ceil(_WEIGHTS_AT_ONCE / (self.layer.query_heads * (self.positions.size(1) + tokens)))
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def _attention(self, tokens: slice) -> Tensor:
        """`attention` for these tokens. It does no more than it must: a bounded cache calls it very often."""
        queries = self.queries[:, :, tokens]
        keys = self.keys
        positions = self.positions
        is_probe = self._observation.keys is not None
        if is_probe:  # it attends to itself too
            keys = torch.cat([keys, self.probe_keys], dim=1)
            positions = torch.cat([positions, self.query_positions.expand(len(positions), -1)], dim=1)
        entries = slice(self.positions.size(1))
        is_compressed = self._store.compressed_length > 0

        scores = attention_scores(queries.flatten(1, 2), keys, self.layer.attention_options, None)
        scores = scores.view(*queries.shape[:-1], -1)
        if is_compressed:
            scores[..., entries] += self.biases[:, None, None]
        latest = slice(-self.queries.size(2), None)  # only these can come after one of the queries
        is_later = positions[:, None, None, latest] > self.query_positions[tokens, None]
        scores[..., latest].masked_fill_(is_later, -torch.inf)

        weights: Tensor = scores.softmax(-1)
        if self.layer.sinks is not None:
            sinks = self.layer.sinks.detach().view(-1, self._group, 1, 1)
            weights *= share_beside_sinks(scores.logsumexp(-1, keepdim=True), sinks)
        if is_compressed:  # a head may have kept nothing from before a query
            weights.nan_to_num_()
        return (weights[..., entries] if is_probe else weights).mean(1)

    def _rotated(self, x: Tensor, positions: Tensor, *, backwards: bool) -> Tensor:
        rope = self.layer.rope
        if rope is None:
            return x
        is_long = rope.long_after is not None and self.length > rope.long_after
        long = torch.full_like(positions, is_long, dtype=torch.int64)
        frequencies = rope.frequencies.to(x.device)
        if backwards:
            rotation = ops.REFERENCE.rotation(-positions, long, frequencies, 1 / rope.amplitude)
        else:
            rotation = ops.REFERENCE.rotation(positions, long, frequencies, rope.amplitude)
        return ops.REFERENCE.rope(x, rotation, self.layer.key_size)
