"""The records of a Parquet file, read with pyarrow, which is an extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from litcache.errors import LitCacheError, first_line
from litcache.files import MAX_TEXT_BYTES

_ROWS_AT_ONCE = 256


def parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the place and the fields of each row. The limit on a file's size applies to what it unpacks to."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise LitCacheError(f"Reading {path} needs pyarrow. Run: pip install 'litcache[parquet]'") from None

    number = 0
    unpacked_bytes = 0
    try:
        with path.open("rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, use_threads=False):
                unpacked_bytes += batch.nbytes
                if unpacked_bytes > MAX_TEXT_BYTES:
                    raise LitCacheError(f"{path} holds more than {MAX_TEXT_BYTES // 2**20} MiB. Split it.")
                for record in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield f"{path}, row {number}", {name: _without_nulls(value) for name, value in record.items()}
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise LitCacheError(f"Cannot read {path} as Parquet: {first_line(error)}. Check the file.") from error


def _without_nulls(value: Any) -> Any:
    """Drops null keys. All objects in a column have the same keys, so a tool call has other calls' arguments too."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
