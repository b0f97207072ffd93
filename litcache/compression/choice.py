"""From the `compress` option to a `Compressor`."""

from typing import Any

from litcache.caches.naming import look_up
from litcache.caches.sources import sources_of
from litcache.compression.base import Compressor
from litcache.compression.methods import BestCompressor, ExpectedAttention, KeyDiff, KVzip, SnapKV
from litcache.errors import CacheError, first_line

CompressorChoice = str | Compressor | type[Compressor]

DEFAULT_KEEP = 0.5

BUILT_IN = {
    "kvzip": KVzip,
    "snapkv": SnapKV,
    "expected_attention": ExpectedAttention,
    "keydiff": KeyDiff,
    "best": BestCompressor,
}


def choose_compressor(choice: CompressorChoice) -> Compressor:
    """A built-in name or an import path, perhaps with arguments in brackets; or a class; or an instance."""
    found: Any
    found, arguments = look_up("compress", choice, BUILT_IN) if isinstance(choice, str) else (choice, {})
    if isinstance(found, Compressor) and not arguments:
        return found
    if not (isinstance(found, type) and issubclass(found, Compressor)):
        raise CacheError(f"compress must be one of {', '.join(BUILT_IN)}, or a Compressor, not {choice!r}.")
    try:
        compressor: Compressor = found(**arguments)
    except TypeError as error:
        raise CacheError(f"Cannot make the compressor: {first_line(error)}. Check its arguments.") from error
    return compressor


def describe(compressor: Compressor, keep: object) -> str:
    """The method and its settings, by which to tell whether a saved cache was compressed in the same way."""
    settings = {"across": compressor.across, "refit": compressor.refit, **vars(compressor), "keep": keep}
    listed = [
        f"{name}={value}"
        for name, value in sorted(settings.items())
        if not name.startswith("_") and isinstance(value, bool | int | float | str | list | tuple | dict)
    ]
    return " ".join([f"{type(compressor).__name__}({', '.join(listed)})", *sources_of([type(compressor)])])
