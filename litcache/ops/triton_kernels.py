"""The GPU kernels. They find each sequence's storage through the same tables as those in csrc/table.h.

Sizes in capitals are known when a kernel is compiled; a name that ends in _BLOCK is the next power of two.
"""

import triton
import triton.language as tl

from litcache.ops.table import SEGMENT_WIDTH, SPAN_WIDTH, STATE_WIDTH, SegmentRow, SpanRow, StateRow


def _fields(row, *names):
    return [tl.constexpr(row._fields.index(name)) for name in names]


# The width of each table's rows, and the place of each field in them.
SPAN, STATE, SEGMENT = map(tl.constexpr, (SPAN_WIDTH, STATE_WIDTH, SEGMENT_WIDTH))
START, COUNT, PAST, STATES = _fields(SpanRow, "start", "size", "past", "states")
FIRST, SECOND, CAPACITY, TAIL_OFFSET = _fields(StateRow, "first", "second", "capacity", "tail_offset")
SEGMENT_COUNT, SEGMENTS_OFFSET = _fields(StateRow, "segment_count", "segments_offset")
QUERY_COUNT, QUERIES = _fields(StateRow, "query_count", "queries")
SEGMENT_KEYS, SEGMENT_VALUES = _fields(SegmentRow, "keys", "values")
SEGMENT_BIASES, SEGMENT_ENTRIES = _fields(SegmentRow, "biases", "entries")


@triton.jit
def _pointer(field, TYPE: tl.constexpr):
    return tl.load(field).to(tl.pointer_type(TYPE))


@triton.jit
def _state(span, slot):
    return _pointer(span + STATES, tl.int64) + STATE * slot


@triton.jit
def _locate(table, sequences, token, slot, SEQUENCES_BLOCK: tl.constexpr):
    """The state of a token's sequence, the token's position, and its entry in the tail."""
    rows = tl.arange(0, SEQUENCES_BLOCK)
    starts = tl.load(table + SPAN * rows + START, mask=rows < sequences, other=token + 1)
    sequence = tl.sum((starts <= token).to(tl.int32)) - 1
    span = table + SPAN * sequence
    state = _state(span, slot)
    position = tl.load(span + PAST) + token - tl.load(span + START)
    return state, position, position - tl.load(state + TAIL_OFFSET)


@triton.jit
def _key_offsets(place, dims, SIZE: tl.constexpr):
    return (place // 16 * SIZE + dims) * 16 + place % 16


@triton.jit(do_not_specialize=["sequences", "slot"])
def store_keys_and_values(
    q, k, v, table, sequences, slot,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    SEQUENCES_BLOCK: tl.constexpr,
):  # fmt: skip
    """Appends one token's key and value to one head of its tail."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    state, position, entry = _locate(table, sequences, token, slot, SEQUENCES_BLOCK)
    capacity = tl.load(state + CAPACITY)
    place = head * capacity + entry % capacity
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    source = (token * heads + head) * SIZE + dims
    keys = _pointer(state + FIRST, KEYS)
    values = _pointer(state + SECOND, VALUES)
    tl.store(keys + _key_offsets(place, dims, SIZE), tl.load(k + source, mask=inside).to(KEYS), mask=inside)
    tl.store(values + place * SIZE + dims, tl.load(v + source, mask=inside).to(VALUES), mask=inside)
    if tl.load(state + QUERIES) != 0:  # an eviction policy wants the queries too
        width = heads * GROUP * SIZE
        kept = _pointer(state + QUERIES, tl.float32) + position % tl.load(state + QUERY_COUNT) * width
        for member in range(GROUP):
            column = (head * GROUP + member) * SIZE + dims
            query = tl.load(q + token * width + column, mask=inside)
            tl.store(kept + column, query.to(tl.float32), mask=inside)


@triton.jit
def _attend_to_run(
    queries, scale, peak, total, sums, keys, values, biases, capacity, oldest, count,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, POSITIONS: tl.constexpr, PRECISION: tl.constexpr,
    SOFTCAP: tl.constexpr,
):  # fmt: skip
    """Carries the online softmax over this program's share of entries [oldest, count) of a segment or a tail.

    `biases` is an address, or 0.
    """
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    share = tl.cdiv(tl.cdiv(count - oldest, tl.num_programs(2)), POSITIONS) * POSITIONS
    start = oldest + tl.program_id(2) * share
    end = tl.minimum(start + share, count)
    while start < end:
        entries = start + tl.arange(0, POSITIONS)
        places = entries % capacity
        seen = entries < end
        at_keys = keys + _key_offsets(places[None, :], dims[:, None], SIZE)
        k = tl.load(at_keys, mask=seen[None, :] & inside[:, None], other=0.0).to(tl.float32)
        has_bias = entries < tl.where(biases != 0, end, 0)
        bias = tl.load(biases.to(tl.pointer_type(tl.float16)) + entries, mask=has_bias, other=0.0)
        scores = tl.dot(queries, k, input_precision=PRECISION) * scale
        if SOFTCAP > 0:  # tanh(y) is 2 * sigmoid(2y) - 1
            scores = (tl.sigmoid(scores * (2 / SOFTCAP)) - 0.5) * (2 * SOFTCAP)
        scores = tl.where(seen[None, :], scores + bias.to(tl.float32)[None, :], -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        at_values = values + places[:, None] * SIZE + dims[None, :]
        v = tl.load(at_values, mask=seen[:, None] & inside[None, :], other=0.0).to(tl.float32)
        sums = sums * shrink[:, None] + tl.dot(weights, v, input_precision=PRECISION)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak
        start += POSITIONS
    return peak, total, sums


@triton.jit(do_not_specialize=["sequences", "slot", "window"])
def split_attention(
    parts, log_sums, q, table, sequences, slot, window, scale, sinks, SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, SEQUENCES_BLOCK: tl.constexpr, POSITIONS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One token, one KV head with all its query heads, and one share of each segment and of the tail."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    state, _, entry = _locate(table, sequences, token, slot, SEQUENCES_BLOCK)
    dims = tl.arange(0, SIZE_BLOCK)
    members = tl.arange(0, GROUP_BLOCK)
    rows = (token * tl.num_programs(1) + head) * GROUP + members
    real = (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    queries = tl.load(q + rows[:, None] * SIZE + dims[None, :], mask=real, other=0.0).to(tl.float32)
    peak = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    sums = tl.zeros([GROUP_BLOCK, SIZE_BLOCK], tl.float32)
    if HAS_SINKS:  # a sink is a score with no value, which only one share may count
        counts_sink = members < tl.where(tl.program_id(2) == 0, GROUP, 0)
        sink = tl.load(sinks + head * GROUP + members, mask=counts_sink, other=0.0).to(tl.float32)
        peak = tl.where(counts_sink, sink, peak)
        total = tl.where(counts_sink, 1.0, total)

    segment_count = tl.load(state + SEGMENT_COUNT)
    index = head * segment_count
    while index < (head + 1) * segment_count:
        segment = state + tl.load(state + SEGMENTS_OFFSET) + SEGMENT * index
        count = tl.load(segment + SEGMENT_ENTRIES)
        peak, total, sums = _attend_to_run(
            queries, scale, peak, total, sums,
            _pointer(segment + SEGMENT_KEYS, KEYS), _pointer(segment + SEGMENT_VALUES, VALUES),
            tl.load(segment + SEGMENT_BIASES), count, 0, count,
            SIZE, SIZE_BLOCK, POSITIONS, PRECISION, SOFTCAP,
        )  # fmt: skip
        index += 1

    capacity = tl.load(state + CAPACITY)
    keys = _pointer(state + FIRST, KEYS) + head * capacity * SIZE
    values = _pointer(state + SECOND, VALUES) + head * capacity * SIZE
    no_biases = capacity * 0
    oldest = tl.where(window > 0, tl.maximum(entry + 1 - window, 0), 0)
    peak, total, sums = _attend_to_run(
        queries, scale, peak, total, sums, keys, values, no_biases, capacity, oldest, entry + 1,
        SIZE, SIZE_BLOCK, POSITIONS, PRECISION, SOFTCAP,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # an empty share gives zeros, and weighs nothing
    rows = rows * tl.num_programs(2) + tl.program_id(2)
    tl.store(parts + rows[:, None] * SIZE + dims[None, :], sums / total[:, None], mask=real)
    tl.store(log_sums + rows, peak + tl.log(total), mask=members < GROUP)


@triton.jit
def merge_attention(out, parts, log_sums, SPLITS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    """Joins the shares of one token's query head, each weighted by its part of the softmax's sum."""
    row = tl.program_id(0)
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    shares = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + shares)
    weights = tl.exp(logs - tl.max(logs))
    outputs = tl.load(parts + shares[:, None] * SIZE + dims[None, :], mask=inside[None, :], other=0.0)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * SIZE + dims, merged.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _inputs_at(x, state, times, columns, wanted, channels, TAPS: tl.constexpr):
    """[times, columns]. Those before the step come from the state."""
    now = tl.load(x + times[:, None] * channels + columns[None, :], mask=wanted & (times >= 0)[:, None], other=0.0)
    earlier = state + (times[:, None] + TAPS - 1) * channels + columns[None, :]
    return now.to(tl.float32) + tl.load(earlier, mask=wanted & (times < 0)[:, None], other=0.0)


@triton.jit(do_not_specialize=["slot"])
def convolution(
    out, x, weight, table, slot, channels, TAPS: tl.constexpr, TAPS_BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    """Some channels of one sequence, token by token."""
    span = table + SPAN * tl.program_id(0)
    first = tl.load(span + START)
    count = tl.load(span + COUNT)
    state = _pointer(_state(span, slot) + FIRST, tl.float32)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    taps = tl.arange(0, TAPS_BLOCK)
    wanted = (taps < TAPS)[:, None] & (columns < channels)[None, :]
    weights = tl.load(weight + columns[None, :] * TAPS + taps[:, None], mask=wanted, other=0.0).to(tl.float32)
    own = x + first * channels
    token = count * 0
    while token < count:
        y = tl.sum(weights * _inputs_at(own, state, token + taps + 1 - TAPS, columns, wanted, channels, TAPS), 0)
        tl.store(out + (first + token) * channels + columns, y * tl.sigmoid(y), mask=columns < channels)
        token += 1
    kept = wanted & (taps < TAPS - 1)[:, None]
    latest = _inputs_at(own, state, count + taps + 1 - TAPS, columns, kept, channels, TAPS)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state + taps[:, None] * channels + columns[None, :], latest, mask=kept)


@triton.jit
def _gate(gate, row, head, channels, inside, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """A gate has fewer heads than the values, or as many, and one number or one for each channel."""
    own = head // (tl.num_programs(1) // HEADS)
    return tl.load(gate + (row * HEADS + own) * WIDTH + channels % WIDTH, mask=inside, other=0.0)


@triton.jit(do_not_specialize=["slot"])
def delta_rule(
    out, queries, keys, values, query_stride, key_stride, value_stride, log_decay, erase, write, table, slot,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, DECAY_HEADS: tl.constexpr, DECAY_WIDTH: tl.constexpr, ERASE_HEADS: tl.constexpr,
    ERASE_WIDTH: tl.constexpr, WRITE_HEADS: tl.constexpr, WRITE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A strip of one head's state stays in registers for all of a sequence's tokens."""
    span = table + SPAN * tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    dims = tl.arange(0, KEY_BLOCK)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_keys = dims < KEY_SIZE
    in_values = columns < VALUE_SIZE
    key_channels = head // (heads // KEY_HEADS) * KEY_SIZE + dims
    stored = _pointer(_state(span, slot) + SECOND, tl.float32)
    cells = stored + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    state = tl.load(cells, mask=in_keys[:, None] & in_values[None, :], other=0.0)
    row = tl.load(span + START)
    end = row + tl.load(span + COUNT)
    while row < end:
        q = tl.load(queries + row * query_stride + key_channels, mask=in_keys, other=0.0)
        k = tl.load(keys + row * key_stride + key_channels, mask=in_keys, other=0.0)
        v = tl.load(values + row * value_stride + head * VALUE_SIZE + columns, mask=in_values, other=0.0)
        q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
        k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(_gate(log_decay, row, head, dims, in_keys, DECAY_HEADS, DECAY_WIDTH))[:, None]
        probe = k * _gate(erase, row, head, dims, in_keys, ERASE_HEADS, ERASE_WIDTH)
        written = v * _gate(write, row, head, columns, in_values, WRITE_HEADS, WRITE_WIDTH)
        state += k[:, None] * (written - tl.sum(state * probe[:, None], 0))[None, :]
        tl.store(out + (row * heads + head) * VALUE_SIZE + columns, tl.sum(state * q[:, None], 0), mask=in_values)
        row += 1
    tl.store(cells, state, mask=in_keys[:, None] & in_values[None, :])


@triton.jit
def norm(
    out, x, weight, bias, eps, offset,
    BIASED: tl.constexpr, CENTERED: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalises one group of SIZE features: RMSNorm, or LayerNorm if CENTERED."""
    group = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    features = group * SIZE + dims
    y = tl.load(x + features, mask=inside, other=0.0).to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / SIZE, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / SIZE + eps)
    y = y * (tl.load(weight + dims, mask=inside).to(tl.float32) + offset)
    if BIASED:
        y += tl.load(bias + dims, mask=inside).to(tl.float32)
    tl.store(out + features, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def rope(out, x, rotation, HALF: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    """Rotates one head of one token. Dimension i pairs with i + HALF, and those from 2 * HALF on stay as they are."""
    token = tl.program_id(0).to(tl.int64)
    head_start = (token * tl.num_programs(1) + tl.program_id(1)) * SIZE
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    rotated = dims < 2 * HALF
    in_first_half = dims < HALF
    partner_dims = tl.where(in_first_half, dims + HALF, dims - HALF)
    own = tl.load(x + head_start + dims, mask=inside).to(tl.float32)
    partner = tl.load(x + head_start + partner_dims, mask=rotated, other=0.0).to(tl.float32)
    at_cos = rotation + token * 2 * HALF + dims % HALF
    cos = tl.load(at_cos, mask=rotated, other=1.0)
    sin = tl.load(at_cos + HALF, mask=rotated, other=0.0)
    y = own * cos + tl.where(in_first_half, -partner, partner) * sin
    tl.store(out + head_start + dims, y.to(out.dtype.element_ty), mask=inside)
