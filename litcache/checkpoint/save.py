"""Writing a model as a Hugging Face folder: in a family's layout if one fits, and otherwise in our own."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from litcache.checkpoint import layouts
from litcache.checkpoint.families import FAMILIES, read_config
from litcache.checkpoint.family import Family
from litcache.checkpoint.hub import CONFIG_FILE
from litcache.checkpoint.sources import INDEX_FILE, SINGLE_FILE
from litcache.checkpoint.table import TableEntry
from litcache.checkpoint.weights import weight_table
from litcache.errors import LitCacheError, first_line
from litcache.files import replacing
from litcache.gpt import GPT
from litcache.model.config import Config

OWN_MODEL_TYPE = "litcache"
OWN_VERSION = 1

SHARD_BYTES = 2**31  # a shard is gathered in memory before it is written


def read_own_config(raw: Mapping[str, Any], path: Path) -> Config:
    version = raw.get("format_version")
    if not isinstance(version, int) or not isinstance(raw.get("config"), dict):
        raise LitCacheError(f"{path} lacks format_version or config. Restore the original file.")
    if version > OWN_VERSION:
        raise LitCacheError(f"{path} has format version {version}, newer than this litcache reads. Upgrade litcache.")
    return Config.from_mapping(raw["config"], str(path))


def check_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LitCacheError(f"{folder} exists and is not an empty folder. Choose another, or delete it.")


@torch.no_grad()
def save_model(
    model: GPT, folder: Path, preferred: Family | None, token_ids: Mapping[str, Any], text_files: Mapping[str, bytes]
) -> None:
    """The folder appears whole or not at all. It holds nothing of an adapter."""
    check_vacant(folder)
    tied = model.lm_head.weight is model.transformer.wte.weight
    family, raw = _choose_family(replace(model.config, tie_embeddings=tied), preferred)
    weights = {name: weight for name, weight in model.named_parameters() if ".adapter." not in name}
    with torch.device("meta"):
        plain = GPT(replace(model.config, tie_embeddings=tied))
    entries, expected = (
        weight_table(plain, plain.config, family.layout if family else layouts.own, {}),
        dict(plain.named_parameters()),
    )
    if odd := {
        name
        for name in weights | expected
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape
    }:
        raise LitCacheError(
            f"The model no longer matches its config (see {min(odd)}), so it could not be loaded again."
        )
    raw["dtype"] = raw["torch_dtype"] = str(model.transformer.wte.weight.dtype).removeprefix("torch.")
    try:
        with replacing(folder) as temporary:
            temporary.mkdir()
            _write_shards(temporary, entries, weights)
            (temporary / CONFIG_FILE).write_text(json.dumps(raw | dict(token_ids), indent=2) + "\n")
            for name, content in text_files.items():
                (temporary / name).write_bytes(content)
            for file in temporary.iterdir():  # safetensors makes its files private
                shutil.copymode(temporary / CONFIG_FILE, file)
    except SafetensorError as error:
        raise LitCacheError(
            f"Cannot write {folder}: {first_line(error)}. Choose another path, or make room."
        ) from error


def _choose_family(config: Config, preferred: Family | None) -> tuple[Family | None, dict[str, Any]]:
    for family in filter(None, (preferred, *FAMILIES.values())):
        raw = family.write(config)
        try:
            if read_config(raw)[1] == replace(config, name=""):
                return family, raw
        except LitCacheError:
            continue
    return None, {"model_type": OWN_MODEL_TYPE, "format_version": OWN_VERSION, "config": asdict(config)}


def gather(entry: TableEntry, weights: Mapping[str, Tensor]) -> Tensor:
    parts = [weights[target][start : start + size].detach().cpu() for target, start, size in entry.runs]
    rows = torch.cat(parts)  # a copy even of one part, since safetensors refuses tensors that share memory
    return rows.T.contiguous() if entry.transposed else rows.reshape(entry.shape).contiguous()


def _shards(entries: Mapping[str, TableEntry], weights: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    total = 0
    for name, entry in entries.items():
        size = sum(weights[run.target][0].nbytes * run.size for run in entry.runs)
        if names and total + size > SHARD_BYTES:
            yield names
            names, total = [], 0
        names.append(name)
        total += size
    yield names


def _write_shards(folder: Path, entries: Mapping[str, TableEntry], weights: Mapping[str, Tensor]) -> None:
    shards, weight_map = list(_shards(entries, weights)), dict[str, str]()
    for number, names in enumerate(shards, start=1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: gather(entries[name], weights) for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(w.nbytes for w in weights.values())}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
