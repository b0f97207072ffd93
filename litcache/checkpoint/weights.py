"""A checkpoint's weights under our names, strictly: every parameter comes from the file, and every tensor is used."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache.checkpoint.layouts import WeightLayout
from litcache.checkpoint.sources import TensorSource, pieces
from litcache.checkpoint.table import RowRun, Shape, TableEntry, WeightTable
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.config import Config

_ALWAYS_FLOAT32 = (".A_log", ".dt_bias")
_HEAD, _EMBEDDING = "lm_head.weight", "transformer.wte.weight"


class StoredWeights:
    """Checks the file against the table, and then reads only the rows that it is asked for."""

    def __init__(self, entries: Mapping[str, TableEntry], source: TensorSource, names: Mapping[str, str]) -> None:
        _check(entries, source, names)
        self._source = source
        # For each of our tensors: a run of its rows, the file's tensor that holds it, and where it starts there.
        self._runs: defaultdict[str, list[tuple[RowRun, str, TableEntry, int]]] = defaultdict(list)
        for key, entry in entries.items():
            offset = 0
            for run in entry.runs:
                self._runs[run.target].append((run, names[key], entry, offset))
                offset += run.size
        for runs in self._runs.values():
            runs.sort(key=lambda item: item[0])

    def set_types(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        """Of a module on the meta device. With no `dtype`, each weight keeps the type that it has in the file."""
        for name, weight in module.named_parameters():
            stored = functools.reduce(torch.promote_types, {_stored_type(self._source, x[1]) for x in self._runs[name]})
            weight.data = weight.data.to(torch.float32 if name.endswith(_ALWAYS_FLOAT32) else dtype or stored)

    def read(self, target: str, start: int, stop: int) -> Tensor:
        """[rows, the rest], perhaps as a view of the file."""
        parts = []
        for run, name, entry, offset in self._runs[target]:
            begin, end = (offset + min(max(row - run.start, 0), run.size) for row in (start, stop))
            if begin < end and entry.transposed:
                parts.append(self._source.read(name, 0, entry.shape[0]).T[begin:end])
            elif begin < end:
                each = entry.rows // entry.shape[0]  # more than one in a stack of experts
                first, last = begin // each, -(-end // each)
                items = self._source.read(name, first, last)
                parts.append(items.reshape((last - first) * each, -1)[begin - first * each : end - first * each])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def pick(self, target: str, rows: Tensor, columns: Tensor) -> Tensor:
        """Single values, touching no more of the file than their pages."""
        values = torch.empty(len(rows), dtype=torch.float32)
        for run, *_ in self._runs[target]:
            if (inside := (run.start <= rows) & (rows < run.start + run.size)).any():
                view = self.read(target, run.start, run.start + run.size)
                values[inside] = view[rows[inside] - run.start, columns[inside]].float()
        return values


def weight_table(
    model: nn.Module, config: Config, layout: WeightLayout, found: Mapping[str, Shape]
) -> dict[str, TableEntry]:
    table = WeightTable({name: tuple(weight.shape) for name, weight in model.named_parameters()}, found)
    layout(table, config)
    return table.entries


@torch.inference_mode(False)
def plan_model(
    config: Config,
    layout: WeightLayout,
    source: TensorSource,
    dtype: torch.dtype | None,
    canonical: Callable[[str], str | None] = str,
) -> tuple[GPT, StoredWeights]:
    """The model on the meta device, and where its values are."""
    names: dict[str, str] = {}  # from the layout's to the file's
    for name in source.shapes:
        if (key := canonical(name)) is not None and names.setdefault(key, name) != name:
            raise LitCacheError(
                f"{source.path} has both {names[key]} and {name}, which are the same weight. Remove one."
            )
    model, entries = _plan(replace(config, tie_embeddings=False), layout, source, names)
    if config.tie_embeddings and _drop_spare_head(entries, source, names):
        model, entries = _plan(config, layout, source, names)
    stored = StoredWeights(entries, source, names)
    stored.set_types(model, dtype)
    return model.eval(), stored


def _plan(
    config: Config, layout: WeightLayout, source: TensorSource, names: Mapping[str, str]
) -> tuple[GPT, dict[str, TableEntry]]:
    with torch.device("meta"):
        model = GPT(config)
    return model, weight_table(model, config, layout, {key: source.shapes[name] for key, name in names.items()})


def _drop_spare_head(entries: Mapping[str, TableEntry], source: TensorSource, names: dict[str, str]) -> bool:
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


def _stored_type(source: TensorSource, name: str) -> torch.dtype:
    dtype = source.dtypes[name]
    if isinstance(dtype, str):
        raise LitCacheError(
            f"{name} in {source.path} is of type {dtype}: quantised weights are not supported. Use the original model."
        )
    return torch.float32 if dtype == torch.float64 else dtype


def _listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _check(entries: Mapping[str, TableEntry], source: TensorSource, names: Mapping[str, str]) -> None:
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
