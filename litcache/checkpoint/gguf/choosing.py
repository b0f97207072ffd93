"""Which of the GGUF files in a folder or a repository is meant."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from litcache.checkpoint.gguf.files import part_names
from litcache.checkpoint.gguf.header import SUFFIX, is_gguf
from litcache.errors import LitCacheError

_NO_MODEL = re.compile(r"mmproj|^mtp-|imatrix\.gguf$", re.IGNORECASE)  # what lies beside a model's files
_QUANTISATION = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE)
_ENDING = re.compile(rf"([-.]{_QUANTISATION.pattern})?(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
_OTHER_CHECKPOINTS = ("*.safetensors", "*.pth")
_MOST_LISTED = 30


def gguf_in(path: Path) -> Path | None:
    """The GGUF file that a path stands for: itself, or the one model in a folder that has no other checkpoint."""
    if not path.is_dir():
        return path if is_gguf(path) else None
    if any(any(path.glob(pattern)) for pattern in _OTHER_CHECKPOINTS):
        return None
    found = models_among(file.name for file in path.glob("*") if file.is_file())
    if len(found) > 1:
        raise LitCacheError(f"{path} has {len(found)} GGUF models. Give the path of one, such as {path / found[0]}.")
    return path / found[0] if found else None


def models_among(names: Iterable[str]) -> list[str]:
    """The GGUF files that are models. One that is split has the name of its first part."""
    files = (name for name in names if name.lower().endswith(SUFFIX))
    return sorted({part_names(name)[0] for name in files if not _NO_MODEL.search(PurePosixPath(name).name)})


def with_tag(models: Iterable[str], tag: str) -> list[str]:
    """The models whose name has the tag as a word. Q4_K is not Q4_K_M, nor is Q4_K_M Unsloth's UD-Q4_K_M."""
    word = re.compile(rf"(?<![a-z0-9])(?<!UD-){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return [name for name in models if word.search(PurePosixPath(name).name)]


def without_ending(name: str) -> str:
    """The model's name in a file's, which may end with its type and its part, as in -Q4_K_M-00001-of-00002.gguf."""
    return _ENDING.sub("", name)


def choices(models: Iterable[str]) -> str:
    """The tags of these models, for a message. A file whose name has none is given by its name."""
    tags = {match[0] if (match := _QUANTISATION.search(PurePosixPath(name).name)) else name for name in models}
    return ", ".join(sorted(tags)[:_MOST_LISTED])
