"""A folder that holds an adapter, and names the model that it belongs to."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from litcache.adapters import prefix
from litcache.adapters.base import DIGEST_ENTRY, SCALE_SETTING, Adapter
from litcache.adapters.peft_reading import LoRAFile
from litcache.checkpoint import hub
from litcache.checkpoint.digest import FilesDigest
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, ADAPTER_TORCH_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE
from litcache.checkpoint.load import OpenedModel, is_built_in
from litcache.checkpoint.sources import SafetensorsSource, TensorSource, TorchSource
from litcache.errors import LitCacheError, check_number
from litcache.files import as_path, read_json_object

BASE_FOLDER = "base"  # inside an adapter's folder, for a base model that is stored nowhere else

_ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, ADAPTER_TORCH_FILE)


def holds_model(folder: Path) -> bool:
    """Whether a folder has a whole model, rather than only the config.json that some trainers leave by an adapter."""
    return (folder / CONFIG_FILE).exists() and hub.has_weights(folder)


def adapter_given_as_model(model: str | Path, token: str | None, revision: str | None) -> Path | None:
    """The adapter's folder, if the path or Hugging Face id that was given as a model holds one."""
    if is_built_in(model):
        return None
    if not hub.is_on_disk(model):
        folder = hub.download_if_adapter(model, token, revision)
        return folder if folder and hub.has_adapter_weights(folder) else None
    folder = _folder_of(as_path(model))
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        if folder.is_dir() and not (folder / CONFIG_FILE).exists() and not any(folder.glob("*.pth")):
            _refuse_if_in_subfolders(folder)
        return None
    if holds_model(folder) and not hub.has_adapter_weights(folder):
        return None  # a merged model, by which the config was left behind
    return find_adapter(folder, token)


def find_adapter(name: str | Path, token: str | None) -> Path:
    """The folder of the adapter with this path or Hugging Face id."""
    folder = _folder_of(hub.locate_adapter(name, token))
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        _refuse_if_in_subfolders(folder)
        raise LitCacheError(f"{folder} has no {ADAPTER_CONFIG_FILE}. Give an adapter's folder.")
    if not hub.has_adapter_weights(folder):
        raise LitCacheError(f"{folder} has no {ADAPTER_WEIGHTS_FILE}. Give an adapter's folder.")
    return folder


def named_base(name: str | Path, folder: Path) -> tuple[str | Path, str | None]:
    """The path or Hugging Face id of the base model that an adapter names, and its revision."""
    config = read_json_object(folder / ADAPTER_CONFIG_FILE)
    base = config.get("base_model_name_or_path")
    remedy = f"Give the base model, with {name} as the adapter."
    if not isinstance(base, str) or not base.strip():
        raise LitCacheError(f"{folder / ADAPTER_CONFIG_FILE} does not name its base model. {remedy}")
    if Path(base).is_absolute() and not hub.is_on_disk(base):
        raise LitCacheError(f"{name} is an adapter for {base}, which is no longer there. {remedy}")
    if base == BASE_FOLDER and not hub.is_on_disk(name):
        commit = folder.name if folder.parent.name == "snapshots" else None  # the hub's cache names folders so
        return f"{name}/{BASE_FOLDER}", commit
    if hub.is_on_disk(folder / base):
        return folder / base, None
    if hub.is_on_disk(base):
        return base, None
    return base, config.get("revision") or None


@torch.inference_mode(False)
def attach_adapter(opened: OpenedModel, folder: Path, base_digest: FilesDigest | None) -> Adapter:
    """Attaches the adapter in a folder, with a warning if it was trained on weights with another digest."""
    config, source = open_adapter(folder)
    adapter: Adapter
    if config.get("format") == prefix.FORMAT:
        tensors = {name: source.read(name, 0, shape[0]) for name, shape in source.shapes.items()}
        adapter = prefix.read_prefix_adapter(opened.model, config, tensors, folder)
    else:
        adapter = LoRAFile(opened, config, source).attach()
    if SCALE_SETTING in config:
        check_number(f"In {folder / ADAPTER_CONFIG_FILE}, {SCALE_SETTING}", config[SCALE_SETTING], above=True)
        opened.model.mha.scale = config[SCALE_SETTING]
    check_base_weights(opened, folder, source, base_digest)
    return adapter


def check_base_weights(
    opened: OpenedModel, folder: Path, source: TensorSource, base_digest: FilesDigest | None
) -> None:
    """Warns if the adapter was trained on other weights, and refuses it where those must have had another scale."""
    trained_on = source.metadata.get(DIGEST_ENTRY)
    if opened.has_folded_multipliers and base_digest and trained_on != base_digest.value:
        raise LitCacheError(
            f"{opened.folder} has its model's multipliers inside the weights, so only an adapter that was trained on "
            f"that file fits it, and {folder} was not. Give the original model, with this folder as the adapter."
        )
    if trained_on and base_digest and trained_on != base_digest.value:
        warnings.warn(
            f"{folder} was trained on other weights than those now in {opened.folder}, so its replies will differ. "
            "Give the original base model, with this folder as the adapter.",
            stacklevel=1,
        )


def adopt_vocabulary(opened: OpenedModel, folder: Path) -> None:
    """Gives a model whose weights will never be read the vocabulary size that the adapter would give it."""
    config, source = open_adapter(folder)
    if config.get("format") != prefix.FORMAT:
        opened.model.config = replace(opened.model.config, vocab_size=LoRAFile(opened, config, source).vocab_size)


def open_adapter(folder: Path) -> tuple[Mapping[str, Any], TensorSource]:
    """An adapter's config, and its tensors, which are not read yet."""
    config = read_json_object(folder / ADAPTER_CONFIG_FILE)
    if config.get("format") != prefix.FORMAT and config.get("peft_type") != "LORA":
        raise LitCacheError(
            f"{folder} has the peft_type {config.get('peft_type')!r}; of PEFT's methods only LORA is supported. "
            "Merge it with peft, and load the result."
        )
    source: TensorSource
    if (folder / ADAPTER_WEIGHTS_FILE).is_file():
        source = SafetensorsSource(folder, [folder / ADAPTER_WEIGHTS_FILE])
    else:
        source = TorchSource(folder / ADAPTER_TORCH_FILE)
        source.path = folder
    if not source.shapes or not all(shape and all(shape) for shape in source.shapes.values()):
        raise LitCacheError(f"{folder} has no weights, or empty ones, as sharded training can leave. Save it again.")
    return config, source


def _folder_of(path: Path) -> Path:
    """The adapter's folder, given that or one of its files."""
    return path.parent if path.name in _ADAPTER_FILES else path


def _refuse_if_in_subfolders(folder: Path) -> None:
    """Points to an adapter in a subfolder, where PEFT saves a named one and trainers save each checkpoint."""
    if found := sorted(folder.glob(f"*/{ADAPTER_CONFIG_FILE}")):
        raise LitCacheError(f"{folder} has adapters only in its subfolders. Give one, such as {found[-1].parent}.")
