"""`litcache bench`."""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from litcache.api import LLM
from litcache.bench import report
from litcache.bench.measure import Bench, Choice
from litcache.caches.select import resolve, takes_budget
from litcache.cli import inputs, shared
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer
from litcache.files import as_path, replacing

_MIN_TOKENS = 16
_FILES = ("bench.json", "bench.png")


@dataclass
class Settings:
    """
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

    def choices(self, tokens: int, attends: bool) -> list[Choice]:
        budget = max(8, tokens // 4) if self.kv_budget is None else self.kv_budget
        given = [name for names in _listed(self.kv_cache) for name in names.split(",")]
        choices = []
        for name in given or ["exact", *(("window", "h2o", "snapkv") if attends else ())]:
            cache = None if name == "exact" else name.strip()
            quantised = ["int8", "int4"] if cache is None and attends and not given else []
            for dtype in _listed(self.kv_dtype) or ["float16", *quantised]:
                choices.append(Choice(cache, budget if cache and takes_budget(resolve(cache)) else None, dtype))
        return list(dict.fromkeys(choices))


def _listed(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def main(argv: Sequence[str]) -> None:
    command = Command("bench", "Measure what each cache costs in memory, speed and quality.")
    command.add("What to measure", Settings)
    own = ("kv_cache", "kv_budget", "kv_dtype", "max_seq_length", "batch_size", "prefix_reuse", "checkpoint_bytes")
    shared.add_model_options(command, skip=own)
    command.parse(argv)
    settings = Settings(**command.arguments(Settings))
    check_integer("passkeys", settings.passkeys, minimum=0)
    if settings.text is None:
        text = inputs.piped_text(required=True, encoding=settings.encoding)
    else:
        text = inputs.read_file_or_stdin(settings.text, settings.encoding)
    if not text.strip():
        raise LitCacheError("There is no text to measure on. Give --text FILE.")
    json_path, plot_path = (as_path(settings.out_dir) / name for name in _FILES)
    if json_path.exists() and not settings.overwrite:
        raise LitCacheError(f"{json_path} exists. Choose another --out_dir, or add --overwrite.")
    can_plot = importlib.util.find_spec("matplotlib") is not None
    if not can_plot:
        shared.report("There will be no plot, because matplotlib is missing: pip install matplotlib")

    llm = shared.load_llm(command, prefix_reuse=False)
    ids = _token_ids(llm, text, settings.tokens)
    bench = Bench(llm, ids, settings.passkeys)
    choices = settings.choices(len(ids), attends=any("attention" in kind for kind in llm.config.layer_types))
    for choice in choices:  # refuse an impossible one before minutes go into the others
        bench.select(choice)
    width, rows = max(len(choice.label) for choice in choices), []
    facts = {"model": command.values["model"], "tokens": len(ids), "passkeys": settings.passkeys}
    shared.report(f"Measuring {len(choices)} caches on {len(ids)} tokens.")
    shared.write(report.table_line(None, width) + "\n")
    for choice in choices:
        rows.append(bench.measure(choice))
        shared.write(report.table_line(rows[-1], width) + "\n")
        with replacing(json_path) as temporary:
            temporary.write_text(json.dumps(facts | {"rows": list(map(report.as_record, rows))}, indent=2) + "\n")
    if can_plot:
        with replacing(plot_path) as temporary:
            report.plot(rows, f"{Path(facts['model']).name}, {len(ids):,} tokens", temporary)
    shared.report(f"Wrote {json_path}" + f" and {plot_path}" * can_plot)


def _token_ids(llm: LLM, text: str, wanted: int | None) -> list[int]:
    room = llm.config.block_size - Bench.context_needed(0)
    count = min(2048, room) if wanted is None else wanted
    check_integer("tokens", count, _MIN_TOKENS, room)
    ids = llm.tokenizer.encode(text[: 64 * count])[:count]
    if len(ids) < (wanted or _MIN_TOKENS):
        raise LitCacheError(f"The text has only {len(ids)} tokens, and {wanted or _MIN_TOKENS} are needed. Give more.")
    return ids
