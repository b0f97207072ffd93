"""What the folders of DFlash drafters and of MTP heads have in common. docs/formats.md describes them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from litcache.checkpoint.hub import CONFIG_FILE, DRAFT_VOCABULARY_FILE
from litcache.checkpoint.sources import SINGLE_FILE
from litcache.errors import LitCacheError, check_format_version
from litcache.files import read_json_object

_VOCABULARY_FORMAT = "litcache.draft_vocabulary"
_VOCABULARY_VERSION = 1


def drafter_files(
    config: Mapping[str, Any], tensors: dict[str, Tensor], vocabulary: Sequence[int] | None
) -> dict[str, bytes]:
    """The contents of a drafter's folder, by file name. The config comes last, since it marks the folder as whole."""
    files = {SINGLE_FILE: save(tensors, {"format": "pt"})}
    if vocabulary is not None:
        stored = {"format": _VOCABULARY_FORMAT, "version": _VOCABULARY_VERSION, "token_ids": list(vocabulary)}
        files[DRAFT_VOCABULARY_FILE] = (json.dumps(stored) + "\n").encode()
    files[CONFIG_FILE] = (json.dumps(config, indent=2) + "\n").encode()
    return files


def read_vocabulary(folder: Path, size: int) -> list[int] | None:
    """The token ids that the drafter may propose, or None if it may propose all."""
    path = folder / DRAFT_VOCABULARY_FILE
    if not path.exists():
        return None
    stored = read_json_object(path)
    check_format_version(path, "version", stored.get("version"), _VOCABULARY_VERSION)
    ids = stored.get("token_ids")
    if not isinstance(ids, list) or not ids or not all(type(token) is int and 0 <= token < size for token in ids):
        raise LitCacheError(f"In {path}, token_ids must list ids from 0 to {size - 1}. Repair it, or delete it.")
    return ids


def check_fits_target(folder: Path, name: str, trained_for: int, actual: int) -> None:
    """Refuses a drafter that was trained for a model in which the size called `name` is different."""
    if trained_for != actual:
        raise LitCacheError(
            f"{folder} drafts for a model whose {name} is {trained_for}, and this one's is {actual}. "
            "Choose a drafter for this model, or make one with `litcache train_draft`."
        )
