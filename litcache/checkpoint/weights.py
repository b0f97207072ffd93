"""A checkpoint's weights under our names, strictly: every parameter comes from the file, and every tensor is used."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litcache.checkpoint.layouts import ALWAYS_FLOAT32, WeightLayout
from litcache.checkpoint.sources import TensorSource, pieces
from litcache.checkpoint.table import RowRun, Shape, TableEntry, WeightTable
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.model.config import Config
from litcache.ops.formats import Format

HEAD = "lm_head.weight"
EMBEDDING = "transformer.wte.weight"

_PICKED_ROWS = 4


class StoredRows(NamedTuple):
    """Consecutive rows of one of our tensors that the files store alike."""

    rows: range
    format: Format | None  # None for plain floats
    order: Tensor | None  # as in `TensorSource.column_orders`

    def is_like(self, other: "StoredRows") -> bool:
        if self.order is None or other.order is None:
            return self.format is other.format and self.order is other.order
        return self.format is other.format and torch.equal(self.order, other.order)


class _StoredRun(NamedTuple):
    """Where in the files a run of our rows is."""

    run: RowRun
    source: TensorSource
    name: str  # of the file's tensor
    entry: TableEntry
    offset: int  # how many of that tensor's rows come before the run

    def read(self, start: int, stop: int, *, as_codes: bool = False) -> Tensor:
        """Reads our rows [start, stop), which must lie within the run, as [rows, the rest]."""
        if self.name not in self.source.formats:
            return self._cut(self.source.read, start, stop)
        codes = self._cut(self.source.read_codes, start, stop)
        return codes if as_codes else self.source.decode(self.name, codes)

    def _cut(self, read: Callable[[str, int, int], Tensor], start: int, stop: int) -> Tensor:
        """Cuts our rows out of the file's tensor, which `read` reads along its first dimension."""
        entry = self.entry
        begin = self.offset + start - self.run.start  # among all the rows that the file's tensor holds
        count = stop - start
        if entry.transposed and len(entry.shape) == 2:
            return read(self.name, 0, entry.shape[0]).T[begin : begin + count]

        # In a stack of experts, each item of the first dimension holds many rows.
        rows_per_item = entry.rows // entry.shape[0]
        first_item, skipped = divmod(begin, rows_per_item)
        item_count = math.ceil((skipped + count) / rows_per_item)
        items = read(self.name, first_item, first_item + item_count)
        rows = (items.mT if entry.transposed else items).reshape(item_count * rows_per_item, -1)
        if entry.alternating:  # a run is then every second row of one item
            turn, skipped = divmod(skipped, rows_per_item // 2)
            rows = rows[turn::2]
        return rows[skipped : skipped + count]


class StoredWeights:
    """The values of a model's parameters, still in its files. It reads only the rows that it is asked for.

    Args:
        entries: The weight table, against which the files are checked.
        source: The files.
        names: From the table's name of each tensor to the one that the files use.
    """

    def __init__(self, entries: Mapping[str, TableEntry], source: TensorSource, names: Mapping[str, str]) -> None:
        quantised = {key for key, name in names.items() if name in source.formats}
        entries = {key: _untransposed(entry) if key in quantised else entry for key, entry in entries.items()}
        _check(entries, source, names)
        self._source = source
        self._runs: defaultdict[str, list[_StoredRun]] = defaultdict(list)
        for key, entry in entries.items():
            offset = 0
            for run in entry.runs:
                self._runs[run.target].append(_StoredRun(run, source, names[key], entry, offset))
                offset += run.size
        for runs in self._runs.values():
            runs.sort(key=lambda stored: stored.run)

    def set_types(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        """Casts a module on the meta device. With no `dtype`, each weight gets the type that it has in the file."""
        for name, weight in module.named_parameters():
            stored_types = {_stored_type(stored.source, stored.name) for stored in self._runs[name]}
            wanted = dtype or functools.reduce(torch.promote_types, stored_types)
            weight.data = weight.data.to(torch.float32 if name.endswith(ALWAYS_FLOAT32) else wanted)

    def alias(self, target: str, original: str) -> None:
        """Gives our tensor `target` the values of another, for a weight that is no longer tied to it."""
        self._runs[target] = self._runs[original]

    @property
    def has_codes(self) -> bool:
        """Whether any tensor in the files is quantised."""
        return bool(self._source.formats)

    def stored_rows(self, target: str) -> list[StoredRows]:
        """How our tensor `target` is stored, from top to bottom."""
        stretches: list[StoredRows] = []
        for run, source, name, *_ in self._runs[target]:
            stretch = StoredRows(range(run.start, run.stop), source.formats.get(name), source.column_orders.get(name))
            if stretches and stretches[-1].is_like(stretch):
                stretch = stretch._replace(rows=range(stretches.pop().rows.start, run.stop))
            stretches.append(stretch)
        return stretches

    def read(self, target: str, start: int, stop: int, *, as_codes: bool = False) -> Tensor:
        """Reads rows of our tensor `target` as [rows, the rest]. The result may be a view of the file.

        With `as_codes`, the rows must have one format, and come as its bytes.
        """
        parts = []
        for stored in self._runs[target]:
            if stored.run.start < stop and start < stored.run.stop:
                parts.append(stored.read(max(start, stored.run.start), min(stop, stored.run.stop), as_codes=as_codes))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def pick(self, target: str, rows: Tensor, columns: Tensor) -> Tensor:
        """Reads single values for the fingerprint, touching no more of the file than their pages.

        Quantised rows cost much more to read. So a tensor with any gives bytes of a few of its rows instead.
        """
        if any(stored.name in stored.source.formats for stored in self._runs[target]):
            some = [self.read(target, row, row + 1, as_codes=True)[0] for row in rows[-_PICKED_ROWS:].tolist()]
            picked = torch.cat([row.float() for row in some])
            return picked[torch.arange(len(rows)) * len(picked) // len(rows)]
        values = torch.empty(len(rows), dtype=torch.float32)
        for stored in self._runs[target]:
            run = stored.run
            inside = (run.start <= rows) & (rows < run.stop)
            if inside.any():
                view = stored.read(run.start, run.stop)
                values[inside] = view[rows[inside] - run.start, columns[inside]].float()
        return values

    def close(self) -> None:
        """Lets go of the files and their memory. A later read opens them again."""
        self._source.close()


def _untransposed(entry: TableEntry) -> TableEntry:
    """The entry for a tensor once it is quantised. It is then never transposed, as its blocks run along the inputs."""
    if not entry.transposed:
        return entry
    *stack, inputs, outputs = entry.shape
    return entry._replace(shape=(*stack, outputs, inputs), transposed=False)


def parameter_shapes(module: nn.Module) -> dict[str, Shape]:
    return {name: tuple(weight.shape) for name, weight in module.named_parameters()}


def base_parameters(model: GPT) -> dict[str, nn.Parameter]:
    """The model's parameters by name, without those of an adapter's modules."""
    return {name: weight for name, weight in model.named_parameters() if ".adapter." not in name}


def weight_table(
    model: nn.Module, config: Config, layout: WeightLayout, found: Mapping[str, Shape]
) -> dict[str, TableEntry]:
    """The entry of each tensor that a checkpoint of this model has, by its name in the layout."""
    table = WeightTable(parameter_shapes(model), found)
    layout(table, config)
    return table.entries


def name_in_table(entries: Mapping[str, TableEntry], target: str) -> str:
    """The checkpoint's name for one of our tensors that it stores whole."""
    return next(name for name, entry in entries.items() if entry.runs[0].target == target)


@torch.inference_mode(False)
def plan_model(
    config: Config,
    layout: WeightLayout,
    source: TensorSource,
    dtype: torch.dtype | None,
    canonical_name: Callable[[str], str | None] = str,
) -> tuple[GPT, StoredWeights]:
    """Builds the model on the meta device, and finds its values in the files.

    `canonical_name` turns a name in the files into the layout's, or into None for a tensor to skip.
    """
    names: dict[str, str] = {}  # from the layout's to the file's
    for name in source.shapes:
        key = canonical_name(name)
        if key in names:
            raise LitCacheError(
                f"{source.path} has both {names[key]} and {name}, which are the same weight. Remove one."
            )
        if key is not None:
            names[key] = name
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
    found = {key: source.shapes[name] for key, name in names.items()}
    return model, weight_table(model, config, layout, found)


def _drop_spare_head(entries: Mapping[str, TableEntry], source: TensorSource, names: dict[str, str]) -> bool:
    """Leaves only the embedding in `names`, since a tied model's file may have the embedding, the head, or both.

    If the file has both and they differ, it changes nothing and returns False.
    """
    head = name_in_table(entries, HEAD)
    embedding = name_in_table(entries, EMBEDDING)
    if head not in names:
        return True
    if embedding in names and not _are_equal(source, names[head], names[embedding], entries[head].shape):
        return False
    names.setdefault(embedding, names.pop(head))
    return True


def _are_equal(source: TensorSource, first: str, second: str, shape: Shape) -> bool:
    if not source.shapes[first] == source.shapes[second] == shape:
        return False
    if any(isinstance(source.dtypes[name], str) for name in (first, second)):  # `_check` will name it
        return False
    return all(torch.equal(source.read(first, *piece), source.read(second, *piece)) for piece in pieces(shape))


def _stored_type(source: TensorSource, name: str) -> torch.dtype:
    """The type of floats that a tensor is read as. Any other tensor is refused."""
    dtype = source.dtypes[name]
    if isinstance(dtype, str):
        raise LitCacheError(
            f"{name} in {source.path} is of type {dtype}, which its config does not explain. Use the original model."
        )
    return torch.float32 if dtype == torch.float64 else dtype


def listed(names: Iterable[str]) -> str:
    """Names the first and counts the others, for a message."""
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _check(entries: Mapping[str, TableEntry], source: TensorSource, names: Mapping[str, str]) -> None:
    """Refuses files that do not have exactly the table's tensors, with its shapes."""
    remedy = "The weights do not match the config: download the model again."
    for key in entries.keys() & names.keys():
        _stored_type(source, names[key])  # first, since quantised files also have other names and shapes
    problems = []
    if missing := entries.keys() - names.keys():
        problems.append(f"lacks {listed(missing)}")
    if unused := [names[key] for key in names.keys() - entries.keys()]:
        problems.append(f"has the unknown {listed(unused)}")
    if problems:
        raise LitCacheError(f"{source.path} {', and '.join(problems)}. {remedy}")
    for key, entry in entries.items():
        shape = source.shapes[names[key]]
        if shape != entry.shape:
            raise LitCacheError(f"{names[key]} in {source.path} is {list(shape)}, not {list(entry.shape)}. {remedy}")
