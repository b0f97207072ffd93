"""The options of the prefix cache."""

from dataclasses import dataclass
from pathlib import Path

from litcache.errors import LitCacheError, check_integer
from litcache.files import as_path

DEFAULT_DIR_BYTES = 10 * 2**30
_MIN_DIR_BYTES = 100_000  # a smaller number was surely meant in another unit


@dataclass(frozen=True, kw_only=True)
class PrefixOptions:
    """The arguments of `LLM.load` that concern the prefix cache. That method describes them."""

    prefix_reuse: bool = True
    cache_bytes: int | None = None
    cache_dir: Path | None = None
    cache_dir_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.cache_bytes is not None:
            _check_bytes("cache_bytes", self.cache_bytes, minimum=0)
        if self.cache_dir_bytes is not None:
            _check_bytes("cache_dir_bytes", self.cache_dir_bytes, minimum=_MIN_DIR_BYTES)
            if self.cache_dir is None:
                raise LitCacheError("cache_dir_bytes is the budget of a folder. Give cache_dir too.")
        if self.cache_dir is not None and not self.prefix_reuse:
            raise LitCacheError("cache_dir would not be used, because prefix_reuse is off. Leave one out.")


def read_cache_dir(given: str | Path | None) -> Path | None:
    """The folder as an absolute path, since the working directory may change before a file is written."""
    if given == "":
        raise LitCacheError("cache_dir is empty. Give a folder, or leave it out.")
    return None if given is None else as_path(given).absolute()


def _check_bytes(name: str, value: int, minimum: int) -> None:
    try:
        check_integer(name, value, minimum)
    except LitCacheError as error:
        raise LitCacheError(f"{error} It counts bytes: 2000000000 is 2 GB.") from None
