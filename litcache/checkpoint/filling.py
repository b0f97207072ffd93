"""Giving a model its values a piece at a time: whole or as one device's share, as floats or as codes."""

import contextlib
import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litcache.checkpoint.sources import pieces
from litcache.checkpoint.table import Shape
from litcache.checkpoint.weights import StoredWeights
from litcache.errors import LitCacheError
from litcache.ops import packed

_LARGE_BYTES = 2**16
_PAGE = 4096


class WeightSpec(NamedTuple):
    """Which part of a weight is kept, and at how many bits. The default keeps all of it, as floats."""

    rows: Sequence[range] | None = None  # put end to end
    columns: range | None = None
    bits: int = 0
    stack: int = 1  # how many matrices lie one under the other in it, as experts do


def read_rows(module: nn.Module, stored: StoredWeights | None, name: str, start: int, stop: int) -> Tensor:
    """Rows of a parameter, as [rows, the rest]. They come from the files for as long as it is on the meta device."""
    weight = module.get_parameter(name)
    if stored is not None and weight.is_meta:
        return stored.read(name, start, stop).to(weight.dtype)
    return weight.detach()[start:stop].reshape(stop - start, -1)


@torch.inference_mode(False)
@torch.no_grad()
def fill(module: nn.Module, stored: StoredWeights | None, specs: Mapping[str, WeightSpec]) -> None:
    """Replaces each parameter named in `specs` by one on the CPU. If it fails, none is replaced."""
    old = {name: module.get_parameter(name) for name in specs}
    new = _allocate({name: _storage(old[name], spec) for name, spec in specs.items()})
    for name, spec in specs.items():
        destination = new[name].flatten(0, 1) if spec.bits else _as_matrix(new[name])
        done = 0
        for values in _kept_pieces(module, stored, name, spec):
            if spec.bits:
                values = packed.quantize(values.cpu(), spec.bits)
            destination[done : done + len(values)] = values
            done += len(values)

    replacements = {}
    for name, weight in old.items():
        replacements[id(weight)] = nn.Parameter(new[name], weight.requires_grad and not specs[name].bits)
    for part in module.modules():  # all of them, since a tied weight has two owners
        for name, weight in list(part.named_parameters(recurse=False)):
            if id(weight) in replacements:
                part.register_parameter(name, replacements[id(weight)])


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.view(len(tensor), math.prod(tensor.shape[1:]))


def _kept_shape(weight: Tensor, spec: WeightSpec) -> Shape:
    rows = len(weight) if spec.rows is None else sum(map(len, spec.rows))
    if spec.columns is None:
        return (rows, *weight.shape[1:])
    return (rows, len(spec.columns))


def _storage(weight: Tensor, spec: WeightSpec) -> tuple[Shape, torch.dtype]:
    """The shape and type of the tensor that will hold what is kept."""
    shape = _kept_shape(weight, spec)
    if spec.bits:
        return packed.storage_shape(spec.stack, shape[0], shape[1], spec.bits), torch.uint8
    return shape, weight.dtype


def _kept_pieces(module: nn.Module, stored: StoredWeights | None, name: str, spec: WeightSpec) -> Iterator[Tensor]:
    """Yields the kept part of a parameter, from top to bottom. Each piece lies within one matrix of a stack."""
    weight = module.get_parameter(name)
    kept_rows = spec.rows or [range(len(weight))]
    rows_per_matrix = _kept_shape(weight, spec)[0] // spec.stack
    for matrix in range(spec.stack):
        first = matrix * rows_per_matrix
        for start, stop in pieces((rows_per_matrix, *weight.shape[1:]), multiple=packed.PANEL):
            parts = []
            for rows in _original_rows(kept_rows, first + start, first + stop):
                part = read_rows(module, stored, name, rows.start, rows.stop)
                if spec.columns is not None:
                    part = part[:, spec.columns.start : spec.columns.stop]
                parts.append(part)
            yield parts[0] if len(parts) == 1 else torch.cat(parts)


def _original_rows(ranges: Sequence[range], start: int, stop: int) -> Iterator[range]:
    """Where rows [start, stop) of the ranges, put end to end, come from."""
    for whole in ranges:
        if part := whole[max(start, 0) : max(stop, 0)]:
            yield part
        start -= len(whole)
        stop -= len(whole)


def _allocate(wanted: Mapping[str, tuple[Shape, torch.dtype]]) -> dict[str, Tensor]:
    """Makes empty tensors. The large ones share a mapping of huge pages where the system has them, for speed."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in wanted.items()}
    large = {name: math.ceil(size / _PAGE) * _PAGE for name, size in sizes.items() if size >= _LARGE_BYTES}
    weights: dict[str, Tensor] = {}
    try:
        if large and hasattr(mmap, "MADV_HUGEPAGE"):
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
                weights[name] = torch.empty(shape, dtype=dtype, device="cpu")
    except (OSError, RuntimeError) as error:
        raise LitCacheError(
            f"The weights need {sum(sizes.values()) / 2**30:.1f} GiB, more than this machine has. Use a smaller model."
        ) from error
    return weights
