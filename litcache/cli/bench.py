"""`litcache bench`."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from litcache.api import LLM
from litcache.bench import report
from litcache.bench.measure import Bench, CacheSetting
from litcache.caches.select import resolve, takes_budget
from litcache.cli import inputs, shared
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer
from litcache.files import as_path, replacing

_MIN_TOKENS = 16
_DEFAULT_TOKENS = 2048
_MAX_CHARACTERS_PER_TOKEN = 64  # so that only the beginning of a large file is tokenised
_BOUNDED_CACHES = ("window", "h2o", "snapkv")


@dataclass
class BenchOptions:
    """The flags of `litcache bench` that do not choose the model.

    Args:
        text: A file of your own text; - is standard input.
        encoding: That of the text, such as gbk, if it is neither Unicode nor Windows-1252.
        tokens: How many tokens of it to use. Defaults to 2048, or as many as the text and the context allow.
        kv_cache: A cache to measure: exact, window, h2o, snapkv, or an import path. Defaults to the first four.
        kv_dtype: A type to measure each cache with. Defaults to float16; with no kv_cache given, the exact cache
            also gets int8 and int4.
        kv_budget: The tokens that the bounded caches keep. Defaults to a quarter of tokens.
        passkeys: How many numbers to hide in the text, one at a time; each costs a prefill.
        out_dir: Where bench.json and bench.png go.
        overwrite: Replace those files if they exist.
    """

    text: Path | None = None
    encoding: str | None = None
    tokens: int | None = None
    kv_cache: str | Sequence[str] | None = None
    kv_dtype: str | Sequence[str] | None = None
    kv_budget: int | None = None
    passkeys: int = 3
    out_dir: str | Path = "out/bench"
    overwrite: bool = False

    def cache_settings(self, tokens: int, has_attention: bool) -> list[CacheSetting]:
        """Each cache with each type. Without attention layers, only the exact cache is measured by default."""
        names = []
        for value in _listed(self.kv_cache):
            names += [name.strip() for name in value.split(",")]
        if names:
            pairs = [(name, self._dtypes("float16")) for name in names]
        elif has_attention:
            pairs = [("exact", self._dtypes("float16", "int8", "int4"))]
            pairs += [(name, self._dtypes("float16")) for name in _BOUNDED_CACHES]
        else:
            pairs = [("exact", self._dtypes("float16"))]

        settings = []
        for name, dtypes in pairs:
            cache = None if name == "exact" else name
            settings += [CacheSetting(cache, self._budget(cache, tokens), dtype) for dtype in dtypes]
        return list(dict.fromkeys(settings))

    def _dtypes(self, *defaults: str) -> Sequence[str]:
        return _listed(self.kv_dtype) or defaults

    def _budget(self, cache: str | None, tokens: int) -> int | None:
        """None for a cache that takes no budget."""
        if cache is None or not takes_budget(resolve(cache)):
            return None
        return max(8, tokens // 4) if self.kv_budget is None else self.kv_budget


def _listed(value: str | Sequence[str] | None) -> Sequence[str]:
    """The values of a flag that may be given several times."""
    if isinstance(value, str):
        return [value]
    return value or []


def main(argv: Sequence[str]) -> None:
    command = Command("bench", "Measure what each cache costs in memory, speed and quality.")
    command.add("What to measure", BenchOptions)
    own = ("kv_cache", "kv_budget", "kv_dtype", "max_seq_length", "batch_size", "prefix_reuse", "checkpoint_bytes")
    shared.add_model_options(command, skip=own)
    command.parse(argv)
    options = BenchOptions(**command.arguments(BenchOptions))
    check_integer("passkeys", options.passkeys, minimum=0)
    if options.text is None:
        text = inputs.piped_text(required=True, encoding=options.encoding)
    else:
        text = inputs.read_file_or_stdin(options.text, options.encoding)
    if not text.strip():
        raise LitCacheError("There is no text to measure on. Give --text FILE.")
    json_path = as_path(options.out_dir) / "bench.json"
    plot_path = as_path(options.out_dir) / "bench.png"
    if json_path.exists() and not options.overwrite:
        raise LitCacheError(f"{json_path} exists. Choose another --out_dir, or add --overwrite.")
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        shared.report("There will be no plot, because matplotlib is missing: pip install matplotlib")

    llm = LLM(shared.load_session(command, prefix_reuse=False))
    ids = _token_ids(llm, text, options.tokens)
    bench = Bench(llm, ids, options.passkeys)
    has_attention = any("attention" in kind for kind in llm.config.layer_types)
    settings = options.cache_settings(len(ids), has_attention)
    for setting in settings:  # refuse an impossible one before minutes go into the others
        bench.select(setting)

    width = max(len(setting.label) for setting in settings)
    facts = {"model": command.values["model"], "tokens": len(ids), "passkeys": options.passkeys}
    shared.report(f"Measuring {len(settings)} caches on {len(ids)} tokens.")
    shared.write(report.table_head(width) + "\n")
    rows = []
    for setting in settings:
        rows.append(bench.measure(setting))
        shared.write(report.table_line(rows[-1], width) + "\n")
        records = [report.as_record(row) for row in rows]
        with replacing(json_path) as temporary:  # after each row, so that an interruption loses only one
            temporary.write_text(json.dumps(facts | {"rows": records}, indent=2) + "\n")
    if can_plot:
        with replacing(plot_path) as temporary:
            report.plot(rows, f"{Path(facts['model']).name}, {len(ids):,} tokens", temporary)
        shared.report(f"Wrote {json_path} and {plot_path}")
    else:
        shared.report(f"Wrote {json_path}")


def _token_ids(llm: LLM, text: str, wanted: int | None) -> list[int]:
    """The first `wanted` tokens of the text; by default, as many as it has and the context holds, up to a limit."""
    room = Bench.longest_text(llm.config.block_size)
    count = min(_DEFAULT_TOKENS, room) if wanted is None else wanted
    check_integer("tokens", count, _MIN_TOKENS, room)
    ids = llm.tokenizer.encode(text[: _MAX_CHARACTERS_PER_TOKEN * count])[:count]
    needed = wanted or _MIN_TOKENS
    if len(ids) < needed:
        raise LitCacheError(f"The text has only {len(ids)} tokens, and {needed} are needed. Give more.")
    return ids
