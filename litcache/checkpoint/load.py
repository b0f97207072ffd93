"""From a model's name to the model, whatever the format of its files."""

from dataclasses import dataclass
from pathlib import Path

import torch

from litcache.checkpoint import layouts, litgpt, nvlabs
from litcache.checkpoint.families import read_config
from litcache.checkpoint.family import Family
from litcache.checkpoint.hub import CONFIG_FILE, is_dflash, locate
from litcache.checkpoint.save import OWN_MODEL_TYPE, read_own_config
from litcache.checkpoint.sources import TorchSource, open_safetensors_folder
from litcache.checkpoint.weights import StoredWeights, plan_model
from litcache.errors import LitCacheError
from litcache.files import read_json_object
from litcache.gpt import GPT
from litcache.model.config import Config, presets


@dataclass
class OpenedModel:
    model: GPT
    stored: StoredWeights | None  # the values of a model that is on the meta device
    folder: Path | None = None  # where its tokenizer is
    family: Family | None = None
    chat_template: str | None = None  # in place of the tokenizer's; "" for none


def load_pretrained(name: str | Path | Config, token: str | None, dtype: torch.dtype | None) -> OpenedModel:
    if isinstance(name, Config):
        raise LitCacheError("A Config has no weights. Pass init='random'.")
    if name in presets() and not Path(name).exists():
        raise LitCacheError(f"{name} is a config with no weights. Pass init='random'.")
    path = locate(name, token, weights=True, check_config=_read_config_json)
    if path.is_file() and path.name in (CONFIG_FILE, litgpt.WEIGHTS_FILE, "model.safetensors"):
        path = path.parent
    if (path / litgpt.WEIGHTS_FILE).exists() or not (path / CONFIG_FILE).exists():
        return _load_torch_file(path, dtype)
    litgpt.refuse_unmerged(path)
    family, config = _read_config_json(path)
    source = open_safetensors_folder(path)
    if family is None:
        return OpenedModel(*plan_model(config, layouts.own, source, dtype), path)
    return OpenedModel(*plan_model(config, family.layout, source, dtype, family.canonical_name), path, family)


def load_random(name: str | Path | Config, token: str | None, dtype: torch.dtype | None) -> OpenedModel:
    folder = family = None
    if isinstance(name, Config):
        config = name
    elif name in presets():
        config = Config.from_name(str(name))
    elif str(name).endswith((".yaml", ".yml")):
        config = Config.from_file(name)
    else:
        try:
            folder = locate(name, token, weights=False)
        except LitCacheError as error:
            raise LitCacheError(f"{error} The built-in configs are: {', '.join(presets())}.") from error
        family, config = (
            (None, litgpt.read_config(folder)) if (folder / litgpt.CONFIG_FILE).exists() else _read_config_json(folder)
        )
    with torch.inference_mode(False):
        return OpenedModel(GPT(config).to(dtype or torch.float32).eval(), None, folder, family)


def _read_config_json(folder: Path) -> tuple[Family | None, Config]:
    path = folder / CONFIG_FILE
    raw = read_json_object(path)
    if raw.get("model_type") == OWN_MODEL_TYPE:
        return None, read_own_config(raw, path)
    if is_dflash(raw):
        raise LitCacheError(f"{folder} is a DFlash drafter, which cannot run alone. Give it to its model as draft.")
    try:
        return read_config(raw)
    except LitCacheError as error:
        raise LitCacheError(f"{path}: {error}") from error


def _load_torch_file(path: Path, dtype: torch.dtype | None) -> OpenedModel:
    folder = path if path.is_dir() else path.parent
    litgpt.refuse_unmerged(folder)
    if path.is_dir():
        files = list(path.glob(litgpt.WEIGHTS_FILE)) or sorted(path.glob("*.pth"))
        if not files:
            raise LitCacheError(
                f"{path} has no {CONFIG_FILE} and no {litgpt.WEIGHTS_FILE}. Give the model's own folder."
            )
        if len(files) > 1:
            raise LitCacheError(f"{path} has {len(files)} .pth files. Give the path of one, such as {files[-1]}.")
        path = files[0]
    elif path.suffix not in (".pth", ".pt"):
        raise LitCacheError(f"{path} is a file of a kind that cannot be loaded. Give a model's folder.")
    source = TorchSource(path)
    if nvlabs.is_checkpoint(source):
        return OpenedModel(
            *plan_model(nvlabs.read_config(source), layouts.nvlabs, source, dtype, nvlabs.canonical_name), folder
        )
    config = litgpt.read_config(folder)
    return OpenedModel(
        *plan_model(config, layouts.own, source, dtype), folder, chat_template=litgpt.prompt_template(folder)
    )
