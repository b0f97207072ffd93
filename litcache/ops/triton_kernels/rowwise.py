"""The kernels that work on one token at a time: norms, activations and RoPE. Each computes in float32."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _activated(x, FUNCTION: tl.constexpr):
    """One of the reference's `ACTIVATIONS`."""
    if FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    elif FUNCTION == "gelu_tanh":
        x = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(FUNCTION == "identity")
    return x


@triton.jit
def _floats(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def activate(
    out, x, x_stride, times, times_stride, width, factor,
    FUNCTION: tl.constexpr, HAS_ONE_FEATURE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """factor * function(x) * times, for some columns of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    own_columns = columns * 0 if HAS_ONE_FEATURE else columns
    y = _activated(_floats(x + row * x_stride + own_columns, inside), FUNCTION) * factor
    if times is not None:
        y *= _floats(times + row * times_stride + columns, inside)
    tl.store(out + row * width + columns, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def norm(
    out, x, x_stride, weight, bias, eps, offset, summed, update, update_stride, gate, gate_stride,
    CENTERED: tl.constexpr, FUNCTION: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalises one group of SIZE features of a row: RMSNorm, or LayerNorm if CENTERED.

    An `update` is added first, and that sum goes to `summed`. The function of a `gate` multiplies the result.
    """
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    columns = tl.program_id(1) * SIZE + dims
    targets = row * tl.num_programs(1) * SIZE + columns
    y = _floats(x + row * x_stride + columns, inside)
    if update is not None:
        rounded = (y + _floats(update + row * update_stride + columns, inside)).to(summed.dtype.element_ty)
        tl.store(summed + targets, rounded, mask=inside)
        y = rounded.to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps)
    y *= _floats(weight + dims, inside) + offset
    if bias is not None:
        y += _floats(bias + dims, inside)
    if gate is not None:
        y *= _activated(_floats(gate + row * gate_stride + columns, inside), FUNCTION)
    tl.store(out + targets, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def rotation(out, positions, long, frequencies, amplitude, PAIRS: tl.constexpr, PAIRS_BLOCK: tl.constexpr):
    """The cosines and then the sines of one position's angles."""
    token = tl.program_id(0)
    pairs = tl.arange(0, PAIRS_BLOCK)
    inside = pairs < PAIRS
    own_frequencies = _floats(frequencies + tl.load(long + token) * PAIRS + pairs, inside)
    angles = tl.load(positions + token).to(tl.float32) * own_frequencies
    tl.store(out + token * 2 * PAIRS + pairs, tl.cos(angles) * amplitude, mask=inside)
    tl.store(out + (token * 2 + 1) * PAIRS + pairs, tl.sin(angles) * amplitude, mask=inside)


@triton.jit
def _rotate_head(
    out, x, weight, eps, offset, angles, PAIRS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr
):
    """Dimension i pairs with i + PAIRS, and those from 2 * PAIRS on are not rotated."""
    dims = tl.arange(0, SIZE_BLOCK)
    inside = dims < SIZE
    is_rotated = dims < 2 * PAIRS
    partner_dims = tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS)
    own = _floats(x + dims, inside)
    partner = _floats(x + partner_dims, is_rotated)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own) / SIZE + eps)
        own *= factor * (_floats(weight + dims, inside) + offset)
        partner *= factor * (_floats(weight + partner_dims, is_rotated) + offset)
    cos = tl.load(angles + dims % PAIRS, mask=is_rotated, other=1.0)
    sin = tl.load(angles + PAIRS + dims % PAIRS, mask=is_rotated, other=0.0)
    y = own * cos + tl.where(dims < PAIRS, -partner, partner) * sin
    tl.store(out + dims, y.to(out.dtype.element_ty), mask=inside)


@triton.jit
def norm_and_rope(
    q_out, q, q_stride, q_weight, q_eps, q_offset, k_out, k, k_stride, k_weight, k_eps, k_offset, rotations,
    QUERY_HEADS: tl.constexpr, PAIRS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotates one head of one token's queries or keys, after an RMSNorm if it has a weight."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    angles = rotations + token * 2 * PAIRS
    if head < QUERY_HEADS:
        query_out = q_out + (token * QUERY_HEADS + head) * SIZE
        query = q + token * q_stride + head * SIZE
        _rotate_head(query_out, query, q_weight, q_eps, q_offset, angles, PAIRS, SIZE, SIZE_BLOCK)
    elif k is not None:
        key_head = head - QUERY_HEADS
        key_out = k_out + (token * (tl.num_programs(1) - QUERY_HEADS) + key_head) * SIZE
        key = k + token * k_stride + key_head * SIZE
        _rotate_head(key_out, key, k_weight, k_eps, k_offset, angles, PAIRS, SIZE, SIZE_BLOCK)


@triton.jit
def add_gumbel_noise(
    out, scores, scores_stride, offsets, offsets_stride, ids, ids_stride, width, COLUMNS: tl.constexpr
):
    """Adds the noise of their ids to some of one row's scores. ops/noise.py has the hash."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    bits = tl.load(ids + row * ids_stride + columns, inside, other=0).to(tl.uint64, bitcast=True)
    bits = bits * 0x9E3779B97F4A7C15 + tl.load(offsets + row * offsets_stride).to(tl.uint64, bitcast=True)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    number = (bits >> 40).to(tl.int32)
    uniform = (number.to(tl.float32) + 0.5) * 2.0**-24
    rest = ((2**24 - 1 - number).to(tl.float32) + 0.5) * 2.0**-24
    # Near 1, float32 cannot hold the uniform number, but it holds the rest, in which the logarithm is a short series.
    exponential = tl.where(rest < 1 / 64, rest * (1 + rest * (1 / 2 + rest * (1 / 3))), -tl.log(uniform))
    own_scores = tl.load(scores + row * scores_stride + columns, inside, other=0)
    tl.store(out + row * width + columns, own_scores - tl.log(exponential), inside)
