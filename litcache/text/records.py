"""The records of JSON and CSV files as people save them, each under the place where it was found."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import MAX_TEXT_BYTES, parse_json

IsHeader = Callable[[Collection[str], bool], bool]  # given a row, and whether a full one stands above it

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_JSON_START = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*[{"])')
_WRAPPERS = ("data", "prompts", "train", "rows", "examples", "records", "items")
_SEPARATOR = re.compile(r"[\s,]*")
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20


def looks_like_json(text: str) -> bool:
    """By what only JSON begins with; a line such as `[INST] hi` or `"Why?" she asked` is text."""
    return _JSON_START.match(text) is not None


def field_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def json_records(text: str, name: str, is_one: Callable[[list[Any]], bool]) -> dict[str, Any]:
    """JSON lines, a list, or a list in a wrapper. `is_one` tells a list that is itself a record."""
    try:
        whole = parse_json(text, name)
    except LitCacheError as error:
        lines = {f"{name}, line {n}": line for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
        if not any(_is_whole(line) for line in islice(lines.values(), 1 if text.lstrip()[:1] == "[" else 2)):
            raise error from None
        return {place: parse_json(line, place) for place, line in lines.items()}
    start = text.find("[")
    if isinstance(whole, dict) and (key := next((k for k in _WRAPPERS if isinstance(whole.get(k), list)), None)):
        opening = re.search(rf'"{key}"\s*:\s*\[', text)
        whole, start = whole[key], opening.end() - 1 if opening else start
    if not isinstance(whole, list) or is_one(whole):
        return {f"{name}, line 1": whole}
    numbered = enumerate(zip(whole, _item_lines(text, start), strict=False), start=1)
    return {f"{name}, line {line}, item {number}": record for number, (record, line) in numbered}


def _is_whole(line: str) -> bool:
    try:
        return not line[0].isspace() and parse_json(line, "") is not None
    except LitCacheError:
        return False


def _item_lines(text: str, opening: int) -> Iterator[int]:
    """The line on which each item of a list starts, without end."""
    decoder, counted, end, line = json.JSONDecoder(), 0, opening + 1, 1
    while True:
        gap = _SEPARATOR.match(text, end)
        start = gap.end() if gap else end
        line, counted = line + text.count("\n", counted, start), start
        yield line
        try:
            end = decoder.raw_decode(text, start)[1]
        except ValueError:
            continue


@contextmanager
def _long_cells() -> Iterator[None]:
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def table_records(text: str, name: str, is_header: IsHeader, remedy: str) -> dict[str, dict[str, str]]:
    """The header is the first row that `is_header` accepts, under any delimiter."""
    with _long_cells():
        delimiter, line, header = _find_header(text, name, is_header, remedy)
        try:
            return _rows_below(text, name, line, header, delimiter, quoted=True)
        except LitCacheError:
            if delimiter != "\t":
                raise
            return _rows_below(text, name, line, header, delimiter, quoted=False)  # many such files quote nothing


def _rows_below(
    text: str, name: str, header_line: int, header: list[str], delimiter: str, quoted: bool
) -> dict[str, dict[str, str]]:
    names, records, line = list(map(field_name, header)), {}, header_line
    if repeated := [cell for cell in names if cell and names.count(cell) > 1]:
        raise LitCacheError(f"{name}, line {line}: two columns are named {repeated[0]!r}. Rename one.")
    reader = csv.reader(
        islice(io.StringIO(text), header_line, None),
        delimiter=delimiter,
        skipinitialspace=any(cell[:1] == " " for cell in header[1:]),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            place, line = f"{name}, line {line + 1}", header_line + reader.line_num
            if any(cell.strip() for cell in cells[len(names) :]):
                raise LitCacheError(
                    f"{place} has {len(cells)} cells under {len(names)} columns. "
                    f"Put quotes around any cell that contains {delimiter!r}."
                )
            if any(cell.strip() for cell in cells) and list(map(field_name, cells)) != names:
                records[place] = dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise LitCacheError(
            f"{name}, line {line + 1}: a quoted cell does not end properly ({error}). Double each quote inside it."
        ) from error
    return records


def _find_header(text: str, name: str, is_header: IsHeader, remedy: str) -> tuple[str, int, list[str]]:
    lines = list(islice(io.StringIO(text), _ROWS_ABOVE_HEADER))
    rows = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines, start=1)
        for delimiter in _DELIMITERS
    ]
    for delimiter, number, cells in rows:
        above = [x for other, earlier, x in rows if other == delimiter and earlier < number]
        below_data = any(len(x) == len(cells) > 1 and all(x) for x in above)
        if is_header([field_name(cell.strip(' "')) for cell in cells], below_data):
            return delimiter, number, [cell.replace('"', "") for cell in cells]
    widest = max((cells for _, _, cells in rows[: len(_DELIMITERS)]), key=len, default=[])
    raise LitCacheError(f"{name} has the columns {', '.join(repr(cell[:30]) for cell in widest[:12])}. {remedy}")
