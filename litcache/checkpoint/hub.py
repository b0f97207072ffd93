"""Finding the folder of a model or an adapter: on disk, in Hugging Face's cache, or by download."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from litcache.checkpoint.gguf.choosing import choices, models_among, with_tag
from litcache.checkpoint.gguf.files import part_names
from litcache.checkpoint.gguf.header import SUFFIX
from litcache.checkpoint.repository import NAME_PART, Repository, refuse_address
from litcache.checkpoint.sources import INDEX_FILE, SINGLE_FILE, shard_names
from litcache.errors import LitCacheError
from litcache.files import as_path, read_json_object

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_TORCH_FILE = "adapter_model.bin"
DRAFT_VOCABULARY_FILE = "draft_vocabulary.json"
MTP_MODEL_TYPE = "litcache_mtp"
TRAINING_STATE_FILE = "training_state.safetensors"
TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "added_tokens.json",
    "generation_config.json",
    "tokenizer.json",
)

_GGUF_TAG = re.compile(rf"(?P<repository>{NAME_PART}(/{NAME_PART}){{1,9}}):(?P<tag>{NAME_PART})")


def locate(
    model: str | Path,
    token: str | None,
    *,
    weights: bool,
    check_config: Callable[[Path], object] | None = None,
    revision: str | None = None,
) -> Path:
    """Gives the path of a model, and downloads what is missing. What is whole in the cache needs no network.

    Args:
        model: A path, or a Hugging Face id, which may be followed by a subfolder. For a GGUF file, it is followed by
            the file's name, or by a colon and a tag such as Q4_K_M, and the result is that file's path.
        token: For a gated or private repository.
        weights: Whether the weights are needed, or only the config and the tokenizer.
        check_config: Is called on the folder before anything large is downloaded.
        revision: A branch, tag or commit of the repository. It is not used for a path.
    """
    if is_on_disk(model):
        return as_path(model)
    if _names_gguf(model):
        return _locate_gguf(str(model), token, revision)
    repository = Repository(model, token, revision)
    with repository.explaining_errors():
        folder = repository.cached_folder(CONFIG_FILE)
        if folder and repository.knows(folder, TEXT_FILES) and (has_weights(folder) or not weights):
            return folder
        return _download_model(repository, weights, check_config)


def locate_adapter(adapter: str | Path, token: str | None) -> Path:
    """Gives the path of an adapter, with its tokenizer and template, as `locate` does for a model."""
    if _names_gguf(adapter) and not (is_on_disk(adapter) and as_path(adapter).is_dir()):
        raise LitCacheError(f"{adapter} names a GGUF file, which cannot be an adapter. Give the LoRA's PEFT folder.")
    if is_on_disk(adapter):
        return as_path(adapter)
    repository = Repository(adapter, token, revision=None, expected="an adapter")
    with repository.explaining_errors():
        folder = _download_adapter(repository)
        if folder is None:
            raise repository.lacks(ADAPTER_CONFIG_FILE)
        return folder


def locate_tokenizer(name: str | Path, token: str | None) -> Path:
    """Gives the folder that a `tokenizer_dir` names."""
    names_file = as_path(name).is_file() if is_on_disk(name) else _names_gguf(name)
    if names_file:
        raise LitCacheError(
            f"tokenizer_dir names the file {name}. Give a folder or a Hugging Face id that has a tokenizer.json, "
            "such as that of the original model."
        )
    return locate(name, token, weights=False)


def download_if_adapter(model: str | Path, token: str | None, revision: str | None) -> Path | None:
    """Gives the folder of the adapter that a Hugging Face repository holds, or None if it holds none."""
    if _names_gguf(model):
        return None
    repository = Repository(model, token, revision)
    with repository.explaining_errors():
        if repository.cached_folder(CONFIG_FILE) and not repository.cached_folder(ADAPTER_CONFIG_FILE):
            return None  # an adapter is looked for before a model is downloaded, so it would be in the cache
        return _download_adapter(repository)


def is_on_disk(name: str | Path) -> bool:
    """Whether the name is that of a file or folder here. Such a name is never taken for a Hugging Face id."""
    return isinstance(name, str | os.PathLike) and os.path.exists(os.path.expanduser(name))


def is_mtp_head(raw: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a head from `train_draft`."""
    return raw.get("model_type") == MTP_MODEL_TYPE


def is_dflash(raw: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of a DFlash drafter."""
    return "dflash_config" in raw or "num_target_layers" in raw or "DFlash" in str(raw.get("architectures"))


def has_weights(folder: Path) -> bool:
    """Whether the folder has all of a model's safetensors files."""
    if (folder / SINGLE_FILE).exists():
        return True
    if not (folder / INDEX_FILE).exists():
        return False
    return all((folder / name).exists() for name in shard_names(folder / INDEX_FILE))


def has_adapter_weights(folder: Path) -> bool:
    return (folder / ADAPTER_WEIGHTS_FILE).is_file() or (folder / ADAPTER_TORCH_FILE).is_file()


def _names_gguf(name: str | Path) -> bool:
    return bool(_GGUF_TAG.fullmatch(str(name))) or str(name).lower().endswith(SUFFIX)


def _locate_gguf(name: str, token: str | None, revision: str | None) -> Path:
    """Downloads only the file that is named, or its parts. Gives the path of the first."""
    refuse_address(name)
    tagged = _GGUF_TAG.fullmatch(name)
    folder_name, _, file = name.rpartition("/")
    is_hub_file = re.fullmatch(rf"{NAME_PART}(/{NAME_PART})+", folder_name) and not os.path.isdir(name.split("/")[0])
    if not tagged and not is_hub_file:
        raise LitCacheError(
            f"There is no file {name!r}. Give a GGUF file's path, or an id with a tag, as in org/repo:Q4_K_M."
        )
    repository = Repository(tagged["repository"] if tagged else folder_name, token, revision)
    with repository.explaining_errors():
        parts = part_names(_tagged_file(repository, tagged["tag"]) if tagged else file)
        folders = [repository.cached_folder(part) for part in parts]
        if not all(folders):
            folders = [repository.fetch(part) for part in parts]
        if folders[0] is None or not all(folders):
            raise repository.lacks(parts[folders.index(None)])
        return folders[0] / parts[0]


def _tagged_file(repository: Repository, tag: str) -> str:
    """The name of the one GGUF file with this tag. If the cache has it, the hub is not asked."""
    found = with_tag(models_among(repository.cached_files()), tag)
    if len(found) == 1:
        return found[0]
    models = models_among(repository.files())
    found = with_tag(models, tag)
    if not models:
        raise LitCacheError(f"{repository.name} has no GGUF files. Leave out :{tag}, or choose a repository that has.")
    if not found:
        raise LitCacheError(f"{repository.name} has no GGUF file with the tag {tag}. It has: {choices(models)}.")
    if len(found) > 1:
        raise LitCacheError(
            f"{repository.name} has {len(found)} GGUF files with the tag {tag}. "
            f"Give the name of one, such as {repository.name}/{found[0]}."
        )
    return found[0]


def _refuse_if_gguf(repository: Repository) -> None:
    """Points to the tags of a repository of GGUF files, which was named without one."""
    try:
        models = models_among(repository.files())
    except Exception:  # a mirror may not list files, and the caller has an error of its own
        return
    if models:
        raise LitCacheError(
            f"{repository.name} has GGUF files. Give {repository.name}:TAG, with one of: {choices(models)}."
        )


def _download_model(repository: Repository, weights: bool, check_config: Callable[[Path], object] | None) -> Path:
    """Downloads the small files first, so that a model that cannot be run is refused before its weights come."""
    folder = repository.fetch(CONFIG_FILE)
    if folder is None:
        _refuse_if_gguf(repository)
        raise repository.lacks(CONFIG_FILE)
    if check_config is not None:
        try:
            check_config(folder)
        except LitCacheError:
            _refuse_if_gguf(repository)  # many have a config.json with only a model_type
            raise
    is_usable = has_weights(folder) if weights else (folder / "tokenizer.json").exists()
    is_online = _fetch_text_files(repository, can_do_without=is_usable)
    if not is_online or not weights:
        return folder

    raw = read_json_object(folder / CONFIG_FILE)
    if is_dflash(raw) or is_mtp_head(raw):
        repository.fetch(DRAFT_VOCABULARY_FILE)
    if repository.fetch(SINGLE_FILE):
        return folder
    if not repository.fetch(INDEX_FILE):
        _refuse_if_gguf(repository)
        raise LitCacheError(
            f"{repository.name} has no safetensors weights, and pickles are not opened. Choose a model that has."
        )
    for shard in shard_names(folder / INDEX_FILE):
        repository.fetch(shard)
    return folder


def _download_adapter(repository: Repository) -> Path | None:
    """Downloads an adapter. Its folder may have no weights, since some merged models keep an adapter's config."""
    folder = repository.cached_folder(ADAPTER_CONFIG_FILE)
    if folder is not None:
        knows_weights = has_adapter_weights(folder) or repository.knows(
            folder, (ADAPTER_WEIGHTS_FILE, ADAPTER_TORCH_FILE)
        )
        if knows_weights and repository.knows(folder, TEXT_FILES):
            return folder
    folder = repository.fetch(ADAPTER_CONFIG_FILE)
    if folder is None:
        return None
    is_online = _fetch_text_files(repository, can_do_without=has_adapter_weights(folder))
    if is_online and not repository.fetch(ADAPTER_WEIGHTS_FILE):
        repository.fetch(ADAPTER_TORCH_FILE)
    return folder


def _fetch_text_files(repository: Repository, *, can_do_without: bool) -> bool:
    """Downloads the tokenizer and its templates, and returns whether the hub could be reached.

    With `can_do_without`, a missing network is no error: what another library has cached is then used.
    """
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        for file in TEXT_FILES:
            repository.fetch(file)
    except LocalEntryNotFoundError:
        if can_do_without:
            return False
        raise
    return True
