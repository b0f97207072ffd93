"""All of a run that can be checked before a model is loaded: its options, its rows and its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from litcache.caches.remembered import with_remembered
from litcache.errors import LitCacheError, suggestion
from litcache.files import as_path
from litcache.finetune.options import (
    CacheArgs,
    DataArgs,
    DraftArgs,
    EvalArgs,
    LoopArgs,
    MethodArgs,
    TrainArgs,
    TrainingOptions,
)
from litcache.finetune.reading import Data, read_rows
from litcache.finetune.rows import TrainingRows
from litcache.finetune.state import RunFolder

Method = TypeVar("Method", MethodArgs, DraftArgs)


@dataclass
class TrainingPlan(Generic[Method]):
    """A plan is a run that has been asked for and checked. `method` holds the options of finetuning or of a drafter."""

    options: TrainingOptions
    method: Method
    rows: TrainingRows
    folder: RunFolder

    def with_remembered_cache(self, generation_config: Mapping[str, Any]) -> "TrainingPlan[Method]":
        """Where the options name no cache, a model goes on through the one that it was finetuned through."""
        given = self.options.cache
        cache = CacheArgs(*with_remembered(generation_config, given.kv_cache, given.kv_budget))
        return replace(self, options=replace(self.options, cache=cache))


def read_plan(kind: type[Method], data: Data, out_dir: str | Path, keywords: Mapping[str, Any]) -> TrainingPlan[Method]:
    options, method = read_options(keywords, kind)
    folder = RunFolder(as_path(out_dir), options.loop.resume)
    rows = read_rows(data, options.data, need_replies=kind is MethodArgs)
    return TrainingPlan(options, method, rows, folder)


def read_options(keywords: Mapping[str, Any], kind: type[Method]) -> tuple[TrainingOptions, Method]:
    """Sorts keywords into the options that all training has, and those of `kind`. `train` and `eval` are dicts."""
    given = dict(keywords)
    train = _take_nested(TrainArgs, "train", given)
    evaluation = _take_nested(EvalArgs, "eval", given)
    groups = [DataArgs, LoopArgs, kind]
    options = TrainingOptions(_take(DataArgs, given), _take(LoopArgs, given), train, evaluation)
    if kind is MethodArgs:
        groups.append(CacheArgs)
        options = replace(options, cache=_take(CacheArgs, given))
    method: Method = _take(kind, given)
    for name in _field_names([TrainArgs]):
        if name in given:
            raise LitCacheError(f"{name} is an option of train. Write train={{{name!r}: {given[name]!r}}}.")
    _refuse_unknown(given, groups, "")
    return options, method


def _take(group: type[Any], given: dict[str, Any]) -> Any:
    """Builds the dataclass `group` from its keywords, and removes them from `given`."""
    return group(**{name: given.pop(name) for name in _field_names([group]) if name in given})


def _take_nested(group: type[Any], name: str, given: dict[str, Any]) -> Any:
    """Builds the dataclass `group` from the dict under `name`, and removes that from `given`."""
    values = given.pop(name, None) or {}
    if not isinstance(values, Mapping):
        raise LitCacheError(f"{name} must be a dict of options, not {values!r}.")
    remaining = dict(values)
    options = _take(group, remaining)
    _refuse_unknown(remaining, [group], f"{name}.")
    return options


def _field_names(groups: Sequence[type[Any]]) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def _refuse_unknown(remaining: Mapping[str, Any], groups: Sequence[type[Any]], prefix: str) -> None:
    if "dry_run" in remaining:
        raise LitCacheError("dry_run is for the command alone. Run `litcache finetune MODEL --data FILE --dry_run`.")
    if remaining:
        name = next(iter(remaining))
        raise LitCacheError(f"There is no option {prefix}{name}.{suggestion(name, _field_names(groups))}")
