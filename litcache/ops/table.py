"""The tables through which kernels find each sequence's state. csrc/table.h has the same structs."""

from collections.abc import Sequence
from typing import NamedTuple


class SpanRow(NamedTuple):
    """One sequence's share of a step: `size` rows from `start` on, after `past` earlier tokens."""

    start: int
    size: int
    past: int
    states: int  # the address of what `pack_states` gave


class SegmentRow(NamedTuple):
    """The addresses of one KV head's entries in a segment, and how many there are."""

    keys: int
    key_scales: int
    values: int
    value_scales: int
    biases: int  # float16, added to the scores; 0 if there are none
    entries: int


class StateRow(NamedTuple):
    """One sequence's state in one cache slot.

    For attention, `first` and `second` are the addresses of the tail's keys and values. For a recurrent layer, they
    are those of the convolution's inputs and of the matrix.
    """

    first: int = 0
    first_scales: int = 0
    second: int = 0
    second_scales: int = 0
    capacity: int = 0  # of the tail, for each head
    tail_offset: int = 0  # the token at position p is entry p - tail_offset of the tail
    segment_count: int = 0
    segments_offset: int = 0  # set by `pack_states`
    query_count: int = 0
    queries: int = 0


SPAN_WIDTH = len(SpanRow._fields)
SEGMENT_WIDTH = len(SegmentRow._fields)
STATE_WIDTH = len(StateRow._fields)

# A slot's row, and its segments: all of the first head's, then all of the next head's.
SlotRows = tuple[StateRow, Sequence[SegmentRow]]


def pack_states(slots: Sequence[SlotRows]) -> list[int]:
    """A row for each slot, and then the segments of all. Rows find those by offsets, so it can move to a device."""
    rows: list[int] = []
    segments: list[int] = []
    for row, own_segments in slots:
        offset = len(slots) * STATE_WIDTH + len(segments) - len(rows)
        rows += row._replace(segments_offset=offset)
        for segment in own_segments:
            segments += segment
    return rows + segments
