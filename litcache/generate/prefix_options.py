"""The options of the prefix cache."""

from dataclasses import dataclass
from pathlib import Path

from litcache.errors import LitCacheError, check_integer

DEFAULT_DIR_BYTES = 10 * 2**30


@dataclass(frozen=True, kw_only=True)
class PrefixOptions:
    """These are arguments of `LLM.load`, which describes them."""

    prefix_reuse: bool = True
    cache_bytes: int | None = None
    cache_dir: Path | None = None
    cache_dir_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.cache_bytes is not None:
            check_integer("cache_bytes", self.cache_bytes, minimum=0)
        if self.cache_dir_bytes is not None:
            check_integer("cache_dir_bytes", self.cache_dir_bytes)
            if self.cache_dir is None:
                raise LitCacheError("cache_dir_bytes is the budget of a folder. Give cache_dir too.")
        if self.cache_dir is not None and not self.prefix_reuse:
            raise LitCacheError("cache_dir would not be used, because prefix_reuse is off. Leave one out.")
