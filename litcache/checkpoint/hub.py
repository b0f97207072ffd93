"""Finding the folder of a model or an adapter: on disk, in Hugging Face's cache, or by download."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from litcache.checkpoint.gguf.choosing import choices, models_among, with_tag
from litcache.checkpoint.gguf.files import part_names
from litcache.checkpoint.gguf.header import SUFFIX
from litcache.checkpoint.sources import INDEX_FILE, SINGLE_FILE, shard_names
from litcache.errors import LitCacheError, first_line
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

_WORD = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(rf"(?P<id>{_WORD}(/{_WORD})?)(?P<subfolder>(/{_WORD}){{0,8}})")
_GGUF_TAG = re.compile(rf"(?P<repository>{_WORD}(/{_WORD}){{1,9}}):(?P<tag>{_WORD})")
_ADDRESS = re.compile(  # as a browser or Ollama shows it
    rf"(https?://)?(huggingface|hf)\.co/(?P<id>{_WORD}/{_WORD})(/(blob|resolve|tree)/[^/]+)?(?P<rest>[/:][^?]*)?(\?.*)?"
)
_REVISION = re.compile(r"\w[\w.+=@-]{0,127}(/\w[\w.+=@-]{0,127}){0,8}")


def locate(
    model: str | Path,
    token: str | None,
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
        revision: A branch, tag or commit of the repository. A path has none, and passes it over.
    """
    if is_on_disk(model):
        return as_path(model)
    if _names_gguf(model):
        return _locate_gguf(str(model), token, revision)
    repository = _Repository(model, token, revision, "a model")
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
    repository = _Repository(adapter, token, None, "an adapter")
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
    repository = _Repository(model, token, revision, "a model")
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


class _Repository:
    """A folder of a Hugging Face repository. After the first file, all come from the same commit.

    The hub's client is imported inside the methods, since that is slow and a local folder does not need it.
    """

    def __init__(self, name: str | Path, token: str | None, revision: str | None, expected: str) -> None:
        _refuse_address(name)
        parts = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
        is_mistyped_path = parts and parts["subfolder"] and Path(Path(name).parts[0]).is_dir()
        if not parts or is_mistyped_path:
            raise LitCacheError(f"There is no folder {str(name)!r}. Give {expected}'s folder, or its Hugging Face id.")
        if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
            raise LitCacheError(f"revision must name a branch, a tag or a commit, not {str(revision)[:60]!r}.")
        self.name = str(name)
        self._id = parts["id"]
        self._subfolder = parts["subfolder"].split("/")[1:]
        self._token = token
        self._revision = revision
        self._snapshot: Path | None = None  # the cache's folder for the commit, once that is known
        self._last_absence: BaseException | None = None

    def cached_folder(self, file: str) -> Path | None:
        """The folder in the cache, if it has this file."""
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self._id, self._full_name(file), revision=self._revision)
        return _folder_of(Path(path), file) if isinstance(path, str) else None

    def cached_files(self) -> list[str]:
        """The names of the folder's files that are in the cache."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            snapshot = snapshot_download(self._id, revision=self._revision, local_files_only=True, ignore_patterns="*")
        except LocalEntryNotFoundError:
            return []
        folder = Path(str(snapshot), *self._subfolder)
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]

    def files(self) -> list[str]:
        """The names of the folder's files, and of those in its subfolders, as the hub lists them."""
        from huggingface_hub import HfApi

        names = HfApi().list_repo_files(self._id, revision=self._revision, token=self._token)
        prefix = self._full_name("")
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def knows(self, folder: Path, files: Sequence[str]) -> bool:
        """Whether each of the files is either in this cached folder or known not to exist."""
        snapshot = self._snapshot_of(folder)
        return all((folder / file).exists() or self._absence_mark(snapshot, file).exists() for file in files)

    def fetch(self, file: str) -> Path | None:
        """Downloads a file unless it is cached. Returns its folder, or None if the repository has no such file."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        revision = self._snapshot.name if self._snapshot else self._revision
        try:
            path = Path(hf_hub_download(self._id, self._full_name(file), token=self._token, revision=revision))
        except (EntryNotFoundError, LocalEntryNotFoundError) as error:
            if _status(error) != 404:
                raise
            self._last_absence = error
            if self._snapshot:  # a mirror's plain 404 makes the client leave no mark
                mark = self._absence_mark(self._snapshot, file)
                with contextlib.suppress(OSError):
                    mark.parent.mkdir(parents=True, exist_ok=True)
                    mark.touch()
            return None
        folder = _folder_of(path, file)
        self._snapshot = self._snapshot or self._snapshot_of(folder)
        return folder

    def fetch_text_files(self) -> None:
        for file in TEXT_FILES:
            self.fetch(file)

    def lacks(self, file: str) -> LitCacheError:
        """The error for a file that `fetch` did not find."""
        from huggingface_hub.errors import LocalEntryNotFoundError

        # A mirror gives the same plain 404 for a missing file and for a missing repository.
        if self._snapshot is None and isinstance(self._last_absence, LocalEntryNotFoundError):
            return LitCacheError(self._explain(self._last_absence))
        return LitCacheError(f"{self.name} has no {file}, so it cannot be loaded. Check the name.")

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns the client's errors, which are those of whichever HTTP library it is built on, into ours."""
        try:
            yield
        except (LitCacheError, Warning):
            raise
        except Exception as error:
            raise LitCacheError(self._explain(error)) from error

    def _full_name(self, file: str) -> str:
        return "/".join([*self._subfolder, file])

    def _snapshot_of(self, folder: Path) -> Path:
        return Path(*folder.parts[: len(folder.parts) - len(self._subfolder)])

    def _absence_mark(self, snapshot: Path, file: str) -> Path:
        """The empty file by which the hub's cache remembers that a commit has no such file."""
        return snapshot.parents[1] / ".no_exist" / snapshot.name / self._full_name(file)

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN or pass access_token."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._id} has no revision {self._revision!r}. Give one of its branches, tags or commits."
        wanted = repr(self.name) if self._revision is None else f"{self.name!r} at revision {self._revision!r}"
        if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
            return (
                f"{wanted} is neither a folder nor a model that Hugging Face lets you read. "
                "Check the name; for a private model, set HF_TOKEN."
            )
        if constants.HF_HUB_OFFLINE:
            return f"{wanted} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set. Unset it to download."
        reason = first_line(error.__cause__ or error)
        return f"{wanted} is not a folder, and downloading it failed ({reason}). Check the network and the name."


def _folder_of(path: Path, file: str) -> Path:
    """The folder in which `path` has the name `file`, which may begin with subfolders."""
    return path.parents[len(Path(file).parts) - 1]


def _refuse_address(name: str | Path) -> None:
    if address := _ADDRESS.fullmatch(str(name)):
        plain = address["id"] + (address["rest"] or "").rstrip("/")
        raise LitCacheError(f"{name} is a web address. Give {plain} instead.")


def _names_gguf(name: str | Path) -> bool:
    return bool(_GGUF_TAG.fullmatch(str(name))) or str(name).lower().endswith(SUFFIX)


def _locate_gguf(name: str, token: str | None, revision: str | None) -> Path:
    """Downloads only the file that is named, or its parts. Gives the path of the first."""
    _refuse_address(name)
    tagged = _GGUF_TAG.fullmatch(name)
    folder_name, _, file = name.rpartition("/")
    if not tagged and (not re.fullmatch(rf"{_WORD}(/{_WORD})+", folder_name) or Path(name.split("/")[0]).is_dir()):
        raise LitCacheError(
            f"There is no file {name!r}. Give a GGUF file's path, or an id with a tag, as in org/repo:Q4_K_M."
        )
    repository = _Repository(tagged["repository"] if tagged else folder_name, token, revision, "a model")
    with repository.explaining_errors():
        parts = part_names(_tagged_file(repository, tagged["tag"]) if tagged else file)
        folders = [repository.cached_folder(part) for part in parts]
        if not all(folders):
            folders = [repository.fetch(part) for part in parts]
        if folders[0] is None or not all(folders):
            raise repository.lacks(parts[folders.index(None)])
        return folders[0] / parts[0]


def _tagged_file(repository: _Repository, tag: str) -> str:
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


def _refuse_if_gguf(repository: _Repository) -> None:
    """Points to the tags of a repository of GGUF files, which was named without one."""
    try:
        models = models_among(repository.files())
    except Exception:  # a mirror may not list files, and the caller has an error of its own
        return
    if models:
        raise LitCacheError(
            f"{repository.name} has GGUF files. Give {repository.name}:TAG, with one of: {choices(models)}."
        )


def _download_model(repository: _Repository, weights: bool, check_config: Callable[[Path], object] | None) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError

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
    try:
        repository.fetch_text_files()
    except LocalEntryNotFoundError:  # no network: make do with what another library has cached
        is_usable = has_weights(folder) if weights else (folder / "tokenizer.json").exists()
        if is_usable:
            return folder
        raise
    if not weights:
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


def _download_adapter(repository: _Repository) -> Path | None:
    """The folder may turn out to have no weights: some merged models still carry an adapter's config."""
    from huggingface_hub.errors import LocalEntryNotFoundError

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
    try:
        repository.fetch_text_files()
    except LocalEntryNotFoundError:  # no network: make do with what another library has cached
        if has_adapter_weights(folder):
            return folder
        raise
    if not repository.fetch(ADAPTER_WEIGHTS_FILE):
        repository.fetch(ADAPTER_TORCH_FILE)
    return folder


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the hub's client, if a server answered."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if response is not None:
            return int(response.status_code)
    return None
