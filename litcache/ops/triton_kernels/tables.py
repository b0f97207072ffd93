"""How the kernels find each sequence's state: through the same tables as those in csrc/table.h.

In a step that has been padded for a graph, the last spans are empty, and no span has the last tokens.
"""

import triton
import triton.language as tl

from litcache.ops.table import SEGMENT_WIDTH, SPAN_WIDTH, STATE_WIDTH, SegmentRow, SpanRow, StateRow
from litcache.ops.tiles import KEY_TILE


def _fields(row, *names):
    return [tl.constexpr(row._fields.index(name)) for name in names]


# The width of each table's rows, and the place of each field in them.
SPAN, STATE, SEGMENT, TILE = map(tl.constexpr, (SPAN_WIDTH, STATE_WIDTH, SEGMENT_WIDTH, KEY_TILE))
START, COUNT, PAST, STATES = _fields(SpanRow, "start", "size", "past", "states")
FIRST, SECOND, CAPACITY, TAIL_OFFSET = _fields(StateRow, "first", "second", "capacity", "tail_offset")
SEGMENT_COUNT, SEGMENTS_OFFSET = _fields(StateRow, "segment_count", "segments_offset")
QUERY_COUNT, QUERIES = _fields(StateRow, "query_count", "queries")
BIASES, ENTRY_COUNT = _fields(SegmentRow, "biases", "entries")

_SPANS_AT_ONCE = tl.constexpr(256)


@triton.jit
def number(field):
    """Loads a count or an offset. 32 bits hold it, and arithmetic on 64 would be several times slower."""
    return tl.load(field).to(tl.int32)


@triton.jit
def pointer(field, TYPE: tl.constexpr):
    """Loads an address. Saying that it is aligned lets the compiler load 16 bytes at once."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def state_of(span, slot):
    return pointer(span + STATES, tl.int64) + STATE * slot


@triton.jit
def find_rows(table, sequences, ROWS_PER_TOKEN: tl.constexpr, ROWS: tl.constexpr):
    """Shares each span out over programs of ROWS rows. Returns this one's span, and its first row in that span.

    That row may be past the span's end: each span is allowed one program more than its whole blocks, so that the
    grid depends only on the numbers of tokens and sequences.
    """
    begun = 0
    for first in range(0, sequences, _SPANS_AT_ONCE):
        indices = first + tl.arange(0, _SPANS_AT_ONCE)
        starts = tl.load(table + SPAN * indices + START, mask=indices < sequences, other=0).to(tl.int32)
        first_programs = starts * ROWS_PER_TOKEN // ROWS + indices
        begun += tl.sum(((indices < sequences) & (first_programs <= tl.program_id(0))).to(tl.int32))
    span = table + SPAN * (begun - 1)
    first_program = number(span + START) * ROWS_PER_TOKEN // ROWS + begun - 1
    return span, (tl.program_id(0) - first_program) * ROWS
