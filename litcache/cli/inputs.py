"""Prompts from standard input and from files."""

import os
import select
import stat
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, is_integer
from litcache.files import MAX_TEXT_BYTES, as_path, decode_text, read_text
from litcache.files.records import JSON_SUFFIXES, field_name, is_missing, json_records, looks_like_json
from litcache.text.messages import is_conversation

_PROMPT_FIELDS = ("messages", "prompt", "instruction", "text", "conversations")
_UNUSED_FIELDS = ("context", "history", "sys_prompt", "system_prompt", "tools")  # which look as if they were used
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_PATIENCE_SECONDS = 2


def read_file_or_stdin(name: str | Path, encoding: str | None = None) -> str:
    """The text of a file, or of standard input if the name is -."""
    return _read_stdin(encoding) if name == "-" else read_text(as_path(name), encoding)


def piped_text(required: bool, encoding: str | None = None) -> str:
    """What is piped in, if anything. Some launchers leave a socket open, which is waited for only if `required`."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return ""
    if stat.S_ISCHR(mode):  # a terminal, or /dev/null
        return ""
    if stat.S_ISSOCK(mode) and not required and not _has_input_within(0):
        return ""
    if not _has_input_within(_PATIENCE_SECONDS):
        print("litcache: Waiting for piped text. If there is none, add </dev/null.", file=sys.stderr)
    return _read_stdin(encoding)


def read_prompts(name: str | Path, encoding: str | None = None) -> list[Any]:
    """Reads one prompt a line, a JSON list, or JSON lines. The content decides, unless the suffix says JSON."""
    suffix = Path(name).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise LitCacheError(f"{name} is a table. Save the column of prompts as a text file, one a line.")
    text = read_file_or_stdin(name, encoding)
    if not text.strip():
        raise LitCacheError(f"{name} has no prompts. Write one on each line.")

    if suffix in JSON_SUFFIXES or looks_like_json(text) or text.strip() == "[]":
        return _json_prompts(text, str(name))
    if suffix != ".txt":
        with suppress(LitCacheError):
            return _json_prompts(text, str(name))  # such as lines of quoted strings
    return [line for line in text.split("\n") if line.strip()]


def _has_input_within(seconds: float) -> bool:
    """Whether standard input can be read by then. Only POSIX can ask this of a pipe; elsewhere, reading waits."""
    if os.name != "posix":
        return True
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def _read_stdin(encoding: str | None) -> str:
    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input", encoding)


def _json_prompts(text: str, name: str) -> list[Any]:
    prompts = []
    unused: set[str] = set()
    for place, record in json_records(text, name, _is_one_prompt).items():
        fields = _filled_fields(record)
        prompts.append(_from_fields(fields, place) if fields else _checked(record, place))
        unused |= fields.keys() & _UNUSED_FIELDS
    if not prompts:
        raise LitCacheError(f"{name} has no prompts. Add some to the list.")
    if unused:
        names = ", ".join(map(repr, sorted(unused)))
        warnings.warn(f"The model does not see {names} of {name}. Use input, system or messages.", stacklevel=2)
    return prompts


def _is_one_prompt(value: list[Any]) -> bool:
    """Whether this list is a conversation or token ids, rather than several prompts."""
    return is_conversation(value) or (bool(value) and all(map(is_integer, value)))


def _filled_fields(record: Any) -> dict[str, Any]:
    """The fields of an object that are not blank, under their usual names."""
    if not isinstance(record, dict):
        return {}
    return {field_name(name): value for name, value in record.items() if not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return is_missing(value) or value in ("", [], {})


def _from_fields(fields: dict[str, Any], place: str) -> Any:
    prompt = next((fields[name] for name in _PROMPT_FIELDS if name in fields), None)
    if isinstance(prompt, int | float) and not isinstance(prompt, bool):
        prompt = str(prompt)
    prompt = _checked(prompt, place)
    if isinstance(prompt, str) and "input" in fields:
        prompt = f"{prompt}\n\n{fields['input']}"
    if "system" not in fields:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": fields["system"]}, *messages]


def _checked(prompt: Any, place: str) -> Any:
    if (isinstance(prompt, str) and prompt) or (isinstance(prompt, list) and _is_one_prompt(prompt)):
        return prompt
    names = " or ".join(_PROMPT_FIELDS)
    raise LitCacheError(f"{place} has no prompt. Give text, a list of messages, or an object with {names}.")
