"""The records of JSON and CSV files as people save them, each under the place where it was found."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.files import MAX_TEXT_BYTES, parse_json

IsHeader = Callable[[Collection[str], bool], bool]  # given a row, and whether a full one stands above it

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*[{"])')
_LIST_START = re.compile(r"\s*\[")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_WRAPPERS = ("data", "prompts", "train", "rows", "examples", "records", "items")
_SEPARATOR = re.compile(r"[\s,]*")
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20


class _Header(NamedTuple):
    """The row of a table that names its columns."""

    line: int
    delimiter: str
    cells: list[str]


def looks_like_json(text: str) -> bool:
    """Whether it begins as only JSON does. A line such as `[INST] hi` or `"Why?" she asked` is text."""
    return _JSON_START.match(text) is not None


def field_name(name: str) -> str:
    """The name of a field or a column, without regard to case or stray spaces."""
    return " ".join(name.split()).casefold()


def json_records(text: str, name: str, is_one: Callable[[list[Any]], bool]) -> dict[str, Any]:
    """The records of JSON lines, of a list, or of a list in a wrapper. `is_one` tells a list that is one record."""
    return dict(each_json_record(text, name, is_one))


def each_json_record(text: str, name: str, is_one: Callable[[list[Any]], bool]) -> Iterable[tuple[str, Any]]:
    """The same, each after its place. JSON lines are parsed one at a time, as they are asked for."""
    try:
        whole = parse_json(text, name)
    except LitCacheError:
        if not _is_json_lines(text):
            raise
        return ((place, parse_json(line, place)) for place, line in _placed_lines(text, name))

    records, opening = _unwrap(whole, text)
    if not isinstance(records, list) or is_one(records):
        return [(f"{name}, line 1", records)]
    numbered = enumerate(zip(records, _item_lines(text, opening), strict=False), start=1)
    return ((f"{name}, line {line}, item {number}", record) for number, (record, line) in numbered)


def table_records(text: str, name: str, is_header: IsHeader, remedy: str) -> dict[str, dict[str, str]]:
    """The rows of a table, by column. The header is the first row that `is_header` accepts, under any delimiter."""
    with _long_cells():
        header = _find_header(text, name, is_header, remedy)
        try:
            return _rows_below(header, text, name, quoted=True)
        except LitCacheError:
            if header.delimiter != "\t":
                raise
            return _rows_below(header, text, name, quoted=False)  # many such files quote nothing


def _lines(text: str) -> Iterator[str]:
    """Each line with its end, without a copy of the whole text."""
    return (match[0] for match in _LINE.finditer(text))


def _placed_lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place."""
    for number, line in enumerate(_lines(text), start=1):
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


def _unwrap(whole: Any, text: str) -> tuple[Any, int]:
    """The list in a wrapper such as {"data": [...]}, or else the value itself; and where its bracket is in the text."""
    if isinstance(whole, dict):
        for key in _WRAPPERS:
            if isinstance(whole.get(key), list):
                opening = re.search(rf'"{key}"\s*:\s*\[', text)
                return whole[key], opening.end() - 1 if opening else text.find("[")
    return whole, text.find("[")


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


@contextmanager
def _long_cells() -> Iterator[None]:
    """Raises the csv module's limit on a cell, which is global, for a while."""
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, name: str, is_header: IsHeader, remedy: str) -> _Header:
    first_row: list[str] = []
    full_rows: set[tuple[str, int]] = set()  # the delimiter and width of each earlier row with no blank cell
    for number, line in enumerate(islice(_lines(text), _ROWS_ABOVE_HEADER), start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [field_name(cell.strip(' "')) for cell in cells]
            if is_header(names, (delimiter, len(cells)) in full_rows):
                return _Header(number, delimiter, [cell.replace('"', "") for cell in cells])
            if len(cells) > 1 and all(cells):
                full_rows.add((delimiter, len(cells)))
            if number == 1:
                first_row = max(first_row, cells, key=len)
    raise LitCacheError(f"{name} has the columns {', '.join(repr(cell[:30]) for cell in first_row[:12])}. {remedy}")


def _rows_below(header: _Header, text: str, name: str, quoted: bool) -> dict[str, dict[str, str]]:
    names = [field_name(cell) for cell in header.cells]
    for column, count in Counter(filter(None, names)).items():
        if count > 1:
            raise LitCacheError(f"{name}, line {header.line}: two columns are named {column!r}. Rename one.")
    reader = csv.reader(
        islice(_lines(text), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=any(cell.startswith(" ") for cell in header.cells[1:]),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    records = {}
    line = header.line + 1  # on which the next row starts
    try:
        for cells in reader:
            place = f"{name}, line {line}"
            line = header.line + reader.line_num + 1
            if _has_text(cells[len(names) :]):
                raise LitCacheError(
                    f"{place} has {len(cells)} cells under {len(names)} columns. "
                    f"Put quotes around any cell that contains {header.delimiter!r}."
                )
            if _has_text(cells) and not _repeats_header(cells, names):
                records[place] = dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise LitCacheError(
            f"{name}, line {line}: a quoted cell does not end properly ({error}). Double each quote inside it."
        ) from error
    return records


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """Files that were joined end to end have their header again."""
    return len(cells) == len(names) and all(field_name(cell) == name for cell, name in zip(cells, names, strict=True))
