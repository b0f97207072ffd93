"""`litcache export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from litcache.adapters.folder import adapter_given_as_model
from litcache.api import LLM
from litcache.checkpoint.hub import CONFIG_FILE
from litcache.checkpoint.save import OWN_MODEL_TYPE, check_vacant
from litcache.cli import shared
from litcache.cli.parser import Command
from litcache.devices import weight_dtype
from litcache.errors import LitCacheError
from litcache.files import as_path, read_json_object
from litcache.loading import LoadedModel


@dataclass
class ExportOptions:
    """Where and at what width to write.

    Args:
        out_dir: A new folder for the model.
        precision: 32-true, bf16-true or 16-true. Defaults to the model's own width, and to 32-true for a merge,
            since rounding erases small updates.
    """

    out_dir: Path | None = None
    precision: str | None = None


def main(argv: Sequence[str]) -> None:
    command = Command("export", "Merge a LoRA, or copy a full finetune, into a folder that transformers loads.", None)
    command.add("Output", ExportOptions)
    command.add("Model", LLM.load, only=("tokenizer_dir", "access_token", "adapter", "revision"))
    command.parse(argv)
    values = command.values
    if values["model"] is None or values["out_dir"] is None:
        raise LitCacheError(
            "Give the finetune and a new folder, as in `litcache export out/finetune --out_dir out/merged`."
        )
    folder = as_path(values["out_dir"])
    check_vacant(folder)

    model = values["model"]
    token = values["access_token"]
    revision = values["revision"]
    dtype = weight_dtype(values["precision"])
    if dtype is None and (values["adapter"] is not None or adapter_given_as_model(model, token, revision)):
        dtype = torch.float32
    loaded = LoadedModel.open(model, False, values["tokenizer_dir"], token, dtype, values["adapter"], revision)
    loaded.merge()
    loaded.save(folder)

    message = f"Saved in {folder}."
    if read_json_object(folder / CONFIG_FILE)["model_type"] == OWN_MODEL_TYPE:
        message += " transformers has no such architecture, so only litcache loads it."
    shared.report(message)
