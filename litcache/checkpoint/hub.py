"""Finding a model's folder: on disk, in Hugging Face's cache, or by download."""

import contextlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from litcache.checkpoint.sources import INDEX_FILE, SINGLE_FILE, shard_names
from litcache.errors import LitCacheError, first_line
from litcache.files import as_path, read_json_object

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
DRAFT_VOCABULARY_FILE = "draft_vocabulary.json"
TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "tokenizer.json",
)

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


def locate(
    model: str | Path, token: str | None, weights: bool, check_config: Callable[[Path], object] | None = None
) -> Path:
    """A model that is in the cache is used without asking the network. `check_config` runs before large downloads."""
    path = as_path(model)
    if str(model) and path.exists():
        return path
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise LitCacheError(f"There is no folder {str(model)!r}. Give a model's folder, or its Hugging Face id.")

    from huggingface_hub import try_to_load_from_cache  # slow, and a folder does not need it

    try:
        cached = try_to_load_from_cache(model, CONFIG_FILE)
        if isinstance(cached, str) and _is_whole(Path(cached).parent, weights):
            return Path(cached).parent
        return _download(model, token, weights, check_config)
    except LitCacheError:
        raise
    except Exception as error:  # the hub's client raises those of whichever HTTP library it is built on
        raise LitCacheError(_explain(model, error)) from error


def locate_adapter(adapter: str | Path, token: str | None) -> Path:
    path = as_path(adapter)
    if str(adapter) and path.exists():
        return path
    if not isinstance(adapter, str) or not _HUB_ID.fullmatch(adapter):
        raise LitCacheError(f"There is no folder {str(adapter)!r}. Give an adapter's folder, or its Hugging Face id.")

    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(adapter, ADAPTER_CONFIG_FILE, token=token)).parent
        hf_hub_download(adapter, ADAPTER_WEIGHTS_FILE, token=token, revision=folder.name)
    except Exception as error:
        raise LitCacheError(_explain(adapter, error, f"{ADAPTER_CONFIG_FILE} with {ADAPTER_WEIGHTS_FILE}")) from error
    return folder


def is_dflash(raw: Mapping[str, Any]) -> bool:
    return "dflash_config" in raw or "num_target_layers" in raw or "DFlash" in str(raw.get("architectures"))


def _is_whole(folder: Path, weights: bool) -> bool:
    known = all((folder / name).exists() or _absence_mark(folder, name).exists() for name in TEXT_FILES)
    return known and (not weights or _has_weights(folder))


def _absence_mark(folder: Path, name: str) -> Path:
    """How the hub's cache remembers that a commit has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / name


def _status(error: BaseException) -> int | None:
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _has_weights(folder: Path) -> bool:
    if (folder / SINGLE_FILE).exists():
        return True
    return (folder / INDEX_FILE).exists() and all((folder / name).exists() for name in shard_names(folder / INDEX_FILE))


def _download(model: str, token: str | None, weights: bool, check_config: Callable[[Path], object] | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    folder = Path(hf_hub_download(model, CONFIG_FILE, token=token)).parent
    if check_config is not None:
        check_config(folder)

    def fetch(name: str) -> bool:
        try:
            hf_hub_download(model, name, token=token, revision=folder.name)  # the commit that the config came from
        except (EntryNotFoundError, LocalEntryNotFoundError) as error:
            if _status(error) != 404:
                raise
            with contextlib.suppress(OSError):  # a mirror's plain 404 makes the client leave no mark
                _absence_mark(folder, name).parent.mkdir(parents=True, exist_ok=True)
                _absence_mark(folder, name).touch()
            return False
        return True

    try:
        for name in TEXT_FILES:
            fetch(name)
    except LocalEntryNotFoundError:  # no network: make do with what another library has cached
        if _has_weights(folder) if weights else (folder / "tokenizer.json").exists():
            return folder
        raise
    if weights and is_dflash(read_json_object(folder / CONFIG_FILE)):
        fetch(DRAFT_VOCABULARY_FILE)
    if weights and not fetch(SINGLE_FILE):
        if not fetch(INDEX_FILE):
            raise LitCacheError(
                f"{model} has no safetensors weights, and pickles are not opened. Choose a model that has."
            )
        for name in shard_names(folder / INDEX_FILE):
            fetch(name)
    return folder


def _explain(model: str, error: BaseException, needed: str = CONFIG_FILE) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on huggingface.co, then set HF_TOKEN or pass access_token."
    if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
        return f"{model} has no {needed}, so it cannot be loaded. Check the name."
    if isinstance(error, ValueError) or _status(error) in (401, 403, 404):
        return (
            f"{model!r} is neither a folder nor a model that Hugging Face lets you read. "
            "Check the name; for a private model, set HF_TOKEN."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"{model!r} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set. Check the name, or unset it."
        )
    return (
        f"{model!r} is not a folder, and downloading it failed ({first_line(error)}). Check the name and the network."
    )
