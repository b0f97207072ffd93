"""All of a run that can be checked before a model is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from litcache.files import as_path
from litcache.finetune.options import DraftArgs, MethodArgs, TrainingOptions, read_options
from litcache.finetune.rows import Data, TrainingRows, read_rows
from litcache.finetune.state import RunFolder

Method = TypeVar("Method", MethodArgs, DraftArgs)


@dataclass
class TrainingPlan(Generic[Method]):
    options: TrainingOptions
    method: Method
    rows: TrainingRows
    folder: RunFolder


def read_plan(kind: type[Method], data: Data, out_dir: str | Path, keywords: Mapping[str, Any]) -> TrainingPlan[Method]:
    options, method = read_options(keywords, kind)
    folder = RunFolder(as_path(out_dir), options.loop.resume)
    return TrainingPlan(options, method, read_rows(data, options.data, need_replies=kind is MethodArgs), folder)
