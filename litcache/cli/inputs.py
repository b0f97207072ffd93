"""Prompts from standard input and from files."""

import os
import select
import stat
import sys
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, is_integer
from litcache.files import MAX_TEXT_BYTES, as_path, decode_text, parse_json, read_text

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
    lines = {f"{name}, line {n}": line for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    if not lines:
        raise LitCacheError(f"{name} has no prompts. Write one on each line.")
    first = text.lstrip()
    certain = suffix in (".json", ".jsonl", ".ndjson") or first.startswith(('{"', '["', '[{"', "[\n"))
    try:
        records = _json_records(text, lines, str(name))
        if certain or first.startswith(("{", "[")):
            prompts = [_prompt(record, place) for place, record in records.items()]
            if not prompts:
                raise LitCacheError(f"{name} has no prompts. Add some to the list.")
            return prompts
    except LitCacheError:
        if certain and suffix != ".txt":
            raise
    return list(lines.values())


def _read_stdin() -> str:
    return decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input")


def _json_records(text: str, lines: dict[str, str], name: str) -> dict[str, Any]:
    try:
        whole = parse_json(text, name)
    except LitCacheError as error:
        try:
            parse_json(next(iter(lines.values())), name)
        except LitCacheError:
            raise error from None
        return {place: parse_json(line, place) for place, line in lines.items()}
    if isinstance(whole, dict):
        whole = next((whole[key] for key in ("data", "prompts") if isinstance(whole.get(key), list)), whole)
    records = whole if isinstance(whole, list) and not _is_conversation(whole) else [whole]
    return {f"{name}, item {number}": record for number, record in enumerate(records, start=1)}


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def _prompt(record: Any, place: str) -> Any:
    prompt = record
    if isinstance(record, dict):
        fields = {key.strip().lower(): value for key, value in record.items()}
        prompt = next((fields[key] for key in _PROMPT_KEYS if fields.get(key) is not None), None)
        if isinstance(prompt, int | float) and not isinstance(prompt, bool):
            prompt = str(prompt)
        if isinstance(prompt, str) and fields.get("input"):
            prompt = f"{prompt}\n\n{fields['input']}"
        if isinstance(prompt, str) and fields.get("system"):
            prompt = [{"role": "system", "content": fields["system"]}, {"role": "user", "content": prompt}]
    if prompt and (
        isinstance(prompt, str)
        or (isinstance(prompt, list) and (_is_conversation(prompt) or all(map(is_integer, prompt))))
    ):
        return prompt
    raise LitCacheError(
        f"{place} has no prompt. Give text, a list of messages, or an object with {' or '.join(_PROMPT_KEYS)}."
    )
