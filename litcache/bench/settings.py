"""The rows of a bench: which caches and compressors are measured, at which sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

EXACT_DTYPE = "float16"


@dataclass(frozen=True)
class CacheSetting:
    """One row. The first three fields are arguments of `GPT.set_kv_caches`, and the others of `Memory.compress`.

    A `kv_cache` of None is the exact cache, which is the only one that can be compressed.
    """

    kv_cache: str | None = None
    kv_budget: int | None = None
    kv_dtype: str = EXACT_DTYPE
    compress: str | None = None
    keep: float | tuple[float, ...] | None = None

    @property
    def is_exact(self) -> bool:
        """Whether it holds every entry, though perhaps as codes."""
        return self.kv_cache is None and self.compress is None

    @property
    def uncompressed(self) -> "CacheSetting":
        """The cache that reads the text."""
        return CacheSetting(self.kv_cache, self.kv_budget, self.kv_dtype)

    @property
    def method(self) -> str:
        """The cache or the compressor, with its arguments. Of an import path, only the class is named."""
        path, bracket, arguments = (self.compress or self.kv_cache or "exact").partition("(")
        return path.replace(":", ".").rpartition(".")[2] + bracket + arguments

    @property
    def size(self) -> str:
        """Its budget in tokens, or its share as a percentage. It is empty if the row has neither."""
        if self.keep is None:
            return "" if self.kv_budget is None else str(self.kv_budget)
        shares = self.keep if isinstance(self.keep, tuple) else (self.keep,)
        return ",".join(f"{share * 100:g}" for share in shares) + "%"

    @property
    def label(self) -> str:
        """Its name in the table, such as "h2o 256 int8" or "kvzip 25% float16"."""
        return " ".join(filter(None, (self.method, self.size, self.kv_dtype)))


def in_groups(settings: Sequence[CacheSetting]) -> list[list[CacheSetting]]:
    """The rows in the order in which to measure them. Those of a group differ only in `keep`.

    Groups that read the text with the same cache follow one another. The exact cache comes first, since the others
    mean little without it.
    """
    groups: dict[tuple[CacheSetting, str | None], list[CacheSetting]] = {}
    for setting in settings:
        groups.setdefault((setting.uncompressed, setting.compress), []).append(setting)
    caches = list(dict.fromkeys(cache for cache, _ in groups))
    caches.sort(key=lambda cache: (not cache.is_exact, cache != CacheSetting()))
    order = sorted(groups, key=lambda key: (caches.index(key[0]), key[1] is not None))
    return [groups[key] for key in order]
