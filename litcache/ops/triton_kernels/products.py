"""The matrix products that PyTorch lacks: with quantised weights, and with each row's own expert.

FORMAT is a `PanelFormat`, or None for a matrix of floats. Codes are widened in registers, and never written back.
"""

import triton
import triton.language as tl

from litcache.ops import packed
from litcache.ops.triton_kernels.experts import EXPERT, MEMBER_COUNT, MEMBERS

PANEL = tl.constexpr(packed.PANEL)


@triton.jit
def _bits_of_run(panels, lanes, columns, wanted, TERM: tl.constexpr, WHICH: tl.constexpr, FORMAT: tl.constexpr):
    """What one `WordRun` gives of a term's numbers, as [columns, TERM.together, rows].

    The numbers that are together lie in one word, and the rows' words are adjacent, so loads are wide.
    """
    RUN: tl.constexpr = TERM.run(WHICH)
    index = (columns % FORMAT.columns * TERM.count // FORMAT.columns - RUN.first)[:, None]
    has_bits = wanted & (index >= 0) & (index < RUN.count)
    index = tl.maximum(index, 0)
    blocks = panels[None, :] + (columns // FORMAT.columns * (PANEL * FORMAT.block_bytes) + PANEL * RUN.field)[:, None]
    word = _first_bit(index, RUN) // (8 * RUN.unit)
    words = tl.load(blocks.to(tl.pointer_type(RUN.word)) + word * PANEL + lanes[None, :], mask=has_bits, other=0)
    shifts = _first_bit(index + tl.arange(0, TERM.together)[None, :], RUN) % (8 * RUN.unit)
    bits = words.to(tl.int32)[:, None, :] >> shifts[:, :, None]
    if RUN.width < 32:
        bits &= 2**RUN.width - 1
    return bits << RUN.place


@triton.jit
def _first_bit(index, RUN: tl.constexpr):
    """Where in its field a number's bits begin, as `BitRun` says."""
    if RUN.width > 8:
        return RUN.start + index * RUN.width
    else:
        TURNS: tl.constexpr = 8 // RUN.width
        lap = index // RUN.span
        return RUN.start + (lap // TURNS * RUN.span + index % RUN.span) * 8 + lap % TURNS * RUN.width


@triton.jit
def _small_integer(bits):
    """Turns a small integer into float32 by an addition, as a conversion is several times slower."""
    return (bits + 0x4B400000).to(tl.float32, bitcast=True) - 1.5 * 2**23


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _term(panels, lanes, columns, wanted, NAME: tl.constexpr, FORMAT: tl.constexpr):
    """One term of the format at these columns, as float32 [columns, TERM.together, rows]."""
    TERM: tl.constexpr = FORMAT.term(NAME)
    bits = _bits_of_run(panels, lanes, columns, wanted, TERM, 0, FORMAT)
    for run in tl.static_range(1, tl.constexpr(TERM.run_count)):
        bits |= _bits_of_run(panels, lanes, columns, wanted, TERM, run, FORMAT)
    if TERM.kind == "integer":
        numbers = _small_integer(bits - TERM.bias)
    elif TERM.kind == "int8":
        numbers = _small_integer(bits << 24 >> 24)
    elif TERM.kind == "level":  # the sixteen levels are the signed bytes of four words
        is_odd_word = (bits & 4) != 0
        lower = tl.where(is_odd_word, TERM.level_word(1), TERM.level_word(0))
        upper = tl.where(is_odd_word, TERM.level_word(3), TERM.level_word(2))
        numbers = _small_integer(tl.where(bits < 8, lower, upper) << (24 - (bits & 3) * 8) >> 24) * TERM.level_step
    elif TERM.kind == "float16":
        numbers = _half(bits)
    elif TERM.kind == "float8_e4m3fn":  # as a float16, whose exponent's bias is 8 more
        numbers = _half((bits & 128) << 8 | (bits & 127) << 7) * 256
    elif TERM.kind == "float8_e8m0fnu":
        numbers = tl.maximum(bits << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif TERM.kind == "bfloat16":
        numbers = (bits << 16).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(TERM.kind == "float32")
        numbers = bits.to(tl.float32, bitcast=True)
    return numbers


@triton.jit
def _widen(codes, rows, is_row, first, STORED: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr):
    """DEPTH columns of these rows, from `first` on, as float32 [columns, rows]. formats.py has the formula."""
    panels = codes + (rows // PANEL).to(tl.int64) * (PANEL * FORMAT.block_bytes * (STORED // FORMAT.columns))
    lanes = rows % PANEL
    columns = first + tl.arange(0, DEPTH // FORMAT.codes.together) * FORMAT.codes.together
    weights = _term(panels, lanes, columns, (columns < STORED)[:, None] & is_row[None, :], "codes", FORMAT)
    weights = tl.reshape(weights, [DEPTH // FORMAT.group, FORMAT.group, rows.shape[0]])

    groups = first + tl.arange(0, DEPTH // FORMAT.group) * FORMAT.group
    wanted = (groups < STORED)[:, None] & is_row[None, :]
    if FORMAT.zero_point is not None:
        weights -= _term(panels, lanes, groups, wanted, "zero_point", FORMAT)
    if FORMAT.scale is not None:
        scale = _term(panels, lanes, groups, wanted, "scale", FORMAT)
        if FORMAT.group_scales is not None:
            scale *= _term(panels, lanes, groups, wanted, "group_scales", FORMAT)
        weights *= scale
    if FORMAT.offset is not None:
        weights += _term(panels, lanes, groups, wanted, "offset", FORMAT)
    if FORMAT.minimum is not None:
        minimum = _term(panels, lanes, groups, wanted, "minimum", FORMAT)
        weights -= minimum * _term(panels, lanes, groups, wanted, "group_minimums", FORMAT)
    return tl.reshape(weights, [DEPTH, rows.shape[0]])


@triton.jit(do_not_specialize=["tokens", "groups_stride"])
def multiply(
    out, out_stride, x, x_stride, tokens, weight, matrix_stride, outputs, bias, groups, groups_stride,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, STORED: tl.constexpr, CHOICES_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Some outputs of x times the transposed weight, for ROWS rows.

    With `groups`, it is for all the choices of one group instead, with its expert's matrix and bias. Each choice has
    a row of the output, and CHOICES_PER_ROW of them share one of x.
    """
    features = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_feature = features < outputs
    if groups is None:
        expert = 0
        begin = tl.program_id(0) * ROWS
        end = tl.minimum(begin + ROWS, tokens)
    else:
        group = groups + tl.program_id(0) * groups_stride
        expert = tl.load(group + EXPERT)
        weight += expert.to(tl.int64) * matrix_stride
        begin = 0
        end = tl.load(group + MEMBER_COUNT)

    for first_row in range(begin, end, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        is_row = rows < end
        if groups is not None:
            rows = tl.load(group + MEMBERS + rows, mask=is_row, other=0)
        inputs = x + (rows // CHOICES_PER_ROW).to(tl.int64) * x_stride
        y = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for first in tl.range(0, INPUTS, DEPTH, num_stages=STAGES):
            columns = first + tl.arange(0, DEPTH)
            is_column = columns < INPUTS
            some = tl.load(inputs[:, None] + columns[None, :], mask=is_row[:, None] & is_column[None, :], other=0.0)
            if FORMAT is None:
                at_weights = weight + features.to(tl.int64)[None, :] * INPUTS + columns[:, None]
                weights = tl.load(at_weights, mask=is_column[:, None] & is_feature[None, :], other=0.0)
            else:
                is_stored = features // PANEL < tl.cdiv(outputs, PANEL)
                weights = _widen(weight, features, is_stored, first, STORED, DEPTH, FORMAT)
            y = tl.dot(some, weights.to(some.dtype), y, input_precision="ieee")
        if bias is not None:
            y += tl.load(bias + expert * out_stride + features, mask=is_feature, other=0.0).to(tl.float32)[None, :]
        at_out = out + rows.to(tl.int64)[:, None] * out_stride + features[None, :]
        tl.store(at_out, y.to(out.dtype.element_ty), mask=is_row[:, None] & is_feature[None, :])


@triton.jit
def lookup(out, codes, indices, FORMAT: tl.constexpr, WIDTH: tl.constexpr, STORED: tl.constexpr, DEPTH: tl.constexpr):
    """Widens some columns of one row of a quantised table."""
    token = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * DEPTH
    row = tl.load(indices + token + tl.zeros([1], tl.int32)).to(tl.int32)
    widened = _widen(codes, row, row >= 0, first, STORED, DEPTH, FORMAT)
    columns = (first + tl.arange(0, DEPTH))[:, None]
    tl.store(out + token * WIDTH + columns, widened.to(out.dtype.element_ty), mask=columns < WIDTH)
