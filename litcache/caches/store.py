"""One sequence's keys and values in one cache slot: a few shared segments, and then a private tail."""

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.segment import STORED_NAMES, Segment, position_dtype, total_length
from litcache.caches.stored_basis import (
    change_basis,
)
from litcache.caches.tail import Side, Tail, stored_side
from litcache.errors import CacheError
from litcache.ops.attention import causal_attention
from litcache.ops.table import SlotRows, StateRow

# Kernels are fastest on long runs, so a short tail is copied rather than shared. Segments also grow with their number,
# which keeps them few.
MIN_SEGMENT_TOKENS = 256
_MIN_SEGMENT_GROWTH = 0.25


def oldest_visible(window: int | None, entry: int) -> int:
    """The first entry that the token at this entry attends to."""
    return max(0, entry + 1 - window) if window else 0


class Store:
    """A view of a `State` as segments and a tail. Its `attend` is the reference for the kernels, which get `rows`.

    No formula of the length says how many entries it holds. Each segment has a count for each head, and the tail has
    one entry in every head for each token from `tail_offset` on. Sharing and eviction both just raise that offset.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.tail = Tail(state)

    @property
    def compressed_length(self) -> int:
        """The tokens at the beginning that no longer have an entry in every head."""
        segments = self._state.segments
        return segments[0].length if segments and segments[0].is_compressed else 0

    def tail_entries(self, length: int) -> int:
        """How many entries the tail has been given once the sequence has this length."""
        return length - self._state.tail_offset

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Appends a step's tokens and attends. All are [tokens, heads, size], in the stored basis."""
        layer = self._state.layer
        start = self.tail_entries(self._state.length)
        end = start + len(q)
        oldest = oldest_visible(layer.window, start)
        if end - oldest > self.tail.capacity:
            raise CacheError("A bounded cache evicts only as a block's own strategy. Subclass it, rather than call it.")
        self.tail.encode(Side.KEYS, start, k.transpose(0, 1))
        self.tail.encode(Side.VALUES, start, v.transpose(0, 1))
        return self.attend_again(q)

    def attend_again(self, q: Tensor) -> Tensor:
        """Attends for a step whose tokens have been appended."""
        layer = self._state.layer
        start = self.tail_entries(self._state.length)
        end = start + len(q)
        oldest = oldest_visible(layer.window, start)
        queries = q.transpose(0, 1)[None]
        keys = self.decode(Side.KEYS, oldest, end)[None]
        values = keys if layer.values_are_keys else self.decode(Side.VALUES, oldest, end)[None]
        if self.compressed_length:
            biases = self.biases(keys.size(2)).repeat_interleave(layer.query_heads // layer.key_heads, dim=0)
            output = causal_attention(queries, keys, values, layer.attention_options, biases)
        else:
            output = ops.current().causal_attention(queries, keys, values, layer.attention_options)
        return output[0].transpose(0, 1)

    def rows(self) -> SlotRows:
        """Where the kernels find it."""
        state = self._state
        keys, key_scales, values, value_scales = (state[x].data_ptr() if x in state else 0 for x in STORED_NAMES)
        row = StateRow(
            first=keys,
            first_scales=key_scales,
            second=values,
            second_scales=value_scales,
            capacity=self.tail.capacity,
            tail_offset=state.tail_offset,
            segment_count=len(state.segments),
        )
        return row, [segment.row(head) for head in range(state.layer.key_heads) for segment in state.segments]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """[heads, entries, width] of one tensor, for positions [start, stop), none of which may be compressed."""
        parts = []
        for segment in self._state.segments:
            if start < segment.length and stop > 0:
                parts.append(segment.read_range(name, max(start, 0), min(stop, segment.length)))
            start -= segment.length
            stop -= segment.length
        parts.append(self.tail.read(name, max(start, 0), max(stop, 0)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def is_worth_sharing(self, length: int) -> bool:
        """Whether the tail should become a segment, for a fork that takes the first `length` tokens."""
        shared = total_length(self._state.segments)
        wanted = length - shared
        is_long = wanted >= max(MIN_SEGMENT_TOKENS, shared * _MIN_SEGMENT_GROWTH)
        return is_long and _fills_half(wanted, self.tail.capacity)

    def segments_within(self, length: int) -> tuple[Segment, ...]:
        """The segments that the first `length` tokens can go on using. The rest of those tokens have to be copied."""
        kept = []
        for segment in self._state.segments:
            if segment.length <= length:
                kept.append(segment)
            elif _fills_half(length, segment.capacity):
                kept.append(segment.first(length))
            length -= segment.length
        return tuple(kept)

    def decode(self, side: Side, oldest: int, end: int) -> Tensor:
        """The segments, and then entries [oldest, end) of the tail, as floats."""
        side = stored_side(self._state.layer, side)
        codec = self._state.layer.codecs[side]
        name, scales = side.names
        parts = []
        for segment in self._state.segments:
            parts.append(codec.decode(segment.read(name), segment.read(scales) if codec.bits else None))
        parts.append(self.tail.decode(side, oldest, end))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def positions(self, length: int) -> Tensor:
        """[heads, entries]: where each entry came in the sequence, and -1 for padding. It must not be a ring."""
        state = self._state
        if "positions" in state:  # a bounded cache notes them up to its budget; the rest are the latest tokens
            noted = state["positions"][:, : self.tail_entries(length)]
            first_unnoted = state.tail_offset + noted.size(1)
        elif self.compressed_length:
            segment = state.segments[0]
            noted = segment.read("positions")[..., 0].long().masked_fill(~segment.held(), -1)
            first_unnoted = segment.length
        else:
            noted = torch.empty(state.layer.key_heads, 0, dtype=torch.int64, device=state.layer.device)
            first_unnoted = 0
        latest = torch.arange(first_unnoted, length, device=noted.device)
        return torch.cat([noted, latest.expand(state.layer.key_heads, -1)], dim=1)

    def biases(self, entries: int) -> Tensor:
        """[heads, entries]: what is added to the scores. That is minus infinity for padding, and mostly zero."""
        layer = self._state.layer
        biases = torch.zeros(layer.key_heads, entries, dtype=torch.float32, device=layer.device)
        start = 0
        for segment in self._state.segments:
            own = biases[:, start : start + max(segment.counts)]
            if "biases" in segment.tensors:
                own.copy_(segment.read("biases")[..., 0])
            own.masked_fill_(~segment.held(), -torch.inf)
            start += own.size(1)
        return biases

    def compressed(self, length: int, kept: Tensor, rewritten: tuple[Tensor, Tensor] | None) -> Segment:
        """The entries that are `kept`, [heads, entries], as one new segment, perhaps with new values and biases.

        Codes that are not rewritten move as they are.
        """
        state = self._state
        entries = {}
        for name in state:
            parts = [segment.read(name) for segment in state.segments]
            entries[name] = torch.cat([*parts, self.tail.read(name, 0, self.tail_entries(length))], dim=1)[kept]
        entries["positions"] = self.positions(length)[kept].to(position_dtype(length))[:, None]
        biases = self.biases(kept.size(1))
        if rewritten is not None:
            values, biases = rewritten
            stored = change_basis(ops.REFERENCE, state.layer, Side.VALUES, values[kept])
            encoded = zip(Side.VALUES.names, state.layer.codecs[Side.VALUES].encode(stored), strict=True)
            entries |= {name: tensor for name, tensor in encoded if tensor is not None}
        if biases[kept].any():
            entries["biases"] = biases[kept].half()[:, None]
        if rewritten is not None and not all(tensor.isfinite().all() for tensor in entries.values()):
            raise CacheError("The rewritten values or biases are too large for the cache, so nothing was compressed.")
        return Segment.from_entries(entries, kept.sum(1).tolist(), length)


def _fills_half(entries: int, capacity: int) -> bool:
    """Whether a sequence uses enough of a segment to share it, since it would keep all of that memory alive."""
    return 2 * entries >= capacity
