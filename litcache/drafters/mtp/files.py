"""An MTP head's files: those that its model came from, or a folder of its own, which docs/formats.md describes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from litcache.checkpoint import layouts
from litcache.checkpoint.filling import WeightSpec, fill
from litcache.checkpoint.hub import CONFIG_FILE, MTP_MODEL_TYPE
from litcache.checkpoint.quantizing import quantized_specs
from litcache.checkpoint.sources import TensorSource, open_safetensors_folder
from litcache.checkpoint.table import WeightTable
from litcache.checkpoint.weights import EMBEDDING, HEAD, StoredWeights, listed, weight_table
from litcache.drafters.folder import check_fits_target, drafter_files, read_vocabulary
from litcache.drafters.mtp.head import MtpHead, mtp_config
from litcache.errors import LitCacheError, check_format_version
from litcache.files import read_json_object
from litcache.gpt import GPT
from litcache.loading import LoadedModel
from litcache.model.config import Config

VERSION = 1

_BORROWED = (EMBEDDING, HEAD)  # from the target
_BLOCK = "mtp.layers.0."
_AROUND_THE_BLOCK = {
    "pre_fc_norm_embedding": "fusion.embedding_norm",
    "pre_fc_norm_hidden": "fusion.hidden_norm",
    "fc": "fusion.fc",
    "norm": "ln_f",
}


def read_own_head(target: LoadedModel, quantize: str | None) -> MtpHead:
    """The MTP head that came with the target."""
    mtp = target.mtp
    if mtp is None:
        training = "make a head with `litcache train_draft --method mtp`, and give its folder as draft."
        if target.family is not None and target.family.has_mtp:
            raise LitCacheError(
                "draft='mtp' needs the tensors mtp.*, which saving with transformers drops, as do many GGUF files. "
                f"Use the original checkpoint, or {training}"
            )
        raise LitCacheError(f"draft='mtp' needs a Qwen3-Next or Qwen3.5 checkpoint. For this model, {training}")
    config = mtp_config(target.model.config, has_experts=_BLOCK + "mlp.gate.weight" in mtp.names)
    return _read(config, None, mtp.source, mtp.names, target.model.weights_dtype, quantize)


def read_trained_head(folder: Path, target: GPT, quantize: str | None) -> MtpHead:
    """Loads the MTP head in a folder, and refuses it if it does not fit the target model."""
    config = _read_config(folder / CONFIG_FILE)
    check_fits_target(folder, "n_embd", config.n_embd, target.config.n_embd)
    check_fits_target(folder, "vocab_size", config.vocab_size, target.config.vocab_size)
    source = open_safetensors_folder(folder)
    names = {name: name for name in source.shapes}
    return _read(config, read_vocabulary(folder, config.vocab_size), source, names, target.weights_dtype, quantize)


def head_files(head: MtpHead, dtype: torch.dtype) -> dict[str, bytes]:
    """The contents of the folder of an MTP head that has not been attached, by file name."""
    weights = {name: weight.to(dtype) for name, weight in head.named_parameters()}
    tensors = {name: entry.gather(weights) for name, entry in weight_table(head, head.config, _layout, {}).items()}
    raw = {"model_type": MTP_MODEL_TYPE, "format_version": VERSION, "config": asdict(head.config)}
    return drafter_files(raw, tensors, head.vocabulary)


def _read_config(path: Path) -> Config:
    raw = read_json_object(path)
    check_format_version(path, "format_version", raw.get("format_version"), VERSION)
    config = Config.from_mapping(raw["config"], str(path)) if isinstance(raw.get("config"), dict) else None
    if config is None or config.layer_types != ("attention",):
        raise LitCacheError(f"In {path}, config must describe one attention block. Restore the original file.")
    return config


@torch.inference_mode(False)
def _read(
    config: Config,
    vocabulary: Sequence[int] | None,
    source: TensorSource,
    names: Mapping[str, str],
    dtype: torch.dtype,
    quantize: str | None,
) -> MtpHead:
    with torch.device("meta"):
        head = MtpHead(config, vocabulary).eval()
    specs = {name: WeightSpec() for name, _ in head.named_parameters() if name not in _BORROWED}
    entries = weight_table(head, config, _layout, {key: source.shapes[name] for key, name in names.items()})
    if unnamed := specs.keys() - {run.target for entry in entries.values() for run in entry.runs}:
        raise LitCacheError(f"The config in {source.path} gives an MTP head {listed(unnamed)}. Restore the original.")
    try:
        stored = StoredWeights(entries, source, names)
    except LitCacheError as error:
        raise LitCacheError(f"An MTP head must be of one block, with no embedding of its own. {error}") from error
    stored.set_types(head, dtype)
    fill(head, stored, quantized_specs(head, stored, specs, quantize, exempt=_BORROWED))
    stored.close()
    return head


def _layout(table: WeightTable, config: Config) -> None:
    block = "transformer.h.0."
    table.modules("mtp.", "transformer.", _AROUND_THE_BLOCK)
    table.modules(_BLOCK, block, layouts.NORMS_BEFORE)
    layouts.llama_attention(table, config, _BLOCK, block)
    layouts.llama_mlp(table, config, _BLOCK, block)
