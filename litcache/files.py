"""Reading text and JSON as people save them, and writing files atomically."""

import codecs
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, first_line

MAX_TEXT_BYTES = 256 * 2**20
MAX_YAML_CHARACTERS = 2**20
MAX_NESTING = 64

_EXPONENT_FORM = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise LitCacheError(f"Expected a path, not {path!r}.")
    return Path(os.path.expanduser(path))


def decode_text(data: bytes, source: str, encoding: str | None = None) -> str:
    """The text in `encoding`, or else in UTF-8, UTF-16, UTF-32 or Windows-1252. Line ends become \\n."""
    if len(data) > MAX_TEXT_BYTES:
        raise LitCacheError(f"{source} is larger than {MAX_TEXT_BYTES // 2**20} MiB. Split it.")
    if encoding is not None:
        return _decode_as(data, source, encoding).replace("\r\n", "\n").replace("\r", "\n")
    marked = [encoding for mark, encoding in _BYTE_ORDER_MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise LitCacheError(f"{source} is not text in an encoding that can be recognised. Save it as UTF-8.")


def _decode_as(data: bytes, source: str, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise LitCacheError(f"There is no encoding {encoding!r}. Give one such as utf-8, gbk or cp1251.") from None
    except UnicodeError as error:
        raise LitCacheError(f"{source} is not in {encoding} ({first_line(error)}). Give another --encoding.") from error


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_TEXT_BYTES + 1), str(path), encoding)
    except OSError as error:
        raise LitCacheError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _too_deep(source: str) -> LitCacheError:
    return LitCacheError(f"{source} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def check_nesting(value: object, source: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return
        level = [child for item in containers.values() for child in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(source)


def plain_data(value: Any, source: str) -> Any:
    """A copy made only of what JSON has, so that a template is handed no object whose methods it could call."""
    check_nesting(value, source)
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise LitCacheError(f"{source} must be plain data, as in JSON: {first_line(error)}.") from error


def parse_json(text: str, source: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(source) from None
    except ValueError as error:
        raise LitCacheError(f"{source} is not valid JSON ({first_line(error)}). Repair or replace it.") from error
    check_nesting(value, source)
    return value


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    value = parse_json(read_text(path), str(path))
    if not isinstance(value, dict):
        raise LitCacheError(f"{path} must hold a JSON object, not {type(value).__name__}. Repair or replace it.")
    return value


def parse_yaml(text: str, source: str, *, as_text: bool = False) -> Any:
    """Plain data only. With `as_text`, every scalar stays the string that was written."""
    import yaml  # only some commands need it

    class Loader(yaml.SafeLoader):
        pass

    # PyYAML follows YAML 1.1, in which 2e-5 is a string.
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, list("-+.0123456789"))
    if len(text) > MAX_YAML_CHARACTERS:
        raise LitCacheError(f"{source} is longer than {MAX_YAML_CHARACTERS} characters. Check the path.")
    try:
        value = yaml.load(text, yaml.BaseLoader if as_text else Loader)
    except RecursionError:
        raise _too_deep(source) from None
    except (yaml.YAMLError, ValueError) as error:
        raise LitCacheError(f"{source} is not valid YAML ({' '.join(str(error).split())[:200]}). Repair it.") from error
    check_nesting(value, source)
    return value


def read_yaml_mapping(path: Path, *, as_text: bool = False) -> dict[str, Any]:
    value = parse_yaml(read_text(path), str(path), as_text=as_text)
    if not isinstance(value, dict | None):
        raise LitCacheError(f"{path} must hold lines of the form 'name: value'. Check the path.")
    return value or {}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path for a file or a folder, which takes the place of `path` only once it is whole and on disk."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        for written in filter(Path.is_file, temporary.rglob("*")) if temporary.is_dir() else [temporary]:
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise LitCacheError(f"Cannot write {path}: {reason}. Choose another path, or make room.") from error
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        elif temporary.exists():
            temporary.unlink()


@contextmanager
def staging(folder: Path, last: Collection[str]) -> Iterator[Path]:
    """Yields a path for a folder, whose files then move into `folder` one by one, and those named `last` last."""
    temporary = folder / f".{secrets.token_hex(4)}.tmp"
    try:
        yield temporary
        files = sorted(filter(Path.is_file, temporary.rglob("*")), key=lambda x: (x.name in last, -len(x.parts)))
        for file in files:
            target = folder / file.relative_to(temporary)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
