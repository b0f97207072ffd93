"""From a model's name to the model, whatever the format of its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from litcache.checkpoint import layouts, litgpt, nvlabs
from litcache.checkpoint.families import read_config, wrapper_of
from litcache.checkpoint.family import Family
from litcache.checkpoint.gguf.choosing import gguf_in
from litcache.checkpoint.gguf.reading import GgufCheckpoint
from litcache.checkpoint.hub import CONFIG_FILE, TRAINING_STATE_FILE, is_dflash, is_mtp_head, locate
from litcache.checkpoint.mtp import StoredMtp, find_mtp
from litcache.checkpoint.quantized.source import open_checkpoint
from litcache.checkpoint.save import OWN_MODEL_TYPE, read_own_config
from litcache.checkpoint.sources import SINGLE_FILE, TorchSource, open_safetensors_folder
from litcache.checkpoint.weights import StoredWeights, plan_model
from litcache.errors import LitCacheError
from litcache.files import read_json_object
from litcache.gpt import GPT
from litcache.model.config import Config, presets


@dataclass
class OpenedModel:
    """A model that has been built from its files. Its values may not have been read yet.

    Attributes:
        stored: The values of the parameters that are on the meta device.
        folder: Where its config and tokenizer are. That may be a GGUF file.
        chat_template: A template to use in place of the tokenizer's. An empty one means that there is none at all.
        multimodal_class: transformers' class, if the files have a vision tower and this model under `language_model`.
        mtp: Its head for multi-token prediction, if the files have one.
        skips_mtp: Whether the files have such a head in a layout that is not read.
        gguf_metadata: The metadata of the GGUF file that it comes from, which holds the tokenizer.
        has_folded_multipliers: Whether its files have the family's constant factors multiplied into the weights.
    """

    model: GPT
    stored: StoredWeights | None
    folder: Path | None = None
    family: Family | None = None
    chat_template: str | None = None
    multimodal_class: str | None = None
    mtp: StoredMtp | None = None
    skips_mtp: bool = False
    gguf_metadata: Mapping[str, Any] | None = None
    has_folded_multipliers: bool = False


def is_built_in(name: str | Path) -> bool:
    """Whether the name is that of a config in config_hub/models, and not also that of a folder here."""
    return name in presets() and not Path(name).exists()


def load_pretrained(
    name: str | Path | Config, token: str | None, dtype: torch.dtype | None, revision: str | None = None
) -> OpenedModel:
    """Builds a checkpoint's model on the meta device, and checks its files against it."""
    if isinstance(name, Config):
        raise LitCacheError("A Config has no weights. Pass init='random'.")
    if is_built_in(name):
        raise LitCacheError(f"{name} is a config with no weights. Pass init='random'.")
    path = _folder_for(locate(name, token, weights=True, check_config=_read_config_json, revision=revision))
    if gguf_file := gguf_in(path):
        return _load_gguf(gguf_file, dtype)
    if (path / litgpt.WEIGHTS_FILE).exists() or not (path / CONFIG_FILE).exists():
        return _load_torch_file(path, dtype)
    return _load_safetensors(path, dtype)


def load_random(
    name: str | Path | Config, token: str | None, dtype: torch.dtype | None, revision: str | None = None
) -> OpenedModel:
    """Builds a model with random weights from a config, a built-in config's name, a YAML file or a checkpoint."""
    folder = family = gguf_metadata = None
    if isinstance(name, Config):
        config = name
    elif name in presets():
        config = Config.from_name(str(name))
    elif str(name).endswith((".yaml", ".yml")):
        config = Config.from_file(name)
    else:
        try:
            folder = _folder_for(locate(name, token, weights=False, revision=revision))
        except LitCacheError as error:
            raise LitCacheError(f"{error} The built-in configs are: {', '.join(presets())}.") from error
        if gguf_file := gguf_in(folder):
            checkpoint = GgufCheckpoint(gguf_file)
            checkpoint.plan(dtype)  # checks the config's sizes against the file's tensors
            folder, gguf_metadata = checkpoint.files.path, checkpoint.files.metadata
            family, config = checkpoint.architecture.family, checkpoint.config
        elif (folder / litgpt.CONFIG_FILE).exists():
            config = litgpt.read_config(folder)
        else:
            family, config = _read_config_json(folder)
    with torch.inference_mode(False):
        model = GPT(config, build_dtype=dtype).to(dtype or torch.float32).eval()
    return OpenedModel(model, None, folder, family, gguf_metadata=gguf_metadata)


def _folder_for(path: Path) -> Path:
    """A folder's config or weights stand for the folder. Any other path stands for itself."""
    return path.parent if path.is_file() and path.name in (CONFIG_FILE, litgpt.WEIGHTS_FILE, SINGLE_FILE) else path


def _load_safetensors(folder: Path, dtype: torch.dtype | None) -> OpenedModel:
    """Opens a Hugging Face folder, whose weights may be quantised, or a folder in our own layout."""
    litgpt.refuse_unmerged(folder)
    family, config = _read_config_json(folder)
    if family is None:
        model, stored = plan_model(config, layouts.own, open_safetensors_folder(folder), dtype)
        return OpenedModel(model, stored, folder)

    raw = read_json_object(folder / CONFIG_FILE)
    source = open_checkpoint(folder, raw, family, config)
    model, stored = plan_model(config, family.layout, source, dtype, family.canonical_name)
    wrapper = wrapper_of(raw)
    return OpenedModel(
        model,
        stored,
        folder,
        family,
        multimodal_class=wrapper.architecture if wrapper else None,
        mtp=find_mtp(source, raw) if family.has_mtp else None,
        skips_mtp=any(map(family.is_unread_mtp, source.shapes)),
    )


def _load_gguf(path: Path, dtype: torch.dtype | None) -> OpenedModel:
    checkpoint = GgufCheckpoint(path)
    model, stored = checkpoint.plan(dtype)
    mtp = checkpoint.mtp()
    return OpenedModel(
        model,
        stored,
        checkpoint.files.path,
        checkpoint.architecture.family,
        mtp=mtp,
        skips_mtp=checkpoint.mtp_blocks > 0 and mtp is None,
        gguf_metadata=checkpoint.files.metadata,
        has_folded_multipliers=checkpoint.architecture.style.folds_multipliers,
    )


def _read_config_json(folder: Path) -> tuple[Family | None, Config]:
    """Reads a folder's config.json. The family is None for a folder in our own layout."""
    path = folder / CONFIG_FILE
    raw = read_json_object(path)
    if raw.get("model_type") == OWN_MODEL_TYPE:
        return None, read_own_config(raw, path)
    if is_mtp_head(raw):
        raise LitCacheError(f"{folder} is an MTP head, which cannot run alone. Give it to its model as draft.")
    if is_dflash(raw):
        raise LitCacheError(f"{folder} is a DFlash drafter, which cannot run alone. Give it to its model as draft.")
    try:
        return read_config(raw)
    except LitCacheError as error:
        raise LitCacheError(f"{path}: {error}") from error


def _load_torch_file(path: Path, dtype: torch.dtype | None) -> OpenedModel:
    """Opens a checkpoint of LitGPT's or NVlabs', given its file or its folder."""
    folder = path if path.is_dir() else path.parent
    litgpt.refuse_unmerged(folder)
    source = TorchSource(_find_torch_file(path))
    if nvlabs.is_checkpoint(source):
        model, stored = plan_model(nvlabs.read_config(source), layouts.nvlabs, source, dtype, nvlabs.canonical_name)
        return OpenedModel(model, stored, folder)
    model, stored = plan_model(litgpt.read_config(folder), layouts.own, source, dtype)
    return OpenedModel(model, stored, folder, chat_template=litgpt.prompt_template(folder))


def _find_torch_file(path: Path) -> Path:
    if not path.is_dir():
        if path.suffix not in (".pth", ".pt"):
            raise LitCacheError(
                f"{path} is a file of a kind that cannot be loaded. Give a model's folder, or a GGUF file."
            )
        return path
    files = list(path.glob(litgpt.WEIGHTS_FILE)) or sorted(path.glob("*.pth"))
    if not files and (path / TRAINING_STATE_FILE).is_file():
        raise LitCacheError(
            f"{path} holds a training run that has not finished, and no result yet. "
            "Run the command that began it again, with --resume."
        )
    if not files:
        raise LitCacheError(f"{path} has no {CONFIG_FILE} and no {litgpt.WEIGHTS_FILE}. Give the model's own folder.")
    if len(files) > 1:
        raise LitCacheError(f"{path} has {len(files)} .pth files. Give the path of one, such as {files[-1]}.")
    return files[0]
