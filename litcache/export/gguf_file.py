"""Exporting a model as one GGUF file, with no more than a block of it in memory."""

import shutil
import warnings
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from litcache.caches.remembered import RememberedCache
from litcache.checkpoint.gguf.arrangement import GgufTensor
from litcache.checkpoint.gguf.mtp import mtp_tensors
from litcache.checkpoint.gguf.writing import plan_file
from litcache.errors import LitCacheError
from litcache.export.calibration import Calibration
from litcache.export.calibration_text import read_windows
from litcache.export.merged import MergedWeights
from litcache.export.tensor_types import block_of, choose_types
from litcache.export.tensors import TensorGroup, write_whole
from litcache.export.writer import TensorWriter, write_header
from litcache.files import replacing
from litcache.loading import LoadedModel
from litcache.model.config import Config
from litcache.progress import ProgressReport
from litcache.text.gguf.writing import vocabulary_metadata


@torch.no_grad()
def export_gguf(loaded: LoadedModel, path: Path, name: str, quantize: str, calibration_file: Path | None) -> None:
    """Writes a model whose matrices have not been read, with its LoRA merged. The file appears whole or not at all."""
    weights = MergedWeights(loaded)
    config = weights.model.config
    plan = plan_file(config, loaded.family)
    head = _mtp_head(loaded, config)
    ready = {**plan.constants, **head}
    shapes = {key: tensor.shape for key, tensor in plan.tensors.items()}
    shapes |= {key: tuple(values.shape) for key, values in ready.items()}
    types = choose_types(shapes, quantize, config, plan.architecture)
    metadata = _general_metadata(name, quantize) | plan.metadata(with_mtp=bool(head))
    metadata |= vocabulary_metadata(loaded.assets, config.vocab_size, name, plan.architecture)
    _warn_of_losses(loaded, quantize)

    calibration = None
    if calibration_file is not None:
        tokenizer = loaded.assets.require_tokenizer()
        calibration = Calibration(
            weights, read_windows(calibration_file, tokenizer, config.vocab_size, config.block_size)
        )

    groups = _by_block(plan.tensors)
    with replacing(path) as temporary, ProgressReport("Exporting", len(groups), "parts") as progress:
        sizes = write_header(temporary, plan.architecture, metadata, shapes, types)
        _check_room(path, temporary, sum(sizes.values()))
        with temporary.open("r+b") as file:
            writer = TensorWriter(file, sizes)
            for key, values in ready.items():
                write_whole(writer, key, values, types[key])
            for block, tensors in groups.items():
                group = TensorGroup(tensors, types, weights, writer)
                if calibration is not None and block >= 0:
                    calibration.round_block(block, group.quantized_parameters(), group.write_calibrated)
                group.write_the_rest()
                progress.advance()
            assert not any(writer.unwritten.values())


def _check_room(path: Path, temporary: Path, needed: int) -> None:
    """Refuses a disk that is too full, which would otherwise show only after hours of calibration."""
    free = shutil.disk_usage(temporary).free
    if free < needed:
        raise LitCacheError(
            f"{path} needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Choose another --out_dir, or make room."
        )


def _by_block(tensors: Mapping[str, GgufTensor]) -> dict[int, dict[str, GgufTensor]]:
    """Groups the tensors by the index of their block, in order. Those outside the blocks are under -1."""
    groups: defaultdict[int, dict[str, GgufTensor]] = defaultdict(dict)
    for name in sorted(tensors, key=block_of):
        groups[block_of(name)][name] = tensors[name]
    return groups


def _general_metadata(name: str, quantize: str) -> dict[str, Any]:
    return {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{quantize.upper()}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _mtp_head(loaded: LoadedModel, config: Config) -> dict[str, Tensor]:
    """The tensors of the MTP head. The model is worth more than its head, so losing that is only a warning."""
    cause = "Only Qwen's can be read."
    if loaded.mtp is not None:
        try:
            return mtp_tensors(loaded.mtp, config)
        except LitCacheError as error:
            cause = str(error)
    if loaded.mtp is not None or loaded.skips_mtp:
        warnings.warn(f"The model is exported without its MTP head, which only drafting needs. {cause}", stacklevel=1)
    return {}


def _warn_of_losses(loaded: LoadedModel, quantize: str) -> None:
    if quantize != "f16" and loaded.stored is not None and loaded.stored.has_codes:
        warnings.warn("The weights are quantised already, so they are rounded twice. Floats lose less.", stacklevel=1)
    if RememberedCache.read(loaded.assets.generation_config):
        warnings.warn("GGUF cannot name the cache that it was trained with. Give kv_cache and kv_budget.", stacklevel=1)
    if loaded.assets.tokenizer is None:
        warnings.warn("The model has no tokenizer, so the file takes only ids. Give a tokenizer_dir.", stacklevel=1)
