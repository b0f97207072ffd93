"""The formats of quantised weights. One description of each drives the reference, the CPU kernels and the GPU's.

A row of a matrix is a series of blocks, and a block has one or several groups of columns. A weight is

    scale * group scale * (level of its code - zero point) + offset - minimum * group minimum

of which each format has only some terms. For GGUF's types, a row's bytes are exactly those in a file.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class BitRun(NamedTuple):
    """Where in a block `width` bits of each of several numbers are.

    The first `span` numbers have the low bits of as many bytes, the next `span` the bits above those, and so on. When
    those bytes are full, the same goes on in the next ones.
    """

    offset: int  # of the first byte
    width: int
    span: int
    place: int = 0  # of these bits in the number
    shift: int = 0  # of the first number's bits in its byte
    first: int = 0  # the first number that has bits here
    length: int | None = None  # how many have; by default all


@dataclass(frozen=True)
class Integers:
    """`count` small whole numbers in a block, each put together from runs of bits. They are stored `bias` too high."""

    count: int
    runs: tuple[BitRun, ...]
    bias: int = 0
    signed: bool = False  # then each is one byte

    @property
    def bits(self) -> int:
        return max(run.place + run.width for run in self.runs)

    def read(self, blocks: Tensor) -> Tensor:
        """From bytes [..., of a block] to int8 [..., count]."""
        numbers = blocks.new_zeros(*blocks.shape[:-1], self.count)
        for run, indices, stored, shifts in self._views(blocks):
            bits = (stored >> shifts) & (2**run.width - 1)
            numbers[..., indices] |= bits.flatten(-3) << run.place
        return numbers.view(torch.int8) - self.bias

    def write(self, blocks: Tensor, numbers: Tensor) -> None:
        """The reverse of `read`. Those bits of the blocks must be zero."""
        unsigned = (numbers + self.bias).to(torch.int8).view(torch.uint8)
        for run, indices, stored, shifts in self._views(blocks):
            bits = (unsigned[..., indices] >> run.place) & (2**run.width - 1)
            shifted = bits.unflatten(-1, (-1, len(shifts), run.span)) << shifts
            stored |= shifted.sum(-2, keepdim=True, dtype=torch.uint8)

    def _views(self, blocks: Tensor) -> Iterator[tuple[BitRun, slice, Tensor, Tensor]]:
        """Yields each run with its numbers' indices, its bytes as [..., spans, 1, span], and the shifts in a byte."""
        for run in self.runs:
            count = run.length or self.count
            turns = min(8 // run.width, count // run.span)
            stored = blocks[..., run.offset : run.offset + count // turns].unflatten(-1, (-1, 1, run.span))
            shifts = torch.arange(turns, dtype=torch.uint8, device=blocks.device) * run.width + run.shift
            yield run, slice(run.first, run.first + count), stored, shifts[:, None]


@dataclass(frozen=True)
class Floats:
    """`count` adjacent floats in a block."""

    offset: int
    dtype: torch.dtype = torch.float16
    count: int = 1

    @property
    def stop(self) -> int:
        return self.offset + self.count * self.dtype.itemsize

    def read(self, blocks: Tensor) -> Tensor:
        """From bytes [..., of a block] to float32 [..., count]."""
        stored = blocks[..., self.offset : self.stop].clone(memory_format=torch.contiguous_format)  # to align them
        return stored.view(self.dtype).float()

    def write(self, blocks: Tensor, numbers: Tensor) -> None:
        stored = numbers.to(self.dtype).flatten().view(torch.uint8)
        blocks[..., self.offset : self.stop] = stored.view(*blocks.shape[:-1], self.stop - self.offset)


@dataclass(frozen=True)
class Format:
    """How weights are stored in blocks. The terms are those of the formula at the top of this file.

    Attributes:
        columns: How many weights a block has.
        fields: The sizes in bytes of the parts of a block, in their order.
        levels: What each code stands for, if not for itself.
    """

    name: str
    columns: int
    fields: tuple[int, ...]
    codes: Integers | Floats
    scale: Floats | None = None
    group_scales: Integers | None = None
    minimum: Floats | None = None
    group_minimums: Integers | None = None
    offset: Floats | None = None
    zero_point: Integers | None = None
    levels: tuple[float, ...] | None = None

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def block_bytes(self) -> int:
        return sum(self.fields)

    @property
    def group(self) -> int:
        """How many weights share all their scales."""
        return self.columns // self.group_scales.count if self.group_scales else self.columns

    def blocks(self, columns: int) -> int:
        """How many blocks a row of this many weights takes. The last is filled up with anything finite."""
        return -(-columns // self.columns)

    def row_bytes(self, columns: int) -> int:
        return self.blocks(columns) * self.block_bytes

    def decode(self, rows: Tensor) -> Tensor:
        """From uint8 [..., bytes of a row] to float32 [..., columns of all its blocks]."""
        blocks = rows.unflatten(-1, (-1, self.block_bytes))
        values = self.codes.read(blocks)
        if self.levels:
            values = _levels_on(self.levels, rows.device)[values.int()]
        values = values.float()
        if self.zero_point:
            values -= self.zero_point.read(blocks)
        groups = values.unflatten(-1, (-1, self.group))
        if self.scale:
            scales = self.scale.read(blocks)
            if self.group_scales:
                scales = scales * self.group_scales.read(blocks)
            groups *= scales.unsqueeze(-1)
        if self.offset:
            values += self.offset.read(blocks)
        if self.minimum and self.group_minimums:
            groups -= (self.minimum.read(blocks) * self.group_minimums.read(blocks)).unsqueeze(-1)
        return values.flatten(-2)

    def encode(self, codes: Tensor, **terms: Tensor) -> Tensor:
        """Packs codes [..., columns of whole blocks] into uint8 [..., bytes of a row]. It rounds and checks nothing.

        `terms` has each other term that the format has, by its attribute's name, as [..., blocks] or [..., groups].
        Whole numbers are given without their bias, so Q4_0's codes are from -8 to 7. With `levels`, codes are indices.
        """
        shape = (*codes.shape[:-1], codes.size(-1) // self.columns)
        blocks = torch.zeros(*shape, self.block_bytes, dtype=torch.uint8, device=codes.device)
        for name, numbers in {"codes": codes, **terms}.items():
            term: Integers | Floats = getattr(self, name)
            term.write(blocks, numbers.reshape(*shape, term.count))
        return blocks.flatten(-2)


@functools.cache
def _levels_on(levels: tuple[float, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(levels, dtype=torch.float32, device=device)


def _integers(count: int, *runs: BitRun, bias: int = 0) -> Integers:
    return Integers(count, runs, bias)


def _signed_bytes(count: int, offset: int) -> Integers:
    return Integers(count, (BitRun(offset, 8, count),), signed=True)


# Q4_K's and Q5_K's eight scales and eight minimums have 6 bits each. The last four of each are split in two.
_K_SCALES = _integers(
    8,
    BitRun(4, 6, 4, length=4),
    BitRun(12, 4, 4, first=4, length=4),
    BitRun(4, 2, 4, place=4, shift=6, first=4, length=4),
)
_K_MINIMUMS = _integers(
    8,
    BitRun(8, 6, 4, length=4),
    BitRun(12, 4, 4, shift=4, first=4, length=4),
    BitRun(8, 2, 4, place=4, shift=6, first=4, length=4),
)
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)

_GGUF_FORMATS = [
    Format("Q4_0", 32, (2, 16), _integers(32, BitRun(2, 4, 16), bias=8), Floats(0)),
    Format("Q4_1", 32, (2, 2, 16), _integers(32, BitRun(4, 4, 16)), Floats(0), offset=Floats(2)),
    Format("Q5_0", 32, (2, 4, 16), _integers(32, BitRun(6, 4, 16), BitRun(2, 1, 1, place=4), bias=16), Floats(0)),
    Format(
        "Q5_1",
        columns=32,
        fields=(2, 2, 4, 16),
        codes=_integers(32, BitRun(8, 4, 16), BitRun(4, 1, 1, place=4)),
        scale=Floats(0),
        offset=Floats(2),
    ),
    Format("Q8_0", 32, (2, 32), _signed_bytes(32, offset=2), Floats(0)),
    Format(
        "Q2_K",
        columns=256,
        fields=(16, 64, 2, 2),
        codes=_integers(256, BitRun(16, 2, 32)),
        scale=Floats(80),
        group_scales=_integers(16, BitRun(0, 4, 16)),
        minimum=Floats(82),
        group_minimums=_integers(16, BitRun(0, 4, 16, shift=4)),
    ),
    Format(
        "Q3_K",
        columns=256,
        fields=(32, 64, 12, 2),
        codes=_integers(256, BitRun(32, 2, 32), BitRun(0, 1, 32, place=2), bias=4),
        scale=Floats(108),
        group_scales=_integers(16, BitRun(96, 4, 8), BitRun(104, 2, 4, place=4), bias=32),
    ),
    Format(
        "Q4_K",
        columns=256,
        fields=(2, 2, 12, 128),
        codes=_integers(256, BitRun(16, 4, 32)),
        scale=Floats(0),
        group_scales=_K_SCALES,
        minimum=Floats(2),
        group_minimums=_K_MINIMUMS,
    ),
    Format(
        "Q5_K",
        columns=256,
        fields=(2, 2, 12, 32, 128),
        codes=_integers(256, BitRun(48, 4, 32), BitRun(16, 1, 32, place=4)),
        scale=Floats(0),
        group_scales=_K_SCALES,
        minimum=Floats(2),
        group_minimums=_K_MINIMUMS,
    ),
    Format(
        "Q6_K",
        columns=256,
        fields=(128, 64, 16, 2),
        codes=_integers(256, BitRun(0, 4, 64), BitRun(128, 2, 32, place=4), bias=32),
        scale=Floats(208),
        group_scales=_signed_bytes(16, offset=192),
    ),
    Format("IQ4_NL", 32, (2, 16), _integers(32, BitRun(2, 4, 16)), Floats(0), levels=_IQ4_LEVELS),
    Format(
        "IQ4_XS",
        columns=256,
        fields=(2, 2, 4, 128),
        codes=_integers(256, BitRun(8, 4, 16)),
        scale=Floats(0),
        group_scales=_integers(8, BitRun(4, 4, 1), BitRun(2, 2, 1, place=4), bias=32),
        levels=_IQ4_LEVELS,
    ),
    Format("MXFP4", 32, (1, 16), _integers(32, BitRun(1, 4, 16)), Floats(0, torch.float8_e8m0fnu), levels=_E2M1_LEVELS),
]

_FLOAT_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}


def _with_zero_point(bits: int, group: int, scale: torch.dtype) -> Format:
    """A format for AWQ, GPTQ and compressed-tensors. At 4 bits codes and zero points are from 0, and at 8 signed."""
    size = group * bits // 8
    return Format(
        f"INT{bits}_G{group}_{_FLOAT_NAMES[scale]}",
        columns=group,
        fields=(size, scale.itemsize, 1),
        codes=_integers(group, BitRun(0, 4, 16)) if bits == 4 else _signed_bytes(group, offset=0),
        scale=Floats(size, scale),
        zero_point=_signed_bytes(1, offset=size + scale.itemsize),
    )


_SAFETENSORS_FORMATS = [
    *(_with_zero_point(4, group, scale) for group in (32, 128) for scale in _FLOAT_NAMES),
    *(_with_zero_point(8, group, torch.float32) for group in (32, 128)),
    Format("FP8", 128, (128, 4), Floats(0, torch.float8_e4m3fn, 128), Floats(128, torch.float32)),
]

# For rows of plain floats in a weight whose other rows are quantised.
FLOAT_FORMATS = {
    dtype: Format(name, 32, (32 * dtype.itemsize,), Floats(0, dtype, 32)) for dtype, name in _FLOAT_NAMES.items()
}

FORMATS = {each.name: each for each in (*_GGUF_FORMATS, *_SAFETENSORS_FORMATS, *FLOAT_FORMATS.values())}
