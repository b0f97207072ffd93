"""A folder that holds an adapter, and names the model that it belongs to."""

from pathlib import Path

import torch

from litcache.adapters import prefix
from litcache.adapters.base import Adapter
from litcache.adapters.peft import read_lora
from litcache.checkpoint.hub import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE, locate_adapter
from litcache.checkpoint.load import OpenedModel
from litcache.checkpoint.sources import SafetensorsSource
from litcache.errors import LitCacheError
from litcache.files import as_path, read_json_object

BASE_FOLDER = "base"  # for a base model that is stored nowhere else


def split_off_adapter(model: str | Path) -> tuple[str | Path, Path | None]:
    """The base model and the adapter's folder, if `model` is one."""
    folder = as_path(model)
    if not (folder / ADAPTER_CONFIG_FILE).is_file() or (folder / CONFIG_FILE).exists():
        return model, None
    base = read_json_object(folder / ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
    remedy = f"Give the base model, with {folder} as the adapter."
    if not isinstance(base, str) or not base:
        raise LitCacheError(f"{folder / ADAPTER_CONFIG_FILE} does not name its base model. {remedy}")
    if Path(base).is_absolute() and not Path(base).exists():
        raise LitCacheError(f"{folder} is an adapter for {base}, which is no longer there. {remedy}")
    return folder / base if (folder / base).exists() else base, folder


def find_adapter(name: str | Path, token: str | None) -> Path:
    folder = locate_adapter(name, token)
    folder = folder.parent if folder.name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE) else folder
    for file in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE):
        if not (folder / file).is_file():
            pickled = (folder / "adapter_model.bin").exists()
            remedy = "Its .bin file is a pickle: save it as safetensors." if pickled else "Give an adapter's folder."
            raise LitCacheError(f"{folder} has no {file}. {remedy}")
    return folder


@torch.inference_mode(False)
def attach_adapter(loaded: OpenedModel, folder: Path) -> Adapter:
    config = read_json_object(folder / ADAPTER_CONFIG_FILE)
    source = SafetensorsSource(folder, [folder / ADAPTER_WEIGHTS_FILE])
    if not source.shapes or not all(source.shapes.values()):
        raise LitCacheError(f"{folder / ADAPTER_WEIGHTS_FILE} holds no weights that can be used. Copy it again.")
    tensors = {name: source.read(name, 0, shape[0]) for name, shape in source.shapes.items()}
    if config.get("format") == prefix.FORMAT:
        return prefix.read_prefix_adapter(loaded.model, config, tensors, folder)
    if config.get("peft_type") != "LORA":
        raise LitCacheError(
            f"{folder} has the peft_type {config.get('peft_type')!r}; of PEFT's methods only LORA is supported. "
            "Merge it with peft, and load the result."
        )
    return read_lora(loaded, config, tensors, folder)
