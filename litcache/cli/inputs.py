"""Prompts from standard input and from files."""

import os
import select
import stat
import sys
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, is_integer
from litcache.files import MAX_TEXT_BYTES, as_path, decode_text, read_text
from litcache.text.records import JSON_SUFFIXES, json_records, looks_like_json

_PROMPT_KEYS = ("messages", "prompt", "instruction", "text")
_PATIENCE_SECONDS = 2


def read_file_or_stdin(name: str | Path) -> str:
    return _read_stdin() if name == "-" else read_text(as_path(name))


def piped_text(required: bool) -> str:
    """What is piped in, if anything. Some launchers leave a socket open, which is waited for only if `required`."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return ""
    if stat.S_ISCHR(mode):
        return ""
    optional = stat.S_ISSOCK(mode) and not required
    if os.name == "posix" and not select.select([sys.stdin], [], [], 0 if optional else _PATIENCE_SECONDS)[0]:
        if optional:
            return ""
        print("litcache: Waiting for piped text. If there is none, add </dev/null.", file=sys.stderr)
    return _read_stdin()


def read_prompts(name: str | Path) -> list[Any]:
    """One prompt a line, a JSON list, or JSON lines: the content decides, and a JSON suffix rules out the first."""
    suffix, text = Path(name).suffix.lower(), read_file_or_stdin(name)
    if suffix in (".csv", ".tsv", ".xlsx"):
        raise LitCacheError(f"{name} is a table. Save the column of prompts as a text file, one a line.")
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines:
        raise LitCacheError(f"{name} has no prompts. Write one on each line.")
    certain = suffix in JSON_SUFFIXES or looks_like_json(text)
    try:
        prompts = [_prompt(record, place) for place, record in json_records(text, str(name), _is_one_prompt).items()]
    except LitCacheError:
        if certain:
            raise
        return lines
    if not prompts:
        raise LitCacheError(f"{name} has no prompts. Add some to the list.")
    return lines if suffix == ".txt" and not certain else prompts


def _read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input")


def _is_one_prompt(value: list[Any]) -> bool:
    """A conversation, or token ids."""
    conversation = all(isinstance(item, dict) and "role" in item for item in value)
    return bool(value) and (conversation or all(map(is_integer, value)))


def _prompt(record: Any, place: str) -> Any:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    prompt = next((fields[key] for key in _PROMPT_KEYS if fields.get(key) is not None), record)
    if fields and isinstance(prompt, int | float) and not isinstance(prompt, bool):
        prompt = str(prompt)
    if not (_is_one_prompt(prompt) if isinstance(prompt, list) else isinstance(prompt, str) and prompt):
        keys = " or ".join(_PROMPT_KEYS)
        raise LitCacheError(f"{place} has no prompt. Give text, a list of messages, or an object with {keys}.")
    if isinstance(prompt, str) and fields.get("input"):
        prompt = f"{prompt}\n\n{fields['input']}"
    if not fields.get("system"):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": fields["system"]}, *messages]
