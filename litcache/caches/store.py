"""One sequence's keys and values in one cache slot: a few shared segments, and then a private tail."""

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.segment import STORED_NAMES, Segment, total_length
from litcache.caches.tail import Side, Tail
from litcache.errors import CacheError
from litcache.ops.attention import attention, causal_mask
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

        queries = q.transpose(0, 1)[None]
        keys = self._decode(Side.KEYS, oldest, end)[None]
        values = self._decode(Side.VALUES, oldest, end)[None]
        if any(min(segment.counts) < max(segment.counts) for segment in self._state.segments):
            output = attention(queries, keys, values, layer.scale, self._ragged_mask(len(q), keys.size(2)))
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
        """Entries [start, stop) of one tensor, counted over the segments and then the tail: [heads, entries, width]."""
        parts = []
        for segment in self._state.segments:
            if start < segment.length and stop > 0:
                parts.append(segment.read(name)[:, max(start, 0) : stop])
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

    def _decode(self, side: Side, oldest: int, end: int) -> Tensor:
        """The segments, and then entries [oldest, end) of the tail, as floats."""
        codec = self._state.layer.codecs[side]
        name, scales = side.names
        parts = []
        for segment in self._state.segments:
            parts.append(codec.decode(segment.read(name), segment.read(scales) if codec.bits else None))
        parts.append(self.tail.decode(side, oldest, end))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _ragged_mask(self, queries: int, keys: int) -> Tensor:
        """[query heads, queries, keys]: causal, and without the padding of heads that have fewer entries."""
        layer = self._state.layer
        filled = torch.cat([segment.filled() for segment in self._state.segments], dim=1)
        filled = F.pad(filled, (0, keys - filled.size(1)), value=True)
        filled = filled.repeat_interleave(layer.query_heads // layer.key_heads, dim=0)
        return filled[:, None] & causal_mask(queries, keys, None, filled.device)


def _fills_half(entries: int, capacity: int) -> bool:
    """A sequence keeps all of a segment's memory alive, so it shares one only if it uses a fair part."""
    return 2 * entries >= capacity
