"""From a user's files to rows. A bad row is named here, before any model is needed."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import as_path, read_text
from litcache.files.records import JSON_SUFFIXES, each_json_record, field_name, looks_like_json
from litcache.files.tables import table_records
from litcache.finetune.options import DataArgs
from litcache.finetune.parquet import parquet_records
from litcache.finetune.rows import RowList, RowTally, TrainingRows, name_places
from litcache.finetune.shapes import NothingToLearnError, RecordReader
from litcache.progress import ProgressReport
from litcache.text.messages import is_conversation

Data = str | os.PathLike[str] | Sequence[Any]

_TABLE_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIX = ".parquet"
_SUFFIXES = (*JSON_SUFFIXES, *_TABLE_SUFFIXES, _PARQUET_SUFFIX, ".txt", ".md")
_MARKUP_SUFFIXES = (".yaml", ".yml", ".toml", ".xml")  # they may hold rows, but are read as text
_REFUSED_SUFFIXES = (".xlsx", ".xls", ".arrow", ".gz", ".zip", ".pdf", ".docx")
_LONGEST_HEADER = 4096


def read_rows(data: Data, options: DataArgs, *, need_replies: bool = True) -> TrainingRows:
    """Reads a file, a folder or a list of records. Without `need_replies`, a prompt alone is a row."""
    validation_files: list[Path] = []
    if isinstance(data, list | tuple):
        train = RowList()
        records = ((f"data, item {number}", record) for number, record in enumerate(data, start=1))
        _add_rows(train, records, "data", RecordReader(options, need_replies))
    elif not isinstance(data, str | os.PathLike):
        raise LitCacheError(
            f"data must be a path or a list of rows, not {type(data).__name__}. "
            'For a DataFrame, give data.to_dict("records"); for a Dataset or an iterator, list(data).'
        )
    else:
        path = as_path(data)
        train_files = [path]
        if path.is_dir():
            train_files, validation_files = _sort_folder(path)
        train = _read_files(train_files, options, need_replies)
    if options.val_data is not None:
        validation_files = [as_path(options.val_data)]
    return TrainingRows(train, _read_files(validation_files, options, need_replies) or None)


def _sort_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns a folder's files for training, and those for validation, as their names tell."""
    files = []
    for path in sorted(folder.iterdir()):
        is_data = path.suffix.lower() in _SUFFIXES and path.stem.lower() not in ("readme", "license")
        if is_data and not path.name.startswith("."):
            files.append(path)
    # A Parquet file beside another of the same name is the same data again.
    other_stems = {path.stem for path in files if path.suffix.lower() != _PARQUET_SUFFIX}
    distinct = [path for path in files if path.suffix.lower() != _PARQUET_SUFFIX or path.stem not in other_stems]
    validation = [path for path in distinct if _is_named(path, "val", "valid", "validation", "dev", "eval")]
    others = [path for path in distinct if path not in validation]
    train = [path for path in others if _is_named(path, "train", "training")]
    train = train or [path for path in others if not _is_named(path, "test")]
    if not train:
        raise LitCacheError(f"{folder} has no file to train on. Add one that ends in {', '.join(_SUFFIXES)}.")
    used = {*train, *validation}
    if unused := [path.name for path in files if path not in used]:
        warnings.warn(f"By their names, these files in {folder} are not used: {name_places(unused)}.", stacklevel=2)
    return train, validation


def _is_named(path: Path, *words: str) -> bool:
    return any(word in words for word in re.findall("[a-z]+", path.stem.lower()))


def _read_files(paths: Sequence[Path], options: DataArgs, need_replies: bool) -> RowList:
    rows = RowList()
    for path in paths:
        reader = RecordReader(options, need_replies)
        _add_rows(rows, _records(path, options.encoding, reader), str(path), reader)
    return rows


def _records(path: Path, encoding: str | None, reader: RecordReader) -> Iterable[tuple[str, Any]]:
    """The place and the value of each record of a file. A text file is one record."""
    suffix = path.suffix.lower()
    if suffix == _PARQUET_SUFFIX:
        return parquet_records(path)
    if suffix in _REFUSED_SUFFIXES:
        raise LitCacheError(f"{path} is not JSON, JSONL, CSV, Parquet or text. Save it as one of those.")
    text = read_text(path, encoding)
    if not text or text.isspace():
        return []
    if looks_like_json(text) or suffix in JSON_SUFFIXES:
        return each_json_record(text, str(path), is_conversation)
    if suffix in _TABLE_SUFFIXES or reader.named_columns:
        return table_records(text, str(path), reader.is_header, reader.header_remedy()).items()
    if suffix in _MARKUP_SUFFIXES:
        warnings.warn(f"{path} is taken as plain text. To train on its rows, save it as JSON or CSV.", stacklevel=2)
    elif _begins_with_header(text, reader):
        warnings.warn(
            f"{path} begins like a table, but is taken as plain text. To train on its rows, rename it to .tsv or .csv.",
            stacklevel=2,
        )
    return [(str(path), text)]


def _begins_with_header(text: str, reader: RecordReader) -> bool:
    """Whether a text's first line names columns. Excel saves a table with tabs as .txt."""
    first_line = text[:_LONGEST_HEADER].partition("\n")[0]
    names = [field_name(cell.strip('"')) for cell in re.split("[\t,;]", first_line)]
    return len(names) > 1 and reader.is_header(names, below_data=True)


def _add_rows(rows: RowList, records: Iterable[tuple[str, Any]], source: str, reader: RecordReader) -> None:
    left_out = RowTally()
    count_before = len(rows)
    total = 0
    with ProgressReport(f"Reading {source}", None, "rows") as progress:
        for place, record in records:
            total += 1
            try:
                rows.append(reader.row(record, place))
            except NothingToLearnError as error:
                left_out.add(f"are left out, as {error.cause}", error.place)
            progress.advance()
    if len(rows) == count_before:
        raise LitCacheError(" ".join([f"{source} has no examples.", *left_out.sentences(total), "Check the file."]))
    reader.warn_of_unused_fields(source)
    left_out.warn(total)
