"""Writing and reading the entries of a store, as floats or as the codes of ops/codec.py.

KEYS, VALUES and SIDE are each a `StoredSide`. In a table, the address of a side's scales follows that of its entries.
"""

import triton
import triton.language as tl

from litcache.ops.triton_kernels.tables import (
    CAPACITY,
    COUNT,
    FIRST,
    PAST,
    QUERIES,
    QUERY_COUNT,
    SECOND,
    START,
    TAIL_OFFSET,
    TILE,
    find_rows,
    number,
    pointer,
    state_of,
)

_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves a float32 no fraction, and rounds ties to even


@triton.jit
def dimensions(SIDE: tl.constexpr):
    """The dimension of a head in each lane, and whether it has one. Each group of dimensions is padded on its own."""
    lanes = tl.arange(0, SIDE.groups_block * SIDE.group_block)
    if SIDE.group_size == SIDE.group_block:
        return lanes, lanes < SIDE.size
    else:
        group = lanes // SIDE.group_block
        member = lanes % SIDE.group_block
        return group * SIDE.group_size + member, (group < SIDE.groups) & (member < SIDE.group_size)


@triton.jit
def _tiled(tile, row, lane, WIDTH: tl.constexpr):
    return (tile * WIDTH + row) * TILE + lane


@triton.jit
def _encode(x, scales, place, first_group, GROUPS: tl.constexpr, SIDE: tl.constexpr):
    """Returns the codes of GROUPS groups of x, as [groups, members], and stores their scales and offsets."""
    groups = first_group + tl.arange(0, SIDE.groups_block)
    members = tl.arange(0, SIDE.group_block)
    is_group = groups < first_group + GROUPS
    inside = is_group[:, None] & (members < SIDE.group_size)[None, :]
    numbers = tl.load(x + groups[:, None] * SIDE.group_size + members[None, :], mask=inside, other=0.0).to(tl.float32)
    low = tl.min(tl.where(inside, numbers, 3e38), 1)
    high = tl.max(tl.where(inside, numbers, -3e38), 1)
    LARGEST: tl.constexpr = 2.0**SIDE.bits - 1
    scale = tl.math.div_rn(tl.where(is_group, high - low, 0.0), LARGEST).to(tl.float16)
    offset = tl.where(is_group, low, 0.0).to(tl.float16)
    at_scales = scales + _tiled(place // TILE, groups, place % TILE, 2 * SIDE.groups)
    tl.store(at_scales, scale, mask=is_group)
    tl.store(at_scales + SIDE.groups * TILE, offset, mask=is_group)

    has_range = (scale > 0)[:, None]
    divisor = tl.where(has_range, scale.to(tl.float32)[:, None], 1.0)
    steps = tl.where(has_range, tl.math.div_rn(numbers - offset.to(tl.float32)[:, None], divisor), 0.0)
    clamped = tl.minimum(tl.maximum(steps, 0.0), LARGEST)
    return (clamped + _ROUNDER - _ROUNDER).to(tl.int32)


@triton.jit
def _write_entry(field, x, place, IS_TILED: tl.constexpr, SIDE: tl.constexpr):
    if SIDE.bits == 0:
        columns, inside = dimensions(SIDE)
        stored = tl.load(x + columns, mask=inside, other=0.0).to(tl.float32)
    else:
        GROUPS: tl.constexpr = SIDE.groups * SIDE.bits // 8  # at 4 bits, the other half has the bytes' high bits
        scales = pointer(field + 1, tl.float16)
        stored = _encode(x, scales, place, 0, GROUPS, SIDE)
        if SIDE.bits == 4:
            stored |= _encode(x, scales, place, GROUPS, GROUPS, SIDE) << 4
        groups = tl.arange(0, SIDE.groups_block)[:, None]
        members = tl.arange(0, SIDE.group_block)[None, :]
        columns = groups * SIDE.group_size + members
        inside = (groups < GROUPS) & (members < SIDE.group_size)
    offsets = _tiled(place // TILE, columns, place % TILE, SIDE.width) if IS_TILED else place * SIDE.width + columns
    tl.store(pointer(field, SIDE.element) + offsets, stored.to(SIDE.element), mask=inside)


@triton.jit(do_not_specialize=["sequences", "slot", "peer"])
def store_entries(
    q, q_stride, k, k_stride, v, v_stride, table, sequences, slot, peer,
    KEYS: tl.constexpr, VALUES: tl.constexpr, GROUP: tl.constexpr, PEERS: tl.constexpr,
):  # fmt: skip
    """Appends one token's key and value to one head of its tail. Of several PEERS, each keeps its own positions."""
    span, offset = find_rows(table, sequences, 1, 1)
    position = number(span + PAST) + offset
    if offset >= number(span + COUNT) or position % PEERS != peer:
        return
    token = (number(span + START) + offset).to(tl.int64)
    head = tl.program_id(1)
    state = state_of(span, slot)
    capacity = number(state + CAPACITY)
    entry = (position - number(state + TAIL_OFFSET)) // PEERS
    place = head.to(tl.int64) * capacity + entry % capacity
    _write_entry(state + FIRST, k + token * k_stride + head * KEYS.size, place, True, KEYS)
    if not VALUES.is_alias:
        _write_entry(state + SECOND, v + token * v_stride + head * VALUES.size, place, False, VALUES)

    # An eviction policy may want the latest queries too.
    query_count = number(state + QUERY_COUNT)
    if number(span + COUNT) - offset <= query_count:
        dims, inside = dimensions(KEYS)
        kept = pointer(state + QUERIES, tl.float32) + position % query_count * (tl.num_programs(1) * GROUP * KEYS.size)
        for member in range(GROUP):
            columns = (head * GROUP + member) * KEYS.size + dims
            query = tl.load(q + token * q_stride + columns, mask=inside, other=0.0)
            tl.store(kept + columns, query.to(tl.float32), mask=inside)


@triton.jit
def _decode(stored, dims, scale, offset, SHAPE: tl.constexpr, SIDE: tl.constexpr):
    """Decodes codes into the type of the scales. In SHAPE, each group has an axis of its own."""
    codes = stored.to(tl.int16)
    if SIDE.bits == 4:
        codes = (codes >> (dims // SIDE.width * 4).to(tl.int16)) & 15
    numbers = (codes | 0x6400).to(tl.float16, bitcast=True) - 1024  # as a conversion is several times slower
    grouped = tl.reshape(numbers.to(scale.dtype), SHAPE)
    return tl.reshape(tl.fma(grouped, tl.broadcast_to(scale, SHAPE), tl.broadcast_to(offset, SHAPE)), stored.shape)


@triton.jit
def _scales(scales, tiles, lanes, wanted, SIDE: tl.constexpr):
    """The scales and the offsets, each [groups, entries]."""
    groups = tl.arange(0, SIDE.groups_block)[:, None]
    at_scales = scales + _tiled(tiles[None, :], groups, lanes[None, :], 2 * SIDE.groups)
    mask = (groups < SIDE.groups) & wanted[None, :]
    return tl.load(at_scales, mask=mask, other=0.0), tl.load(at_scales + SIDE.groups * TILE, mask=mask, other=0.0)


@triton.jit
def read_keys(keys, scales, tiles, lanes, wanted, TYPE: tl.constexpr, SIDE: tl.constexpr):
    """Keys as [dimensions, entries]. It reads whole tiles, for wide loads, so lanes not yet written hold anything."""
    dims, inside = dimensions(SIDE)
    rows = dims % SIDE.width if SIDE.bits == 4 else dims
    at_keys = keys + _tiled(tiles[None, :], rows[:, None], lanes[None, :], SIDE.width)
    k = tl.load(at_keys, mask=inside[:, None] & wanted[None, :], other=0)
    if SIDE.bits:
        scale, offset = _scales(scales, tiles, lanes, wanted, SIDE)
        SHAPE: tl.constexpr = (SIDE.groups_block, SIDE.group_block, lanes.shape[0])
        k = _decode(k, dims[:, None], scale.to(TYPE)[:, None, :], offset.to(TYPE)[:, None, :], SHAPE, SIDE)
    return k.to(TYPE)


@triton.jit
def read_values(values, scales, tiles, lanes, wanted, is_held, TYPE: tl.constexpr, SIDE: tl.constexpr):
    """Values as [entries, dimensions], with zeros for the entries that are not held."""
    dims, inside = dimensions(SIDE)
    columns = dims % SIDE.width if SIDE.bits == 4 else dims
    at_values = values + (tiles * TILE + lanes)[:, None] * SIDE.width + columns[None, :]
    v = tl.load(at_values, mask=is_held[:, None] & inside[None, :], other=0)
    if SIDE.bits:
        scale, offset = _scales(scales, tiles, lanes, wanted, SIDE)
        scale = tl.trans(tl.where(is_held[None, :], scale, 0.0)).to(TYPE)
        offset = tl.trans(tl.where(is_held[None, :], offset, 0.0)).to(TYPE)
        SHAPE: tl.constexpr = (lanes.shape[0], SIDE.groups_block, SIDE.group_block)
        v = _decode(v, dims[None, :], scale[:, :, None], offset[:, :, None], SHAPE, SIDE)
    return v.to(TYPE)
