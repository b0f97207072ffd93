"""Flash attention over a store's segments and tail, for replies and prompts alike.

A row is one query head of one token. The entries may be split into shares, over programs or over ranks. A share's
result is a float32 row with one more column, its log-sum-exp, by which `merge_shares` weighs it.
"""

import triton
import triton.language as tl

from litcache.ops.triton_kernels.rowwise import tanh
from litcache.ops.triton_kernels.store import dimensions, read_keys, read_values
from litcache.ops.triton_kernels.tables import (
    BIASES,
    CAPACITY,
    COUNT,
    ENTRY_COUNT,
    FIRST,
    PAST,
    SECOND,
    SEGMENT,
    SEGMENT_COUNT,
    SEGMENTS_OFFSET,
    START,
    TAIL_OFFSET,
    TILE,
    find_rows,
    number,
    pointer,
    state_of,
)

_NOTHING = tl.constexpr(-1e30)  # the peak of no scores; unlike minus infinity, it can be taken from itself


@triton.jit
def _attend_to_run(
    queries, scale, peak, total, sums, run, skipped, biases, tile_count, begins, ends,
    KEYS: tl.constexpr, VALUES: tl.constexpr, ENTRIES: tl.constexpr, SOFTCAP: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
):  # fmt: skip
    """Carries the online softmax over this program's share of a segment or a tail.

    Each row sees its entries from `begins` up to `ends`. The head's own are after `skipped` tiles, in a ring of
    `tile_count`. `biases` is an address, or 0.
    """
    keys = pointer(run + FIRST, KEYS.element) + skipped * (TILE * KEYS.width)
    key_scales = pointer(run + FIRST + 1, tl.float16) + skipped * (TILE * 2 * KEYS.groups)
    values = pointer(run + SECOND, VALUES.element) + skipped * (TILE * VALUES.width)
    value_scales = pointer(run + SECOND + 1, tl.float16) + skipped * (TILE * 2 * VALUES.groups)
    begin = tl.min(begins)
    end = tl.max(ends)
    biased_end = tl.where(biases != 0, end, 0)
    TILES: tl.constexpr = ENTRIES // TILE
    end_tile = tl.cdiv(end, TILE)
    share = tl.cdiv(tl.cdiv(end_tile - begin // TILE, tl.num_programs(2)), TILES) * TILES
    first_tile = begin // TILE + tl.program_id(2) * share
    ring_start = first_tile - first_tile % tile_count  # the run wraps around once at most
    offsets = tl.arange(0, ENTRIES)
    lanes = offsets % TILE
    for tile in tl.range(first_tile, tl.minimum(first_tile + share, end_tile), TILES, num_stages=2):
        entries = tile * TILE + offsets
        tiles = tile + offsets // TILE
        wanted = tiles < end_tile
        tiles -= ring_start
        tiles = tl.where(tiles < tile_count, tiles, tiles - tile_count)
        is_held = (entries >= begin) & (entries < end)

        k = read_keys(keys, key_scales, tiles, lanes, wanted, queries.dtype, KEYS)
        scores = tl.dot(queries, k, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = tanh(scores * (1 / SOFTCAP)) * SOFTCAP
        bias = tl.load(biases.to(tl.pointer_type(tl.float16)) + entries, mask=entries < biased_end, other=0.0)
        is_seen = (entries[None, :] >= begins[:, None]) & (entries[None, :] < ends[:, None])
        scores = tl.where(is_seen, scores + bias.to(tl.float32)[None, :], -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        if VALUES.is_alias:
            v = tl.trans(tl.where(is_held[None, :], k, tl.zeros_like(k)))
        else:
            v = read_values(values, value_scales, tiles, lanes, wanted, is_held, VALUE_TYPE, VALUES)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
    return peak, total, sums


@triton.jit
def _write_rows(out, rows, heads, is_row, dims, inside, sums, peak, total, sinks, SIZE, IS_SHARE: tl.constexpr):
    """Writes [rows, dims] as a share, or as the final output, of which any sinks take their part."""
    total = tl.maximum(total, 1e-30)  # an empty share gives zeros, and weighs nothing
    log_sum = peak + tl.log(total)
    factor = 1 / total
    if IS_SHARE:
        starts = out + rows * (SIZE + 1)
        tl.store(starts + SIZE, log_sum, mask=is_row)
    else:
        starts = out + rows * SIZE
        if sinks is not None:
            factor *= tl.sigmoid(log_sum - tl.load(sinks + heads).to(tl.float32))
    result = (sums * factor[:, None]).to(out.dtype.element_ty)
    tl.store(starts[:, None] + dims[None, :], result, mask=is_row[:, None] & inside[None, :])


@triton.jit(do_not_specialize=["tokens", "sequences", "slot", "window", "peer"])
def attend(
    out, q, q_stride, sinks, table, tokens, sequences, slot, window, scale, peer,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, PEERS: tl.constexpr, SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr, ENTRIES: tl.constexpr, IS_SHARE: tl.constexpr, KEY_TYPE: tl.constexpr, VALUE_TYPE: tl.constexpr,
):  # fmt: skip
    """Some rows of one sequence, all of one KV head, on one share of each segment and of the tail.

    Its two products are in KEY_TYPE and in VALUE_TYPE.
    """
    span, first_row = find_rows(table, sequences, GROUP, ROWS)
    row_count = number(span + COUNT) * GROUP
    if first_row >= row_count:
        return
    kv_head = tl.program_id(1)
    is_row = first_row + tl.arange(0, ROWS) < row_count
    rows = tl.minimum(first_row + tl.arange(0, ROWS), row_count - 1)
    heads = kv_head * GROUP + rows % GROUP
    own_tokens = (number(span + START) + rows // GROUP).to(tl.int64)
    dims, inside = dimensions(KEYS)
    at_queries = q + (own_tokens * q_stride + heads * KEYS.size)[:, None] + dims[None, :]
    queries = tl.load(at_queries, mask=inside[None, :], other=0.0).to(KEY_TYPE)

    state = state_of(span, slot)
    positions = number(span + PAST) + rows // GROUP
    tail_ends = (positions - number(state + TAIL_OFFSET) + PEERS - peer) // PEERS
    tail_begins = tl.where(window > 0, tl.maximum(tail_ends - window, 0), 0)
    tail_tiles = number(state + CAPACITY) // TILE
    segment_count = number(state + SEGMENT_COUNT)
    segments = number(state + SEGMENTS_OFFSET) + SEGMENT * kv_head * segment_count

    value_dims, is_value_dim = dimensions(VALUES)
    peak = tl.full([ROWS], _NOTHING, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, value_dims.shape[0]], tl.float32)
    for index in range(segment_count + 1):
        # A segment's row and a state's begin with the same four addresses, so one loop serves both.
        is_tail = index == segment_count
        run = state + tl.where(is_tail, 0, segments + SEGMENT * index)
        count = number(run + ENTRY_COUNT)
        peak, total, sums = _attend_to_run(
            queries, scale, peak, total, sums, run,
            tl.where(is_tail, kv_head * tail_tiles, 0).to(tl.int64),
            tl.where(is_tail, 0, tl.load(run + BIASES)),
            tl.where(is_tail, tail_tiles, count // TILE + 1),
            tl.where(is_tail, tail_begins, 0),
            tl.where(is_tail, tail_ends, count),
            KEYS, VALUES, ENTRIES, SOFTCAP, VALUE_TYPE,
        )  # fmt: skip

    out_rows = (tl.program_id(2) * tokens + own_tokens) * tl.num_programs(1) * GROUP + heads
    _write_rows(out, out_rows, heads, is_row, value_dims, is_value_dim, sums, peak, total, sinks, VALUES.size, IS_SHARE)


@triton.jit(do_not_specialize=["count"])
def merge_shares(
    out, shares, sinks, count, heads,
    COUNT_BLOCK: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, IS_SHARE: tl.constexpr,
):  # fmt: skip
    """Joins some columns of one row's `count` shares, each weighted by its part of the softmax's sum."""
    row = tl.program_id(0) + tl.zeros([1], tl.int32)
    dims = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    indices = tl.arange(0, COUNT_BLOCK)
    starts = shares + (indices * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * (SIZE + 1)
    log_sums = tl.load(starts + SIZE, mask=indices < count, other=-float("inf"))
    peak = tl.max(log_sums, 0, keep_dims=True)
    weights = tl.exp(log_sums - peak)
    parts = tl.load(
        starts[:, None] + dims[None, :], mask=(indices < count)[:, None] & (dims < SIZE)[None, :], other=0.0
    )
    sums = tl.sum(parts * weights[:, None], 0, keep_dims=True)
    total = tl.sum(weights, 0, keep_dims=True)
    _write_rows(
        out, row.to(tl.int64), row % heads, row >= 0, dims, dims < SIZE, sums, peak, total, sinks, SIZE, IS_SHARE
    )
