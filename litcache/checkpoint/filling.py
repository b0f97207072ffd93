"""Giving a model its values a piece at a time: whole or as one device's share, as floats or as codes."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litcache.checkpoint.coded_parts import CodedPart, coded_parts
from litcache.checkpoint.sources import pieces
from litcache.checkpoint.table import Shape
from litcache.checkpoint.weights import StoredWeights
from litcache.errors import LitCacheError
from litcache.ops import lossless
from litcache.ops.packed import PANEL, Packed, Packing, PartShape, interleave
from litcache.ops.rounding import FORMAT_OF_BITS, quantize

# The forms in which a weight can be held. Those in `BITS`, and `LOSSLESS`, are the values of `quantize`.
FLOATS = "floats"
AS_STORED = "as_stored"  # in the codes that the files have
LOSSLESS = "lossless"  # in 12 bits, if it is on a CPU and its values allow, and otherwise as floats
BITS = {"int8": 8, "int4": 4}

_LARGE_BYTES = 2**16
_PAGE = 4096
_CPU = torch.device("cpu")


class WeightSpec(NamedTuple):
    """Which part of a weight is kept, and in what form. The default keeps all of it, as floats.

    Attributes:
        rows: The ranges of rows that are kept, which are put end to end.
        stack: How many matrices lie one under the other in the weight, as experts do.
    """

    rows: Sequence[range] | None = None
    columns: range | None = None
    form: str = FLOATS
    stack: int = 1


def read_rows(module: nn.Module, stored: StoredWeights | None, name: str, start: int, stop: int) -> Tensor:
    """Reads rows of a parameter as [rows, the rest]: from the files, for as long as it is on the meta device."""
    weight = module.get_parameter(name)
    if stored is not None and weight.is_meta:
        return stored.read(name, start, stop).to(weight.dtype)
    return weight.detach()[start:stop].reshape(stop - start, -1)


@torch.inference_mode(False)
@torch.no_grad()
def fill(
    module: nn.Module, stored: StoredWeights | None, specs: Mapping[str, WeightSpec], device: torch.device = _CPU
) -> None:
    """Replaces each parameter named in `specs` by one on `device`. If it fails, none is replaced."""
    fillers = {name: _Filler(module, stored, name, spec, device) for name, spec in specs.items()}
    new = _allocate({name: filler.storage() for name, filler in fillers.items()}, device)
    replacements = {}
    for name, filler in fillers.items():
        filler.write(new[name])
        is_trained = filler.old.requires_grad and filler.packing is None
        replacements[id(filler.old)] = nn.Parameter(new[name], requires_grad=is_trained), filler.packing

    for owner in module.modules():  # all of them, since a tied weight has two
        for name, weight in list(owner.named_parameters(recurse=False)):
            if id(weight) in replacements:
                parameter, packing = replacements[id(weight)]
                owner.register_parameter(name, parameter)
                if packing is not None:
                    setattr(owner, f"{name}_packing", packing)


class _Filler:
    """Works out what is kept of one parameter, and then writes that a piece at a time.

    Attributes:
        old: The parameter that is to be replaced.
        packing: How the codes of its replacement are arranged, or None if that holds floats.
    """

    def __init__(
        self, module: nn.Module, stored: StoredWeights | None, name: str, spec: WeightSpec, device: torch.device
    ) -> None:
        self.old = module.get_parameter(name)
        self._module = module
        self._stored = stored
        self._name = name
        self._spec = spec
        self._rows = spec.rows or [range(len(self.old))]
        self._coded_parts: list[CodedPart] = []
        self.packing = None if spec.form == FLOATS else self._plan_packing(device)

    def _plan_packing(self, device: torch.device) -> Packing | lossless.LosslessPacking | None:
        form, stack = self._spec.form, self._spec.stack
        columns = self._spec.columns or range(self.old.size(1))
        rows_per_matrix = sum(map(len, self._rows)) // stack
        if form == AS_STORED:
            assert self._stored is not None
            self._coded_parts = coded_parts(self._stored, self._name, self.old, self._rows, columns, stack)
            return Packing(tuple(part.shape(stack) for part in self._coded_parts), len(columns), stack)
        if form in BITS:
            format = FORMAT_OF_BITS[BITS[form]]
            return Packing((PartShape(format, rows_per_matrix, format.blocks(len(columns))),), len(columns), stack)
        if form == LOSSLESS and device.type == "cpu":
            floats = (values.cpu() for _, _, values in self._pieces(self._rows, self._read_floats, stack))
            return lossless.plan_lossless(floats, rows_per_matrix, len(columns), stack)
        return None

    def storage(self) -> tuple[Shape, torch.dtype]:
        """The shape and type of the tensor that will hold what is kept."""
        if self.packing is not None:
            return (self.packing.nbytes,), torch.uint8
        rest = self.old.shape[1:] if self._spec.columns is None else (len(self._spec.columns),)
        return (sum(map(len, self._rows)), *rest), self.old.dtype

    def write(self, new: Tensor) -> None:
        """Fills a tensor that has the shape and type that `storage` gave."""
        if self.packing is None:
            matrix = new.view(len(new), math.prod(new.shape[1:]))
            for _, kept, values in self._pieces(self._rows, self._read_floats, stack=1):
                matrix[kept.start : kept.stop] = values
        elif self._spec.form == AS_STORED:
            self._copy_codes(self.packing.view(new))
        else:
            codes = self.packing.view(new).parts[0].codes
            for index, kept, values in self._pieces(self._rows, self._read_floats, self._spec.stack):
                if self._spec.form == LOSSLESS:
                    lossless.encode(values.cpu(), out=codes[index, _panels(kept)])
                else:
                    codes[index, _panels(kept)] = quantize(values.cpu(), BITS[self._spec.form])

    def _copy_codes(self, packed: Packed) -> None:
        assert self._stored is not None
        for part, panels in zip(self._coded_parts, packed.parts, strict=True):
            if panels.order is not None and part.order is not None:
                panels.order.copy_(part.order)
            read = partial(part.read, self._stored, self._name)
            for index, kept, codes in self._pieces(part.rows, read, self._spec.stack):
                interleave(part.format, codes, out=panels.codes[index, _panels(kept)])

    def _read_floats(self, rows: range) -> Tensor:
        values = read_rows(self._module, self._stored, self._name, rows.start, rows.stop)
        columns = self._spec.columns
        return values if columns is None else values[:, columns.start : columns.stop]

    def _pieces(
        self, rows: Sequence[range], read: Callable[[range], Tensor], stack: int
    ) -> Iterator[tuple[int, range, Tensor]]:
        """Reads these rows from top to bottom, a few whole panels at a time.

        For each piece it yields the index of its matrix in the stack, its rows in that matrix, and its contents.
        """
        rows_per_matrix = sum(map(len, rows)) // stack
        for index in range(stack):
            first = index * rows_per_matrix
            for start, stop in pieces((rows_per_matrix, *self.old.shape[1:]), multiple=PANEL):
                parts = [read(some) for some in _original_rows(rows, first + start, first + stop)]
                yield index, range(start, stop), parts[0] if len(parts) == 1 else torch.cat(parts)


def _panels(rows: range) -> slice:
    return slice(rows.start // PANEL, math.ceil(rows.stop / PANEL))


def _original_rows(ranges: Sequence[range], start: int, stop: int) -> Iterator[range]:
    """Where rows [start, stop) of the ranges, put end to end, come from."""
    for whole in ranges:
        if part := whole[max(start, 0) : max(stop, 0)]:
            yield part
        start -= len(whole)
        stop -= len(whole)


def _allocate(wanted: Mapping[str, tuple[Shape, torch.dtype]], device: torch.device) -> dict[str, Tensor]:
    """Makes tensors of zeros, so that the padding between codes, which the disk cache hashes, is always the same.

    The large ones share a mapping of huge pages where the system has them, for speed.
    """
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in wanted.items()}
    large = {name: math.ceil(size / _PAGE) * _PAGE for name, size in sizes.items() if size >= _LARGE_BYTES}
    weights: dict[str, Tensor] = {}
    try:
        if large and device.type == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
            arena = mmap.mmap(-1, sum(large.values()), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                arena.madvise(mmap.MADV_HUGEPAGE)
            offset = 0
            for name, size in large.items():
                shape, dtype = wanted[name]
                weights[name] = torch.frombuffer(arena, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
                offset += size
        for name, (shape, dtype) in wanted.items():
            if name not in weights:
                weights[name] = torch.zeros(shape, dtype=dtype, device=device)
    except (OSError, RuntimeError) as error:
        place = "this machine" if device.type == "cpu" else device
        raise LitCacheError(
            f"The weights need {sum(sizes.values()) / 2**30:.1f} GiB, more than {place} has. Use a smaller model."
        ) from error
    return weights
