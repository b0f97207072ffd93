"""A DFlash drafter's folder, in the published format. docs/formats.md describes it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from litcache.checkpoint import layouts
from litcache.checkpoint.families.dense import QWEN3
from litcache.checkpoint.filling import WeightSpec, fill
from litcache.checkpoint.hub import CONFIG_FILE
from litcache.checkpoint.sources import open_safetensors_folder
from litcache.checkpoint.table import TableEntry, WeightTable
from litcache.checkpoint.weights import StoredWeights, weight_table
from litcache.drafters.dflash.model import DFlash, DFlashConfig, default_layer_ids
from litcache.drafters.folder import check_fits_target, drafter_files, read_vocabulary
from litcache.errors import LitCacheError, check_integer, check_number
from litcache.files import read_json_object
from litcache.model.config import Config

MAX_BLOCK = 64

_DFLASH2_TENSOR = re.compile(r"candidate_selector\.|_conv\.")


@torch.inference_mode(False)
def read_dflash(folder: Path, target: Config, dtype: torch.dtype | None) -> DFlash:
    """Loads the drafter in a folder, and refuses it if it does not fit the target model."""
    source = open_safetensors_folder(folder)
    if any(map(_DFLASH2_TENSOR.search, source.shapes)):
        raise LitCacheError(f"{folder} is a DFlash2 drafter, which is another architecture. Choose a DFlash one.")
    names = {name.removeprefix("model."): name for name in source.shapes}
    try:
        config = _read_config(read_json_object(folder / CONFIG_FILE))
    except (LitCacheError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise LitCacheError(f"{folder / CONFIG_FILE} cannot be used: {error}") from error
    config.has_embedding = "embed_tokens.weight" in names
    config.has_head = "lm_head.weight" in names
    check_fits_target(folder, "width", config.layers.n_embd, target.n_embd)
    check_fits_target(folder, "vocabulary", config.layers.vocab_size, target.vocab_size)
    check_fits_target(folder, "number of layers", config.target_layers, target.n_layer)
    config.vocabulary = read_vocabulary(folder, target.vocab_size)
    with torch.device("meta"):
        model = DFlash(config)
    stored = StoredWeights(_entries(model), source, names)
    stored.set_types(model, dtype)
    fill(model, stored, {name: WeightSpec() for name, _ in model.named_parameters()})
    return model.eval()


def dflash_files(model: DFlash, dtype: torch.dtype) -> dict[str, bytes]:
    """The contents of a drafter's folder, by file name."""
    config = model.config
    weights = {name: weight.to(dtype) for name, weight in model.named_parameters()}
    raw = QWEN3.write(config.layers) | {
        "architectures": ["DFlashDraftModel"],
        "dtype": str(dtype).removeprefix("torch."),
        "num_target_layers": config.target_layers,
        "block_size": config.block_size,
        "dflash_config": {"mask_token_id": config.mask_token_id, "target_layer_ids": list(config.target_layer_ids)},
    }
    tensors = {name: entry.gather(weights) for name, entry in _entries(model).items()}
    return drafter_files(raw, tensors, config.vocabulary)


def _layout(table: WeightTable, config: Config) -> None:
    layouts.llama(table, config)
    table.modules("", "", {"fc": "fc", "hidden_norm": "hidden_norm"})


def _entries(model: DFlash) -> dict[str, TableEntry]:
    entries = weight_table(model, model.config.layers, _layout, {})
    return {name.removeprefix("model."): entry for name, entry in entries.items()}


def _read_config(raw: Mapping[str, Any]) -> DFlashConfig:
    """A drafter's settings are at the top of its config.json or under dflash_config. Its layers are Qwen3's."""
    both_levels = {**raw, **(raw.get("dflash_config") or {})}
    given = {name: value for name, value in both_levels.items() if value is not None}
    layers = QWEN3.read({**raw, "is_causal": None, "final_logit_softcapping": None})  # those two are read below
    if layers.rope_base is None or (layers.rope_scaling or {}).get("rope_type") == "longrope":
        raise LitCacheError("a drafter without RoPE, or with LongRoPE, is not supported.")
    check_integer("num_target_layers", given.get("num_target_layers"))
    scales = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")
    config = DFlashConfig(
        layers=layers,
        target_layers=given["num_target_layers"],
        target_layer_ids=given.get("target_layer_ids") or default_layer_ids(given["num_target_layers"], layers.n_layer),
        block_size=given.get("block_size", 16),
        mask_token_id=given.get("mask_token_id", -1),
        is_causal=raw.get("is_causal"),
        **{name: given[name] for name in scales if name in given},
    )
    check_integer("block_size", config.block_size, 2, MAX_BLOCK)
    check_integer("mask_token_id", given.get("mask_token_id"), 0, layers.vocab_size - 1)
    for index in config.target_layer_ids:
        check_integer("Each of target_layer_ids", index, 0, config.target_layers - 1)
    for name in scales:
        check_number(name, getattr(config, name))
    return config
