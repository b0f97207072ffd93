"""From a path to text."""

import math
import os
import warnings
from pathlib import Path

import charset_normalizer

from litcache.errors import LitCacheError, first_line

MAX_TEXT_BYTES = 256 * 2**20

_WINDOWS = "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", _WINDOWS]  # in order of preference; with more, short files are misread
# charset_normalizer's measure of nonsense. Western text is mostly under 0.4, and other scripts read as it over 0.8.
_MAX_CHAOS = 0.5
_MIN_JUDGED_BYTES = 16  # in less, one sign decides that measure: it is 1.0 for "£5"
_REMEDY = "Save it as UTF-8; or, for prompts and data, name its encoding, as in --encoding gbk."


def as_path(path: str | os.PathLike[str]) -> Path:
    """A path that a user gave, with ~ expanded. It need not exist, but it must be possible to ask whether it does."""
    if not isinstance(path, str | os.PathLike):
        raise LitCacheError(f"Expected a path, not {path!r}.")
    expanded = Path(os.path.expanduser(path))
    try:
        expanded.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:  # it is too long, has a NUL, or lies in a folder that is closed to us
        reason = getattr(error, "strerror", None) or first_line(error)
        raise LitCacheError(f"Cannot use the path {str(path)[:200]!r}: {reason}. Give another.") from error
    return expanded


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file's text, as `decode_text` gives it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise LitCacheError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return decode_text(data, str(path), encoding)


def decode_text(data: bytes, source: str, encoding: str | None = None) -> str:
    """The text in `encoding`, or else in UTF-8, UTF-16, UTF-32 or Windows-1252. Line ends become \\n."""
    if len(data) > MAX_TEXT_BYTES:
        raise LitCacheError(f"{source} is larger than {MAX_TEXT_BYTES // 2**20} MiB. Split it.")
    text = _recognised(data, source) if encoding is None else _decoded_as(data, source, encoding)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _recognised(data: bytes, source: str) -> str:
    """The text in the first of `_ENCODINGS` that fits."""
    # The library's own threshold and ranking would take valid UTF-8 such as {"price": "5€"} for Windows-1252.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    max_chaos = _MAX_CHAOS if len(data) >= _MIN_JUDGED_BYTES else math.inf
    if match is None or (match.encoding == _WINDOWS and match.chaos > max_chaos):
        raise LitCacheError(f"{source} is not text in an encoding that can be recognised. {_REMEDY}")
    if "\0" in str(match):
        raise LitCacheError(f"{source} is not text, or is UTF-16 with no byte order mark: it has a NUL. {_REMEDY}")
    if match.encoding == _WINDOWS:
        warnings.warn(f"{source} is not Unicode, and is read as Windows-1252. {_REMEDY}", stacklevel=2)
    return str(match)


def _decoded_as(data: bytes, source: str, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise LitCacheError(f"There is no encoding {encoding!r}. Give one such as utf-8, gbk or cp1251.") from None
    except ValueError as error:
        raise LitCacheError(f"{source} is not in {encoding} ({first_line(error)}). Give another --encoding.") from error
