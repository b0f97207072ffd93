"""Filling a model from a checkpoint, strictly: every parameter comes from the file, and every tensor is used."""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache.checkpoint.layouts import Layout
from litcache.checkpoint.sources import Source, pieces
from litcache.checkpoint.table import Entry, Shape, Table
from litcache.errors import LitCacheError
from litcache.model.config import Config
from litcache.model.gpt import GPT

_ALWAYS_FLOAT32 = (".A_log", ".dt_bias")
_HEAD, _EMBEDDING = "lm_head.weight", "transformer.wte.weight"
_LARGE_BYTES = 2**16
_PAGE = 4096


def weight_table(model: GPT, layout: Layout, found: Mapping[str, Shape]) -> dict[str, Entry]:
    table = Table({name: tuple(weight.shape) for name, weight in model.named_parameters()}, found)
    layout(table, model.config)
    return table.entries


@torch.inference_mode(False)
@torch.no_grad()
def load_model(
    config: Config,
    layout: Layout,
    source: Source,
    dtype: torch.dtype | None,
    canonical: Callable[[str], str | None] = str,
) -> GPT:
    """With no `dtype`, each weight keeps the type that it has in the file."""
    names: dict[str, str] = {}  # from the layout's to the file's
    for name in source.shapes:
        if (key := canonical(name)) is not None and names.setdefault(key, name) != name:
            raise LitCacheError(
                f"{source.path} has both {names[key]} and {name}, which are the same weight. Remove one."
            )
    model, entries = _plan(replace(config, tie_embeddings=False), layout, source, names)
    if config.tie_embeddings and _drop_spare_head(entries, source, names):
        model, entries = _plan(config, layout, source, names)
    _check(entries, source, names)

    sources_types: dict[str, set[torch.dtype]] = {name: set() for name, _ in model.named_parameters()}
    for key, entry in entries.items():
        for run in entry.runs:
            sources_types[run.target].add(dtype or _stored_type(source, names[key]))
    types = {
        name: torch.float32 if name.endswith(_ALWAYS_FLOAT32) else functools.reduce(torch.promote_types, found)
        for name, found in sources_types.items()
    }
    weights = _allocate({name: (weight.shape, types[name]) for name, weight in model.named_parameters()})
    for key, entry in entries.items():
        _copy(source, names[key], entry, weights)

    parameters = {id(weight): nn.Parameter(weights[name]) for name, weight in model.named_parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = parameters[id(weight)]
    return model.eval()


def _plan(config: Config, layout: Layout, source: Source, names: Mapping[str, str]) -> tuple[GPT, dict[str, Entry]]:
    with torch.device("meta"):
        model = GPT(config)
    return model, weight_table(model, layout, {key: source.shapes[name] for key, name in names.items()})


def _drop_spare_head(entries: Mapping[str, Entry], source: Source, names: dict[str, str]) -> bool:
    """A tied model's file may have the embedding, the head, or both. Returns False if it has two that differ."""
    head, embedding = (next(key for key, e in entries.items() if e.runs[0].target == t) for t in (_HEAD, _EMBEDDING))
    if head in names and embedding in names:
        a, b = names[head], names[embedding]
        if not source.shapes[a] == source.shapes[b] == entries[head].shape:
            return False
        if not all(torch.equal(source.read(a, *piece), source.read(b, *piece)) for piece in pieces(source.shapes[a])):
            return False
    if head in names:
        names.setdefault(embedding, names.pop(head))
    return True


def _stored_type(source: Source, name: str) -> torch.dtype:
    dtype = source.dtypes[name]
    if isinstance(dtype, str):
        raise LitCacheError(
            f"{name} in {source.path} is of type {dtype}: quantised weights are not supported. Use the original model."
        )
    return torch.float32 if dtype == torch.float64 else dtype


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _check(entries: Mapping[str, Entry], source: Source, names: Mapping[str, str]) -> None:
    remedy = "The weights do not match the config: download the model again."
    for key in entries.keys() & names.keys():
        _stored_type(source, names[key])
    missing, unused = entries.keys() - names.keys(), [names[key] for key in names.keys() - entries.keys()]
    problems = [
        f"{verb} {_listed(found)}" for verb, found in (("lacks", missing), ("has the unknown", unused)) if found
    ]
    if problems:
        raise LitCacheError(f"{source.path} {', and '.join(problems)}. {remedy}")
    for key, entry in entries.items():
        if (shape := source.shapes[names[key]]) != entry.shape:
            raise LitCacheError(f"{names[key]} in {source.path} is {list(shape)}, not {list(entry.shape)}. {remedy}")


def _allocate(wanted: Mapping[str, tuple[torch.Size, torch.dtype]]) -> dict[str, Tensor]:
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


def _copy(source: Source, name: str, entry: Entry, weights: Mapping[str, Tensor]) -> None:
    shape = entry.shape
    row_shape = weights[entry.runs[0].target].shape[1:]
    first_row = 0
    for piece in [(0, shape[0])] if entry.transposed else pieces(shape):
        part = source.read(name, *piece)
        part = part.T if entry.transposed else part.reshape(-1, *row_shape)
        offset = -first_row  # of each run, within this piece
        for target, start, size in entry.runs:
            begin, end = max(offset, 0), min(offset + size, len(part))
            if begin < end:
                weights[target][start + begin - offset : start + end - offset] = part[begin:end]
            offset += size
        first_row += len(part)
