"""A format of quantised weights as the kernels are compiled for it: where in a panel's words each term's bits are."""

import functools
import struct
from dataclasses import dataclass
from typing import Any

import torch

from litcache.ops.formats import BitRun, Floats, Format, Integers
from litcache.ops.gpu.launch import element_type
from litcache.ops.packed import fields_of

_WORD_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_TERMS = ("scale", "group_scales", "minimum", "group_minimums", "offset", "zero_point")


@dataclass(frozen=True)
class WordRun:
    """A `BitRun`, or a run of floats, in a field that a panel interleaves by words of `unit` bytes."""

    field: int  # the offset of the field in a block
    unit: int
    word: Any  # the type of a word
    start: int  # the first number's first bit in the field
    width: int
    span: int
    place: int
    first: int
    count: int


@dataclass(frozen=True)
class PanelTerm:
    """One term of a format. Its methods are for the kernels, whose language cannot index a tuple.

    Attributes:
        kind: What its bits stand for: an "integer", an "int8", a "level", or a float of the type with that name.
        together: How many adjacent numbers the kernels take from a word at once.
        level_words: The levels, in steps of `level_step`, as signed bytes.
    """

    kind: str
    count: int
    runs: tuple[WordRun, ...]
    together: int
    bias: int = 0
    level_words: tuple[int, ...] = ()
    level_step: float = 1.0

    @property
    def run_count(self) -> int:
        return len(self.runs)

    def run(self, index: int) -> WordRun:
        return self.runs[index]

    def level_word(self, index: int) -> int:
        return self.level_words[index]


@dataclass(frozen=True)
class PanelFormat:
    """A `Format` whose terms are `PanelTerm`s."""

    name: str
    columns: int
    block_bytes: int
    group: int
    codes: PanelTerm
    scale: PanelTerm | None
    group_scales: PanelTerm | None
    minimum: PanelTerm | None
    group_minimums: PanelTerm | None
    offset: PanelTerm | None
    zero_point: PanelTerm | None

    def term(self, name: str) -> PanelTerm:
        term: PanelTerm = getattr(self, name)
        return term

    def __hash__(self) -> int:
        return hash(self.name)  # each launch asks


@functools.cache
def panel_format(format: Format) -> PanelFormat:
    terms = {name: None if (term := getattr(format, name)) is None else _term(format, term) for name in _TERMS}
    return PanelFormat(
        format.name, format.columns, format.block_bytes, format.group, _term(format, format.codes), **terms
    )


def _term(format: Format, term: Integers | Floats) -> PanelTerm:
    if isinstance(term, Floats):
        run = _word_run(format, BitRun(term.offset, 8 * term.dtype.itemsize, term.count), term.count)
        return PanelTerm(str(term.dtype).removeprefix("torch."), term.count, (run,), together=1)
    runs = tuple(_word_run(format, run, term.count) for run in term.runs)
    is_codes = term is format.codes
    together = min(run.unit for run in runs) if is_codes else 1
    if not (is_codes and format.levels):
        return PanelTerm("int8" if term.signed else "integer", term.count, runs, together, term.bias)
    step = min(abs(level) for level in format.levels if level)
    words = struct.unpack("<4i", struct.pack("16b", *(round(level / step) for level in format.levels)))
    return PanelTerm("level", term.count, runs, together, level_words=words, level_step=float(step))


def _word_run(format: Format, run: BitRun, count: int) -> WordRun:
    field = next(field for field in fields_of(format) if run.offset < field.offset + field.size)
    return WordRun(
        field=field.offset,
        unit=field.unit,
        word=element_type(_WORD_TYPES[field.unit]),
        start=8 * (run.offset - field.offset) + run.shift,
        width=run.width,
        span=run.span,
        place=run.place,
        first=run.first,
        count=run.length or count,
    )
