"""Writing a model as a Hugging Face folder: in a family's layout if one fits, and otherwise in our own."""

import json
import math
import shutil
import warnings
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
from litcache.checkpoint.mtp import StoredMtp
from litcache.checkpoint.sources import INDEX_FILE, SINGLE_FILE
from litcache.checkpoint.table import TableEntry
from litcache.checkpoint.weights import base_parameters, weight_table
from litcache.errors import LitCacheError, check_number, first_line
from litcache.files import is_vacant, replacing
from litcache.gpt import GPT
from litcache.model.config import Config

OWN_MODEL_TYPE = "litcache"
OWN_VERSION = 1

SHARD_BYTES = 2**31  # a shard is gathered in memory before it is written


def read_own_config(raw: Mapping[str, Any], path: Path) -> Config:
    """Reads the config.json of a folder in our own layout."""
    version = raw.get("format_version")
    if not isinstance(version, int) or not isinstance(raw.get("config"), dict):
        raise LitCacheError(f"{path} lacks format_version or config. Restore the original file.")
    if version > OWN_VERSION:
        raise LitCacheError(f"{path} has format version {version}, newer than this litcache reads. Upgrade litcache.")
    return Config.from_mapping(raw["config"], str(path))


def check_vacant(folder: Path) -> None:
    if not is_vacant(folder):
        raise LitCacheError(f"{folder} exists and is not an empty folder. Choose another, or delete it.")


def config_to_save(model: GPT, scale: float) -> Config:
    """The model's config, brought up to date with whether its head is tied and with this attention scale."""
    config = replace(model.config, tie_embeddings=model.lm_head.weight is model.transformer.wte.weight)
    check_number("To be saved, mha.scale", scale, above=True)
    if math.isclose(scale, config.attention_scale):
        return config
    return replace(config, attention_scores_scalar=float(scale) ** -2)


@torch.no_grad()
def save_model(
    model: GPT,
    config: Config,
    folder: Path,
    preferred: Family | None,
    token_ids: Mapping[str, Any],
    text_files: Mapping[str, bytes],
    mtp: StoredMtp | None,
) -> None:
    """Writes the model without its adapter's modules. The folder appears whole or not at all."""
    check_vacant(folder)
    family, raw = choose_family(config, preferred)
    weights = base_parameters(model)
    with torch.device("meta"):
        as_loaded_again = GPT(config)
    _check_same_shapes(weights, dict(as_loaded_again.named_parameters()))
    entries = weight_table(as_loaded_again, config, family.layout if family else layouts.own, {})
    raw["dtype"] = raw["torch_dtype"] = str(model.transformer.wte.weight.dtype).removeprefix("torch.")
    head = _head_tensors(mtp, family) if mtp else {}
    if mtp and head:
        raw |= mtp.settings
    try:
        with replacing(folder) as temporary:
            temporary.mkdir()
            _write_shards(temporary, entries, weights, head)
            (temporary / CONFIG_FILE).write_text(json.dumps(raw | dict(token_ids), indent=2) + "\n")
            for name, content in text_files.items():
                (temporary / name).write_bytes(content)
            for file in temporary.iterdir():  # safetensors makes its files private
                shutil.copymode(temporary / CONFIG_FILE, file)
    except SafetensorError as error:
        raise LitCacheError(
            f"Cannot write {folder}: {first_line(error)}. Choose another path, or make room."
        ) from error


def _head_tensors(mtp: StoredMtp, family: Family | None) -> dict[str, Tensor]:
    """The tensors of the MTP head. The model is worth more than its head, so losing that is only a warning."""
    cause = "The model no longer fits its family's layout."
    if family and family.has_mtp:
        try:
            return mtp.tensors()
        except LitCacheError as error:
            cause = str(error)
    warnings.warn(f"The model is saved without its MTP head, which only draft='mtp' needs. {cause}", stacklevel=2)
    return {}


def _check_same_shapes(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name in sorted({*weights, *expected}):
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
            raise LitCacheError(
                f"The model no longer matches its config (see {name}), so it could not be loaded again."
            )


def choose_family(config: Config, preferred: Family | None) -> tuple[Family | None, dict[str, Any]]:
    """The first family whose config.json loses nothing of `config`, with that file; or None, with our own file."""
    others = [family for family in FAMILIES.values() if family.saves_other_models]
    for family in filter(None, (preferred, *others)):
        raw = family.write(config)
        try:
            if read_config(raw)[1] == replace(config, name=""):
                return family, raw
        except LitCacheError:
            continue
    return None, {"model_type": OWN_MODEL_TYPE, "format_version": OWN_VERSION, "config": asdict(config)}


def _shards(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """Yields the names of the tensors of each file, given the bytes of each tensor."""
    names: list[str] = []
    total = 0
    for name, size in sizes.items():
        if names and total + size > SHARD_BYTES:
            yield names
            names = []
            total = 0
        names.append(name)
        total += size
    yield names


def _write_shards(
    folder: Path, entries: Mapping[str, TableEntry], weights: Mapping[str, Tensor], copied: Mapping[str, Tensor]
) -> None:
    """Writes the weights as the table arranges them, and then the `copied` tensors as they are."""
    sizes = {
        name: sum(weights[run.target][0].nbytes * run.size for run in entry.runs) for name, entry in entries.items()
    }
    sizes |= {name: tensor.nbytes for name, tensor in copied.items()}

    def tensor_of(name: str) -> Tensor:
        return copied[name].clone() if name in copied else entries[name].gather(weights)

    shards = list(_shards(sizes))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: tensor_of(name) for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
