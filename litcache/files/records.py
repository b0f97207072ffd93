"""The records of JSON files as people save them, each under the place where it was found. See also tables.py."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any

from litcache.errors import LitCacheError
from litcache.files.structured import parse_json

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*[{"])')
_LIST_START = re.compile(r"\s*\[")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_WRAPPERS = ("data", "prompts", "train", "rows", "examples", "records", "items")
_SEPARATOR = re.compile(r"[\s,]*")


def looks_like_json(text: str) -> bool:
    """Whether it begins as only JSON does. A line such as `[INST] hi` or `"Why?" she asked` is text."""
    return _JSON_START.match(text) is not None


def field_name(name: str) -> str:
    """The name of a field or a column, without regard to case or stray spaces."""
    return " ".join(name.split()).casefold()


def is_missing(value: Any) -> bool:
    """Whether a field holds no value at all: it is null, or NaN, which is how pandas writes a gap."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def json_records(text: str, name: str, is_one: Callable[[list[Any]], bool]) -> dict[str, Any]:
    """The records of JSON lines, of a list, perhaps in a wrapper, or of a table that is stored column by column.

    `is_one` tells a list that is one record.
    """
    return dict(each_json_record(text, name, is_one))


def each_json_record(text: str, name: str, is_one: Callable[[list[Any]], bool]) -> Iterable[tuple[str, Any]]:
    """The same, each after its place. JSON lines are parsed one at a time, as they are asked for."""
    try:
        whole = parse_json(text, name)
    except LitCacheError:
        if not _is_json_lines(text):
            raise
        return ((place, parse_json(line, place)) for place, line in _placed_lines(text, name))

    records, opening = _unwrap(whole, text, name)
    if columns := _columns(records, is_one):
        rows = enumerate(zip(*columns.values(), strict=True), start=1)
        return ((f"{name}, row {number}", dict(zip(columns, cells, strict=True))) for number, cells in rows)
    if not isinstance(records, list) or is_one(records):
        return [(f"{name}, line 1", records)]
    numbered = enumerate(zip(records, _item_lines(text, opening), strict=False), start=1)
    return ((f"{name}, line {line}, item {number}", record) for number, (record, line) in numbered)


def lines_of(text: str) -> Iterator[str]:
    """Each line with its end, without a copy of the whole text."""
    return (match[0] for match in _LINE.finditer(text))


def _placed_lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place."""
    for number, line in enumerate(lines_of(text), start=1):
        if not line.isspace():
            yield f"{name}, line {number}", line.removesuffix("\n")


def _is_json_lines(text: str) -> bool:
    """Whether text that is not one value has a value on each line, rather than one damaged value over many.

    The first line may be the damaged one. But after a bracket, a whole second line is just an item of the list.
    """
    count = 1 if _LIST_START.match(text) else 2
    return any(_is_whole(line) for _, line in islice(_placed_lines(text, ""), count))


def _is_whole(line: str) -> bool:
    try:
        return not line[0].isspace() and parse_json(line, "") is not None
    except LitCacheError:
        return False


def _unwrap(whole: Any, text: str, name: str) -> tuple[Any, int]:
    """The list in a wrapper such as {"data": [...]}, or else the value itself; and where its bracket is in the text."""
    if isinstance(whole, dict):
        for key in _WRAPPERS:
            if isinstance(whole.get(key), list):
                if others := [other for other in whole if other != key]:
                    warnings.warn(f"Of {name}, only {key!r} is read, and not {others[:10]}.", stacklevel=2)
                opening = re.search(rf'"{key}"\s*:\s*\[', text)
                return whole[key], opening.end() - 1 if opening else text.find("[")
    return whole, text.find("[")


def _columns(whole: Any, is_one: Callable[[list[Any]], bool]) -> dict[str, list[Any]] | None:
    """The cells of each column, if this is a table as pandas' `to_json` or a dict of lists has it."""
    if not isinstance(whole, dict) or not whole:
        return None
    values = list(whole.values())
    first = values[0]
    if all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        if is_one(values):  # each is a message
            return None
        return {name: [cells[key] for key in first] for name, cells in whole.items()}
    if all(isinstance(value, list) and len(value) == len(first) for value in values):
        # A conversation, or token ids with no text beside them, is a field of one record.
        has_cells = any(isinstance(cell, str | list) for value in values for cell in value)
        has_conversation = any(is_one(value) and isinstance(value[0], dict) for value in values if value)
        return whole if has_cells and not has_conversation else None
    return None


def _item_lines(text: str, opening: int) -> Iterator[int]:
    """The line on which each item of the list at `opening` starts. It goes on for ever, past the last."""
    decoder = json.JSONDecoder()
    line = 1
    counted = 0
    end = opening + 1
    while True:
        gap = _SEPARATOR.match(text, end)
        start = gap.end() if gap else end
        line += text.count("\n", counted, start)
        counted = start
        yield line
        try:
            _, end = decoder.raw_decode(text, start)
        except ValueError:  # the bracket was another list's
            yield from repeat(line)
