"""The kernels of recurrent slots. Each program has a part of one sequence's state, which it updates in place."""

import triton
import triton.language as tl

from litcache.ops.triton_kernels.tables import COUNT, FIRST, SECOND, SPAN, START, number, pointer, state_of


@triton.jit
def _inputs_at(x, x_stride, state, times, columns, wanted, channels, TAPS: tl.constexpr):
    """[times, columns]. Those before the step come from the state."""
    now = tl.load(x + times[:, None] * x_stride + columns[None, :], mask=wanted & (times >= 0)[:, None], other=0.0)
    earlier = state + (times[:, None] + TAPS - 1) * channels + columns[None, :]
    return now.to(tl.float32) + tl.load(earlier, mask=wanted & (times < 0)[:, None], other=0.0)


@triton.jit(do_not_specialize=["slot"])
def convolution(
    out, x, x_stride, weight, bias, table, slot, channels,
    ACTIVATED: tl.constexpr, TAPS: tl.constexpr, TAPS_BLOCK: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some channels of one sequence, TOKENS tokens at a time."""
    span = table + SPAN * tl.program_id(0)
    count = number(span + COUNT)
    if count == 0:
        return
    state = pointer(state_of(span, slot) + FIRST, tl.float32)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < channels
    x += tl.load(span + START) * x_stride
    out += tl.load(span + START) * channels
    for first in range(0, count, TOKENS):
        times = first + tl.arange(0, TOKENS)
        wanted = (times < count)[:, None] & inside[None, :]
        y = tl.zeros([TOKENS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            weights = tl.load(weight + columns * TAPS + tap, mask=inside, other=0.0).to(tl.float32)
            inputs = _inputs_at(x, x_stride, state, times + (tap + 1 - TAPS), columns, wanted, channels, TAPS)
            y += weights[None, :] * inputs
        if bias is not None:
            y += tl.load(bias + columns, mask=inside, other=0.0).to(tl.float32)[None, :]
        if ACTIVATED:
            y *= tl.sigmoid(y)
        tl.store(out + times[:, None] * channels + columns[None, :], y, mask=wanted)

    taps = tl.arange(0, TAPS_BLOCK)
    kept = (taps < TAPS - 1)[:, None] & inside[None, :]
    latest = _inputs_at(x, x_stride, state, count + taps + 1 - TAPS, columns, kept, channels, TAPS)
    tl.debug_barrier()  # every thread has read the old state
    tl.store(state + taps[:, None] * channels + columns[None, :], latest, mask=kept)


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def _own_head(HEADS: tl.constexpr):
    """Which of so many heads this program's value head reads. Adjacent ones share."""
    return tl.program_id(1) // (tl.num_programs(1) // HEADS)


@triton.jit
def _read_head(row, channels, SHAPE: tl.constexpr):
    """This program's head of a row, whose `HeadShape` has one number for each head or one for each channel."""
    own = row + _own_head(SHAPE.heads) * SHAPE.size
    if SHAPE.size == 1:
        return tl.load(own + tl.zeros([1], tl.int32)).to(tl.float32)
    else:
        return tl.load(own + channels, mask=channels < SHAPE.size, other=0.0).to(tl.float32)


@triton.jit
def _strip(span, slot, KEYS: tl.constexpr, VALUES: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's part of a state: its dimensions, its columns, the address of each cell, and which are real."""
    dims = tl.arange(0, KEYS.block)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    matrix = pointer(state_of(span, slot) + SECOND, tl.float32) + tl.program_id(1) * (KEYS.size * VALUES.size)
    cells = matrix + dims[:, None] * VALUES.size + columns[None, :]
    return dims, columns, cells, (dims < KEYS.size)[:, None] & (columns < VALUES.size)[None, :]


@triton.jit
def _unit(x, dims, SIZE: tl.constexpr):
    x = tl.where(dims < SIZE, x, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit(do_not_specialize=["slot"])
def delta_rule(
    out, queries, queries_stride, keys, keys_stride, values, values_stride,
    decays, decays_stride, erases, erases_stride, writes, writes_stride,
    log_rates, decay_biases, erase_limit, write_limit, table, slot,
    KEYS: tl.constexpr, VALUES: tl.constexpr, DECAY: tl.constexpr, ERASE: tl.constexpr, WRITE: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """A strip of one head's state stays in registers for all of a sequence's tokens.

    With `log_rates`, the gates are those of `RawGates`, and it applies their activations.
    """
    span = table + SPAN * tl.program_id(0)
    count = number(span + COUNT)
    if count == 0:
        return
    dims, columns, cells, is_cell = _strip(span, slot, KEYS, VALUES, COLUMNS)
    state = tl.load(cells, mask=is_cell, other=0.0)
    if log_rates is not None:
        rate = tl.exp(tl.load(log_rates + _own_head(DECAY.heads)))
        decay_bias = _read_head(decay_biases, dims, DECAY)
    start = tl.load(span + START)
    for offset in range(count):
        row = start + offset
        q = _unit(_read_head(queries + row * queries_stride, dims, KEYS), dims, KEYS.size) * KEYS.size**-0.5
        k = _unit(_read_head(keys + row * keys_stride, dims, KEYS), dims, KEYS.size)
        v = _read_head(values + row * values_stride, columns, VALUES)
        log_decay = _read_head(decays + row * decays_stride, dims, DECAY)
        erase = _read_head(erases + row * erases_stride, dims, ERASE)
        write = _read_head(writes + row * writes_stride, columns, WRITE)
        if log_rates is not None:
            log_decay = -rate * _softplus(log_decay + decay_bias)
            erase = tl.sigmoid(erase) * erase_limit
            write = tl.sigmoid(write) * write_limit
        state *= tl.exp(log_decay)[:, None]
        state += k[:, None] * (v * write - tl.sum(state * (k * erase)[:, None], 0))[None, :]
        at_output = out + (row * VALUES.heads + tl.program_id(1)) * VALUES.size + columns
        tl.store(at_output, tl.sum(state * q[:, None], 0), mask=columns < VALUES.size)
    tl.store(cells, state, mask=is_cell)


@triton.jit(do_not_specialize=["slot"])
def state_space(
    out, queries, queries_stride, keys, keys_stride, values, values_stride,
    raw_dts, raw_dts_stride, dt_biases, log_rates, skips, table, slot,
    KEYS: tl.constexpr, VALUES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Mamba-2's recurrence, on a strip of one head's state, as in `delta_rule`."""
    span = table + SPAN * tl.program_id(0)
    count = number(span + COUNT)
    if count == 0:
        return
    head = tl.program_id(1)
    dims, columns, cells, is_cell = _strip(span, slot, KEYS, VALUES, COLUMNS)
    state = tl.load(cells, mask=is_cell, other=0.0)
    rate = tl.exp(tl.load(log_rates + head))
    dt_bias = tl.load(dt_biases + head)
    skip = tl.load(skips + head)
    start = tl.load(span + START)
    for offset in range(count):
        row = start + offset
        q = _read_head(queries + row * queries_stride, dims, KEYS)
        k = _read_head(keys + row * keys_stride, dims, KEYS)
        v = _read_head(values + row * values_stride, columns, VALUES)
        dt = _softplus(tl.load(raw_dts + row * raw_dts_stride + head).to(tl.float32) + dt_bias)
        state = state * tl.exp(-rate * dt) + k[:, None] * (dt * v)[None, :]
        at_output = out + (row * VALUES.heads + head) * VALUES.size + columns
        tl.store(at_output, tl.sum(state * q[:, None], 0) + skip * v, mask=columns < VALUES.size)
    tl.store(cells, state, mask=is_cell)


@triton.jit(do_not_specialize=["slot"])
def copy_states(batch, table, slot, size, INTO_BATCH: tl.constexpr, COLUMNS: tl.constexpr):
    """Copies a part of one sequence's matrices into its row of a batch, or back."""
    span = table + SPAN * tl.program_id(0)
    cells = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = cells < size
    in_state = pointer(state_of(span, slot) + SECOND, tl.float32) + cells
    in_batch = batch + tl.program_id(0).to(tl.int64) * size + cells
    if INTO_BATCH:
        tl.store(in_batch, tl.load(in_state, mask=inside), mask=inside)
    else:
        tl.store(in_state, tl.load(in_batch, mask=inside), mask=inside)
