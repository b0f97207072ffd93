"""A Hugging Face repository, as the hub's client reaches it and its cache holds it."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from litcache.errors import LitCacheError, first_line

NAME_PART = r"\w[\w.-]{0,95}"  # a pattern for an owner, a repository, a subfolder or a tag

_HUB_NAME = re.compile(rf"(?P<id>{NAME_PART}(/{NAME_PART})?)(?P<subfolder>(/{NAME_PART}){{0,8}})")
_ADDRESS = re.compile(  # as a browser or Ollama shows it
    rf"(https?://)?(huggingface|hf)\.co/(?P<id>{NAME_PART}/{NAME_PART})"
    r"(/(blob|resolve|tree)/[^/]+)?(?P<rest>[/:][^?]*)?(\?.*)?"
)
_REVISION = re.compile(r"\w[\w.+=@-]{0,127}(/\w[\w.+=@-]{0,127}){0,8}")


class Repository:
    """A folder of a Hugging Face repository. After the first file, all come from the same commit.

    The hub's client is imported inside the methods, since that is slow and a local folder does not need it.

    Args:
        name: The repository's id, which may be followed by a subfolder.
        expected: What the name should lead to, for messages.
    """

    def __init__(self, name: str | Path, token: str | None, revision: str | None, expected: str = "a model") -> None:
        refuse_address(name)
        parts = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
        is_mistyped_path = parts and parts["subfolder"] and os.path.isdir(Path(name).parts[0])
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


def refuse_address(name: str | Path) -> None:
    """Refuses the web address of a repository, and says which id to give instead."""
    if address := _ADDRESS.fullmatch(str(name)):
        plain = address["id"] + (address["rest"] or "").rstrip("/")
        raise LitCacheError(f"{name} is a web address. Give {plain} instead.")


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of the hub's client, if a server answered."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if response is not None:
            return int(response.status_code)
    return None
