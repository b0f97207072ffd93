"""The GPU kernels. They find each sequence's storage through the same tables as those in csrc/kernel.h.

Sizes in capitals are known when a kernel is compiled; a name that ends in _BLOCK is the next power of two.
"""

import triton
import triton.language as tl


@triton.jit
def _storage(table, sequence, layer):
    return tl.load(table + 4 * sequence + 3).to(tl.pointer_type(tl.int64)) + 8 * layer


@triton.jit
def _locate(table, sequences, token, layer, SEQUENCES_BLOCK: tl.constexpr):
    """A token's storage, its position, and its entry, which in a bounded cache is lower."""
    rows = tl.arange(0, SEQUENCES_BLOCK)
    starts = tl.load(table + 4 * rows, mask=rows < sequences, other=token + 1)
    sequence = tl.sum((starts <= token).to(tl.int32)) - 1
    storage = _storage(table, sequence, layer)
    past, offset = tl.load(table + 4 * sequence + 2), token - tl.load(table + 4 * sequence)
    budget, interval = tl.load(storage + 5), tl.maximum(tl.load(storage + 6), 1)
    evicted = tl.where(budget > 0, tl.maximum(past - past % interval - budget, 0), 0)
    return storage, past + offset, past + offset - evicted


@triton.jit
def _key_offsets(slot, dims, SIZE: tl.constexpr):
    return (slot // 16 * SIZE + dims) * 16 + slot % 16


@triton.jit(do_not_specialize=["sequences", "layer"])
def store_keys_and_values(
    q, k, v, table, sequences, layer,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    SEQUENCES_BLOCK: tl.constexpr,
):  # fmt: skip
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    storage, position, entry = _locate(table, sequences, token, layer, SEQUENCES_BLOCK)
    slots, dims = tl.load(storage + 4), tl.arange(0, SIZE_BLOCK)
    slot, inside, source = head * slots + entry % slots, dims < SIZE, (token * heads + head) * SIZE + dims
    keys, values = tl.load(storage).to(tl.pointer_type(KEYS)), tl.load(storage + 2).to(tl.pointer_type(VALUES))
    tl.store(keys + _key_offsets(slot, dims, SIZE), tl.load(k + source, mask=inside).to(KEYS), mask=inside)
    tl.store(values + slot * SIZE + dims, tl.load(v + source, mask=inside).to(VALUES), mask=inside)
    if tl.load(storage + 7) != 0:  # a policy wants the queries too
        kept = (
            tl.load(storage + 7).to(tl.pointer_type(tl.float32))
            + position % tl.load(storage + 6) * heads * GROUP * SIZE
        )
        for member in range(GROUP):
            column = (head * GROUP + member) * SIZE + dims
            query = tl.load(q + token * heads * GROUP * SIZE + column, mask=inside)
            tl.store(kept + column, query.to(tl.float32), mask=inside)


@triton.jit(do_not_specialize=["sequences", "layer", "window"])
def split_attention(
    parts, log_sums, q, table, sequences, layer, window, scale,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, SEQUENCES_BLOCK: tl.constexpr, POSITIONS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One token, one KV head with all its query heads, and one range of positions."""
    token, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    storage, _, entry = _locate(table, sequences, token, layer, SEQUENCES_BLOCK)
    keys, values = tl.load(storage).to(tl.pointer_type(KEYS)), tl.load(storage + 2).to(tl.pointer_type(VALUES))
    slots, dims, members = tl.load(storage + 4), tl.arange(0, SIZE_BLOCK), tl.arange(0, GROUP_BLOCK)
    rows = (token * tl.num_programs(1) + head) * GROUP + members
    real = (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    queries = tl.load(q + rows[:, None] * SIZE + dims[None, :], mask=real, other=0.0).to(tl.float32)

    oldest = tl.where(window > 0, tl.maximum(entry + 1 - window, 0), 0)
    share = tl.cdiv(tl.cdiv(entry + 1 - oldest, tl.num_programs(2)), POSITIONS) * POSITIONS
    start = oldest + split * share
    end = tl.minimum(start + share, entry + 1)
    peak, total = tl.full([GROUP_BLOCK], -1e30, tl.float32), tl.zeros([GROUP_BLOCK], tl.float32)
    sums = tl.zeros([GROUP_BLOCK, SIZE_BLOCK], tl.float32)
    while start < end:
        entries = start + tl.arange(0, POSITIONS)
        slot, seen = head * slots + entries % slots, entries < end
        at = keys + _key_offsets(slot[None, :], dims[:, None], SIZE)
        k = tl.load(at, mask=seen[None, :] & (dims < SIZE)[:, None], other=0.0).to(tl.float32)
        scores = tl.where(seen[None, :], tl.dot(queries, k, input_precision=PRECISION) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        at_values = values + slot[:, None] * SIZE + dims[None, :]
        v = tl.load(at_values, mask=seen[:, None] & (dims < SIZE)[None, :], other=0.0).to(tl.float32)
        sums = sums * shrink[:, None] + tl.dot(weights, v, input_precision=PRECISION)
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)
        start += POSITIONS
    total = tl.maximum(total, 1e-30)  # an empty range gives zeros, and weighs nothing
    rows = rows * tl.num_programs(2) + split
    tl.store(parts + rows[:, None] * SIZE + dims[None, :], sums / total[:, None], mask=real)
    tl.store(log_sums + rows, peak + tl.log(total), mask=members < GROUP)


@triton.jit
def merge_attention(out, parts, log_sums, SPLITS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    row, dims = tl.program_id(0), tl.arange(0, SIZE_BLOCK)
    rows = row * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + rows)
    weights = tl.exp(logs - tl.max(logs))
    outputs = tl.load(parts + rows[:, None] * SIZE + dims[None, :], mask=(dims < SIZE)[None, :], other=0.0)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * SIZE + dims, merged.to(out.dtype.element_ty), mask=dims < SIZE)


@triton.jit
def _inputs_at(x, state, times, columns, wanted, channels, TAPS: tl.constexpr):
    """[times, columns]. Those before the step come from the state."""
    now = tl.load(x + times[:, None] * channels + columns[None, :], mask=wanted & (times >= 0)[:, None], other=0.0)
    earlier = state + (times[:, None] + TAPS - 1) * channels + columns[None, :]
    return now.to(tl.float32) + tl.load(earlier, mask=wanted & (times < 0)[:, None], other=0.0)


@triton.jit(do_not_specialize=["layer"])
def convolution(
    out, x, weight, table, layer, channels, TAPS: tl.constexpr, TAPS_BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    sequence, columns, taps = (
        tl.program_id(0),
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
        tl.arange(0, TAPS_BLOCK),
    )
    first, count = tl.load(table + 4 * sequence), tl.load(table + 4 * sequence + 1)
    state = tl.load(_storage(table, sequence, layer)).to(tl.pointer_type(tl.float32))
    own, wanted = x + first * channels, (taps < TAPS)[:, None] & (columns < channels)[None, :]
    weights = tl.load(weight + columns[None, :] * TAPS + taps[:, None], mask=wanted, other=0.0).to(tl.float32)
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


@triton.jit(do_not_specialize=["layer"])
def delta_rule(
    out, mixed, log_decay, erase, write, table, layer,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, DECAY_HEADS: tl.constexpr, DECAY_WIDTH: tl.constexpr, ERASE_HEADS: tl.constexpr,
    ERASE_WIDTH: tl.constexpr, WRITE_HEADS: tl.constexpr, WRITE_WIDTH: tl.constexpr,
):  # fmt: skip
    """A strip of one head's state stays in registers for all of a sequence's tokens."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    dims, columns = tl.arange(0, KEY_BLOCK), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_keys, in_values = dims < KEY_SIZE, columns < VALUE_SIZE
    stored = tl.load(_storage(table, sequence, layer) + 2).to(tl.pointer_type(tl.float32))
    cells = stored + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    state = tl.load(cells, mask=in_keys[:, None] & in_values[None, :], other=0.0)
    row = tl.load(table + 4 * sequence)
    end = row + tl.load(table + 4 * sequence + 1)
    while row < end:
        token = mixed + row * (2 * KEY_HEADS * KEY_SIZE + heads * VALUE_SIZE)
        query = token + head // (heads // KEY_HEADS) * KEY_SIZE + dims
        q, k = tl.load(query, mask=in_keys, other=0.0), tl.load(query + KEY_HEADS * KEY_SIZE, mask=in_keys, other=0.0)
        v = tl.load(token + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns, mask=in_values, other=0.0)
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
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
    dims = tl.arange(0, SIZE_BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + dims, dims < SIZE
    y = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / SIZE, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / SIZE + eps) * (tl.load(weight + dims, mask=inside).to(tl.float32) + offset)
    if BIASED:
        y += tl.load(bias + dims, mask=inside).to(tl.float32)
    tl.store(out + at, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def rope(out, x, rotation, HALF: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE_BLOCK)
    head, turned, first = (token * tl.num_programs(1) + tl.program_id(1)) * SIZE, dims < 2 * HALF, dims < HALF
    own = tl.load(x + head + dims, mask=dims < SIZE).to(tl.float32)
    other = tl.load(x + head + tl.where(first, dims + HALF, dims - HALF), mask=turned, other=0.0).to(tl.float32)
    angle = rotation + token * 2 * HALF + dims % HALF
    y = own * tl.load(angle, mask=turned, other=1.0)
    y += tl.where(first, -other, other) * tl.load(angle + HALF, mask=turned, other=0.0)
    tl.store(out + head + dims, y.to(out.dtype.element_ty), mask=dims < SIZE)
