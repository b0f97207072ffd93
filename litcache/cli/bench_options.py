"""The flags of `litcache bench`, and the rows that they ask for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from litcache.bench.settings import EXACT_DTYPE, CacheSetting
from litcache.caches.evicting import MIN_BUDGET
from litcache.caches.naming import arguments_of, split_names
from litcache.caches.select import resolve, select_formats, takes_budget
from litcache.cli.compressing import read_keep
from litcache.compression.choice import choose_compressor
from litcache.errors import LitCacheError, check_integer

_BOUNDED_CACHES = ("window", "h2o", "snapkv")
_DEFAULT_SHARES = ("0.5", "0.25", "0.1")


@dataclass
class BenchOptions:
    """The flags of `litcache bench` that do not choose the model.

    Args:
        text: A file of your own text; - is standard input. With --questions, it defaults to their contexts.
        questions: A JSONL, JSON or CSV file of your own, whose records have a context, a question and an answer.
        encoding: The encoding of those files, such as gbk, if it is neither Unicode nor Windows-1252.
        tokens: How many tokens of the text to read. Defaults to 2048, or as many as it and the context allow.
        kv_cache: A cache to measure: exact, window, h2o, snapkv, or an import path, perhaps with arguments in
            brackets. Defaults to the first four; with --compress or --keep and no --kv_budget, to exact.
        kv_budget: The tokens that the bounded caches keep. Defaults to a quarter of tokens.
        compress: A compressor to measure: kvzip, snapkv, expected_attention, keydiff, best, or an import path,
            perhaps with arguments, as in "keydiff(across=heads)". With only --keep, it is best.
        keep: The share of entries that the compressors keep; or one for each layer of full attention, with commas.
            Defaults to 0.5, 0.25 and 0.1 in turn.
        kv_dtype: A type to measure each cache and compressor with. Defaults to float16; with no kv_cache or
            compress given, the exact cache also gets int8 and int4.
        passkeys: How many numbers to hide in the text. Each four of them cost a prefill.
        max_new_tokens: The longest reply to one of --questions.
        out_dir: Where bench.json and the plots go.
        overwrite: Replace those files if they exist.
    """

    text: Path | None = None
    questions: Path | None = None
    encoding: str | None = None
    tokens: int | None = None
    kv_cache: Sequence[str] | None = None
    kv_budget: Sequence[str] | None = None
    compress: Sequence[str] | None = None
    keep: Sequence[str] | None = None
    kv_dtype: Sequence[str] | None = None
    passkeys: int = 3
    max_new_tokens: int = 32
    out_dir: str | Path = "out/bench"
    overwrite: bool = False


class Sweep:
    """Every combination that the flags ask for. Making one checks all that needs no model."""

    def __init__(self, options: BenchOptions) -> None:
        self._caches = _names(options.kv_cache)
        self._budgets = [_read_budget(text) for text in _names(options.kv_budget)]
        self._dtypes = options.kv_dtype or []
        self.compressors = _names(options.compress) or (["best"] if options.keep else [])
        shares = [read_keep(text) for text in options.keep or _DEFAULT_SHARES]
        self._shares = [tuple(keep) if isinstance(keep, Sequence) else keep for keep in shares]

        for dtype in self._dtypes:
            select_formats(dtype)
        for name in self.compressors:
            choose_compressor(name)
        swept = [name for name in self._caches if name != "exact" and _sweeps_budgets(name)]
        if self._caches and self._budgets and not swept:
            warnings.warn("--kv_budget is not used, since none of the caches takes it.", stacklevel=2)

    def settings(self, tokens: int, has_attention: bool) -> list[CacheSetting]:
        """The rows, in the order of the flags. Unless they name the exact cache, it is added after them."""
        dtypes = self._dtypes or [EXACT_DTYPE]
        settings = []
        for name in self._caches or self._default_caches(has_attention):
            if name == "exact":
                settings += [CacheSetting(kv_dtype=dtype) for dtype in self._exact_dtypes(has_attention)]
            else:
                budgets = self._budgets_of(name, tokens)
                settings += [CacheSetting(name, budget, dtype) for dtype in dtypes for budget in budgets]
        for name in self.compressors:
            settings += [CacheSetting(None, None, dtype, name, keep) for dtype in dtypes for keep in self._shares]
        if "exact" not in self._caches:
            settings += [CacheSetting(kv_dtype=dtype) for dtype in (EXACT_DTYPE, *dtypes)]
        return list(dict.fromkeys(settings))

    def _default_caches(self, has_attention: bool) -> Sequence[str]:
        wants_bounded = self._budgets or (has_attention and not self.compressors)
        return ("exact", *_BOUNDED_CACHES) if wants_bounded else ("exact",)

    def _exact_dtypes(self, has_attention: bool) -> Sequence[str]:
        if self._dtypes:
            return self._dtypes
        is_overview = has_attention and not self._caches and not self.compressors
        return (EXACT_DTYPE, "int8", "int4") if is_overview else (EXACT_DTYPE,)

    def _budgets_of(self, name: str, tokens: int) -> Sequence[int | None]:
        """A budget in the cache's own brackets is its only one. None is for a cache that takes no budget."""
        if _sweeps_budgets(name):
            return self._budgets or [max(MIN_BUDGET, tokens // 4)]
        return [arguments_of("kv_cache", name).get("budget") if takes_budget(resolve(name)) else None]


def _sweeps_budgets(name: str) -> bool:
    return takes_budget(resolve(name)) and "budget" not in arguments_of("kv_cache", name)


def _names(values: Sequence[str] | None) -> list[str]:
    """All the names given to a flag that may be repeated, and that may have several with commas between them."""
    return [name for text in values or [] for name in split_names(text)]


def _read_budget(text: str) -> int:
    try:
        budget = int(text)
    except ValueError:
        raise LitCacheError(f"--kv_budget must be a whole number, not {text[:60]!r}.") from None
    check_integer("kv_budget", budget)
    return budget
