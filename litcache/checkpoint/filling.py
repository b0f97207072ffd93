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
    """What becomes of a weight. The default keeps all of it, as it is."""

    rows: Sequence[range] | None = None
    columns: range | None = None
    bits: int = 0
    stack: int = 1  # matrices, one under the other


def read_rows(module: nn.Module, stored: StoredWeights | None, name: str, start: int, stop: int) -> Tensor:
    """[rows, the rest] of a parameter, which is in the checkpoint for as long as it is on the meta device."""
    weight = module.get_parameter(name)
    if stored is not None and weight.is_meta:
        return stored.read(name, start, stop).to(weight.dtype)
    return weight.detach()[start:stop].reshape(stop - start, -1)


@torch.inference_mode(False)
@torch.no_grad()
def fill(module: nn.Module, stored: StoredWeights | None, specs: Mapping[str, WeightSpec]) -> None:
    """Replaces each parameter in `specs` by one on the CPU. If it fails, none is replaced."""
    old = {name: module.get_parameter(name) for name in specs}
    shapes = {name: _shape(old[name], spec) for name, spec in specs.items()}
    new = _allocate(
        {
            name: (packed.storage_shape(spec.stack, shapes[name][0], shapes[name][1], spec.bits), torch.uint8)
            if spec.bits
            else (shapes[name], old[name].dtype)
            for name, spec in specs.items()
        }
    )
    for name, spec in specs.items():
        rows, columns = shapes[name][0] // spec.stack, spec.columns
        target = new[name].flatten(0, 1) if spec.bits else new[name].view(shapes[name][0], math.prod(shapes[name][1:]))
        done = 0
        for matrix in range(spec.stack):
            for start, stop in pieces((rows, *old[name].shape[1:]), multiple=packed.PANEL):
                wanted = _locate(spec.rows or [range(len(old[name]))], matrix * rows + start, matrix * rows + stop)
                parts = [read_rows(module, stored, name, *span) for span in wanted]
                parts = parts if columns is None else [part[:, columns.start : columns.stop] for part in parts]
                values = parts[0] if len(parts) == 1 else torch.cat(parts)
                values = packed.quantize(values.cpu(), spec.bits) if spec.bits else values
                target[done : done + len(values)] = values
                done += len(values)
    replacements = {
        id(weight): nn.Parameter(new[name], weight.requires_grad and not specs[name].bits)
        for name, weight in old.items()
    }
    for part in module.modules():
        for name, weight in part._parameters.items():
            part._parameters[name] = replacements.get(id(weight), weight)


def _shape(weight: Tensor, spec: WeightSpec) -> Shape:
    rows = len(weight) if spec.rows is None else sum(map(len, spec.rows))
    return (rows, *(weight.shape[1:] if spec.columns is None else [len(spec.columns)]))


def _locate(ranges: Sequence[range], start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where rows [start, stop) of the ranges, put end to end, come from."""
    for whole in ranges:
        if part := whole[max(start, 0) : max(stop, 0)]:
            yield part.start, part.stop
        start, stop = start - len(whole), stop - len(whole)


def _allocate(wanted: Mapping[str, tuple[Shape, torch.dtype]]) -> dict[str, Tensor]:
    """The large weights share one mapping of huge pages where the system has them: decoding reads them all."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in wanted.items()}
    large = {name: -(-size // _PAGE) * _PAGE for name, size in sizes.items() if size >= _LARGE_BYTES}
    weights: dict[str, Tensor] = {}
    try:
        if large and hasattr(mmap, "MADV_HUGEPAGE"):
            arena, offset = mmap.mmap(-1, sum(large.values()), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), 0
            with contextlib.suppress(OSError):
                arena.madvise(mmap.MADV_HUGEPAGE)
            for name, size in large.items():
                shape, dtype = wanted[name]
                weights[name] = torch.frombuffer(arena, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)
                offset += size
        small = {
            name: torch.empty(shape, dtype=dtype, device="cpu")
            for name, (shape, dtype) in wanted.items()
            if name not in weights
        }
    except (OSError, RuntimeError) as error:
        raise LitCacheError(
            f"The weights need {sum(sizes.values()) / 2**30:.1f} GiB, more than this machine has. Use a smaller model."
        ) from error
    return weights | small
