"""`litcache export`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from litcache.adapters.folder import adapter_given_as_model
from litcache.api import LLM
from litcache.checkpoint.gguf.choosing import without_ending
from litcache.checkpoint.gguf.header import SUFFIX
from litcache.checkpoint.hub import CONFIG_FILE, is_on_disk
from litcache.checkpoint.save import OWN_MODEL_TYPE, check_vacant
from litcache.cli import shared
from litcache.cli.parser import Command
from litcache.devices import weight_dtype
from litcache.errors import LitCacheError, check_choice
from litcache.export.tensor_types import MAIN_TYPES
from litcache.files import as_path, read_json_object
from litcache.loading import LoadedModel


@dataclass
class ExportOptions:
    """Where, in what format and at what width to write.

    Args:
        out_dir: A new folder for the model. With gguf, the folder may have other files, and a path that ends in .gguf
            is that of the file itself.
        format: safetensors, for transformers, or gguf, for llama.cpp and Ollama.
        precision: For safetensors: 32-true, bf16-true or 16-true. Defaults to the model's own width, and to 32-true
            for a merge, since rounding erases small updates.
        quantize: For gguf: f16, which is the default, q8_0, q4_0 or q4_k_m.
        calibration: For gguf: a text file like what the model will see. The codes are then chosen to keep its
            outputs on that text, which loses far less, and takes far longer.
    """

    out_dir: Path | None = None
    format: Literal["safetensors", "gguf"] = "safetensors"
    precision: str | None = None
    quantize: str | None = None
    calibration: Path | None = None


def main(argv: Sequence[str]) -> None:
    description = "Write a model, with its LoRA merged, as a folder that transformers loads or as a GGUF file."
    command = Command("export", description, model=None)
    command.add("Output", ExportOptions)
    command.add("Model", LLM.load, only=("tokenizer_dir", "access_token", "adapter", "revision"))
    command.parse(argv)
    values = command.values
    if values["model"] is None or values["out_dir"] is None:
        raise LitCacheError(
            "Give the finetune and a new folder, as in `litcache export out/finetune --out_dir out/merged`."
        )
    write = _write_gguf if values["format"] == "gguf" else _write_safetensors
    shared.report(write(values, as_path(values["out_dir"])))


def _write_safetensors(values: Mapping[str, Any], folder: Path) -> str:
    for name in ("quantize", "calibration"):
        if values[name] is not None:
            raise LitCacheError(f"--{name} is for GGUF files. Add --format gguf, or leave it out.")
    check_vacant(folder)
    if folder.suffix.lower() == SUFFIX:
        warnings.warn(f"{folder} will be a folder of safetensors. For a GGUF file, add --format gguf.", stacklevel=1)

    dtype = weight_dtype(values["precision"])
    if dtype is None and _has_adapter(values):
        dtype = torch.float32
    loaded = _open(values, dtype)
    if loaded.adapter is not None and loaded.stored is not None and loaded.stored.has_codes:
        warnings.warn(
            "The base is quantised, so rounding this merge to the same type, as with llama-quantize, can erase the "
            "finetune. For a GGUF file that keeps it, export the finetune with --format gguf.",
            stacklevel=1,
        )
    loaded.merge()
    loaded.save(folder)

    if read_json_object(folder / CONFIG_FILE)["model_type"] == OWN_MODEL_TYPE:
        return f"Saved in {folder}. transformers has no such architecture, so only litcache loads it."
    return f"Saved in {folder}."


def _write_gguf(values: Mapping[str, Any], out_dir: Path) -> str:
    from litcache.export.gguf_file import export_gguf  # the gguf package is slow to import

    quantize = str(values["quantize"] or "f16").lower()
    check_choice("--quantize", quantize, MAIN_TYPES)
    if values["precision"] is not None:
        raise LitCacheError("--precision is for safetensors. With --format gguf, give --quantize.")
    calibration = None if values["calibration"] is None else as_path(values["calibration"])
    if calibration is not None and quantize == "f16":
        raise LitCacheError("--calibration chooses codes, and f16 has none. Add --quantize q4_0 or q4_k_m.")
    name = "-".join(_short_name(str(values[key])) for key in ("model", "adapter") if values[key] is not None)
    names_the_file = out_dir.suffix.lower() == SUFFIX and not out_dir.is_dir()
    path = out_dir if names_the_file else out_dir / f"{name}-{quantize.upper()}{SUFFIX}"
    if path.exists():
        raise LitCacheError(f"{path} exists. Choose another --out_dir, or delete it.")

    export_gguf(_open(values, torch.float32), path, name, quantize, calibration)
    return f"Saved as {path}."


def _open(values: Mapping[str, Any], dtype: torch.dtype | None) -> LoadedModel:
    return LoadedModel.open(
        values["model"],
        tokenizer_dir=values["tokenizer_dir"],
        token=values["access_token"],
        dtype=dtype,
        adapter=values["adapter"],
        revision=values["revision"],
    )


def _has_adapter(values: Mapping[str, Any]) -> bool:
    if values["adapter"] is not None:
        return True
    return adapter_given_as_model(values["model"], values["access_token"], values["revision"]) is not None


def _short_name(model: str) -> str:
    """The last part of a path or of an id, without a tag or a GGUF file's ending, which name the old type."""
    if not is_on_disk(model):
        name = model.rpartition("/")[2].partition(":")[0]
    elif as_path(model).is_dir():
        name = as_path(model).resolve().name  # it may be given as "."
    else:
        name = as_path(model).name  # not resolved, since in the hub's cache it is a link to a hash
    return without_ending(name)
