"""`litcache finetune`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from litcache.api import LLM
from litcache.caches.remembered import with_remembered
from litcache.cli import shared
from litcache.cli.parser import DEFAULT_MODEL, Command
from litcache.devices import weight_dtype
from litcache.errors import LitCacheError
from litcache.finetune.bounded import TrainingCache
from litcache.finetune.dataset import encode_rows
from litcache.finetune.options import CacheArgs, DataArgs, EvalArgs, LoopArgs, MethodArgs, TrainArgs
from litcache.finetune.plan import read_options, read_plan
from litcache.finetune.reading import read_rows
from litcache.loading import LoadedModel
from litcache.model.config import presets
from litcache.ranks import expect_processes

_CHOOSING_THE_MODEL = ("init", "tokenizer_dir", "access_token", "quantize", "adapter", "threads", "revision")


@dataclass
class FinetuneFiles:
    """These options name what finetuning reads and writes.

    Args:
        data: A JSON, JSONL, CSV, Parquet or text file, or a folder with such files for training and validation.
        out_dir: A new folder for the result, the log and the state to resume from.
        dry_run: Print the examples as JSON lines, with the text, the part that is trained on and the tokens of each,
            and train nothing.
    """

    data: Path | None = None
    out_dir: str | Path = "out/finetune"
    dry_run: bool = False


def add_training_options(command: Command, own: type[Any], eval_skip: Sequence[str] = ()) -> None:
    """Adds the flags that all training has, and those of the dataclass `own`."""
    command.add("Data", DataArgs)
    command.add("Method", own)
    command.add("Training", LoopArgs)
    command.add("Steps and batches", TrainArgs, prefix="train.")
    command.add("Validation", EvalArgs, skip=eval_skip, prefix="eval.")
    command.add("Model", LLM.load, only=_CHOOSING_THE_MODEL)


def training_keywords(command: Command, own: type[Any]) -> dict[str, Any]:
    """The parsed flags, as the keywords that `read_plan` takes."""
    if command.values["data"] is None:
        raise LitCacheError("There is nothing to train on. Give --data FILE.")
    expect_processes(command.values["devices"] * command.values["num_nodes"])
    flat = command.arguments(DataArgs) | command.arguments(own) | command.arguments(LoopArgs)
    return flat | {"train": command.arguments(TrainArgs), "eval": command.arguments(EvalArgs)}


def load_for_training(command: Command, **others: Any) -> LLM:
    """Loads the model on the CPU, since training moves a copy of its own to the devices."""
    torch.manual_seed(command.values["seed"])
    full_width = weight_dtype(command.values["precision"]) is torch.float32
    options: dict[str, Any] = command.arguments(LLM.load) | {"precision": "32-true" if full_width else None}
    llm = LLM.load(command.values["model"], distribute=None, **options, **others)
    if options["threads"] is not None:
        torch.set_num_threads(options["threads"])
    return llm


def main(argv: Sequence[str]) -> None:
    command = Command("finetune", "Train a model on a file, and leave a folder that `litcache generate` runs.")
    command.add("Files", FinetuneFiles)
    add_training_options(command, MethodArgs)
    command.add("Bounded cache", CacheArgs)
    command.parse(argv)
    values = command.values
    cache = command.arguments(CacheArgs)
    keywords = training_keywords(command, MethodArgs) | cache
    if _is_config(values["model"]):
        values["init"] = "random"
        values["tokenizer_dir"] = values["tokenizer_dir"] or DEFAULT_MODEL
    if values["dry_run"]:
        _dry_run(values, keywords)
    else:
        plan = read_plan(MethodArgs, values["data"], values["out_dir"], keywords)
        load_for_training(command, **cache).session.finetune(plan)


def _is_config(model: str) -> bool:
    """Whether MODEL names a built-in config or a file of one, and so has no weights."""
    return (model in presets() and not Path(model).exists()) or model.endswith((".yaml", ".yml"))


def _dry_run(values: dict[str, Any], keywords: dict[str, Any]) -> None:
    """Shows all the data, without a split, and fetches no weights."""
    options, _ = read_options(keywords | {"val_split_fraction": 0}, MethodArgs)
    rows = read_rows(values["data"], options.data)
    with torch.device("meta"):
        loaded = LoadedModel.open(
            values["model"],
            random=True,
            tokenizer_dir=values["tokenizer_dir"],
            token=values["access_token"],
            adapter=values["adapter"],
            revision=values["revision"],
        )
    cache = CacheArgs(*with_remembered(loaded.assets.generation_config, values["kv_cache"], values["kv_budget"]))
    budget = TrainingCache(loaded.model, cache).budget
    untrained = values["init"] == "random"
    dataset = encode_rows(rows, loaded.assets, loaded.model.config, options, untrained, budget)
    writes_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    for example in dataset.preview():
        shared.write(json.dumps(example, ensure_ascii=not writes_unicode) + "\n")
