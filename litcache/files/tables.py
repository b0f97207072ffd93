"""The rows of CSV and TSV files as people save them, each under the place where it was found."""

import csv
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from litcache.errors import LitCacheError
from litcache.files.reading import MAX_TEXT_BYTES
from litcache.files.records import field_name, lines_of

IsHeader = Callable[[Collection[str], bool], bool]  # given a row, and whether a full row stands above it

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20


class _Header(NamedTuple):
    """The row of a table that names its columns."""

    line: int
    delimiter: str
    cells: list[str]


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
    for number, line in enumerate(islice(lines_of(text), _ROWS_ABOVE_HEADER), start=1):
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
        islice(lines_of(text), header.line, None),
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
