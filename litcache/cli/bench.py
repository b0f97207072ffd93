"""`litcache bench`."""

from collections.abc import Sequence
from pathlib import Path

from litcache.bench.measure import Bench, Measurement
from litcache.bench.questions import QuestionRecord, read_questions
from litcache.bench.report import MarkdownTable
from litcache.bench.results import ResultFolder
from litcache.bench.settings import CacheSetting, in_groups
from litcache.bench.tasks import FOLLOWING_TOKENS, BenchTask, passkey_tasks, question_tasks, texts_for
from litcache.cli import inputs, shared
from litcache.cli.bench_options import BenchOptions, Sweep
from litcache.cli.parser import Command
from litcache.errors import LitCacheError, check_integer, counted
from litcache.files import as_path
from litcache.progress import ProgressReport
from litcache.session import Session

_MIN_TOKENS = 16
_DEFAULT_TOKENS = 2048
_MAX_PASSKEYS = 10_000
_MAX_CHARACTERS_PER_TOKEN = 64  # so that only the beginning of a large file is tokenised
# The arguments of `LLM.load` that bench sets for each row, and those that mean nothing to it.
_OWN_FLAGS = ("kv_cache", "kv_budget", "kv_dtype", "max_seq_length", "batch_size", "prefix_reuse", "checkpoint_bytes")
_UNUSED_FLAGS = ("adapters", "cache_bytes", "cache_dir", "cache_dir_bytes")


def main(argv: Sequence[str]) -> None:
    command = Command("bench", "Measure what each cache and compressor costs in memory, speed and quality.")
    command.add("What to measure", BenchOptions)
    shared.add_model_options(command, skip=(*_OWN_FLAGS, *_UNUSED_FLAGS))
    command.parse(argv)
    options = BenchOptions(**command.arguments(BenchOptions))
    check_integer("passkeys", options.passkeys, 0, _MAX_PASSKEYS)
    check_integer("max_new_tokens", options.max_new_tokens)
    sweep = Sweep(options)
    questions = [] if options.questions is None else read_questions(as_path(options.questions), options.encoding)
    text = _read_text(options, questions)
    folder = ResultFolder(as_path(options.out_dir), options.overwrite)
    if not folder.can_plot:
        shared.report("There will be no plots, because matplotlib is missing: pip install matplotlib")

    session = shared.load_session(command, prefix_reuse=False)
    if session.is_drafting:
        shared.report("--draft has no effect here: the speeds are those of one token a step.")
    tasks = _text_tasks(session, text, options, needs_following=bool(sweep.compressors))
    tasks += question_tasks(session.tokenizer, questions, options.max_new_tokens, session.config.block_size)
    has_attention = any("attention" in kind for kind in session.config.layer_types)
    settings = sweep.settings(len(tasks[0].context), has_attention)
    bench = Bench(session, tasks, settings)
    for group in in_groups(settings):  # refuse an impossible one before minutes go into the others
        bench.check(group)

    facts = {"model": command.values["model"], "tokens": len(tasks[0].context), "passkeys": options.passkeys}
    _run(bench, settings, folder, facts | {"questions": len(questions)})


def _run(bench: Bench, settings: Sequence[CacheSetting], folder: ResultFolder, facts: dict[str, object]) -> None:
    """Prints and saves each row once it is measured, and plots those that are, however the run ends."""
    groups = in_groups(settings)
    table = MarkdownTable(settings, has_questions=bool(facts["questions"]))
    shared.report(f"Measuring {counted(len(settings), 'cache')} on {facts['tokens']} tokens.")
    with ProgressReport("The float32 reference", len(bench.tasks), "texts") as progress:
        bench.measure_reference(progress.advance)

    shared.write(table.head())
    rows: list[Measurement] = []

    def write_json() -> Path:
        return folder.write_json(facts | {"complete": len(rows) == len(settings)}, rows)

    try:
        for number, group in enumerate(groups, start=1):
            first = group[0]
            name = first.label if len(group) == 1 else f"{first.method} {first.kv_dtype}"
            with ProgressReport(f"{name} ({number} of {len(groups)})", len(bench.tasks), "texts") as progress:
                measured = bench.measure(group, progress.advance)
            rows = sorted([*rows, *measured], key=lambda row: settings.index(row.setting))
            write_json()
            shared.write("".join(map(table.line, measured)))
    finally:
        if rows:
            title = f"{Path(str(facts['model'])).name}, {facts['tokens']:,} tokens"
            written = [write_json(), *folder.write_plots(title, rows, bench.mapped)]
            shared.report(f"Wrote {len(rows)} of {len(settings)} rows to {', '.join(map(str, written))}")


def _read_text(options: BenchOptions, questions: Sequence[QuestionRecord]) -> str:
    if options.text is not None:
        text = inputs.read_file_or_stdin(options.text, options.encoding)
    else:
        piped = inputs.piped_text(required=not questions, encoding=options.encoding)
        text = piped or "\n\n".join(dict.fromkeys(record.context for record in questions))
    if not text.strip():
        raise LitCacheError("There is no text to measure on. Give --text FILE, or --questions FILE.")
    return text


def _text_tasks(session: Session, text: str, options: BenchOptions, needs_following: bool) -> list[BenchTask]:
    """The beginning of the text, and then passages of it with passkeys."""
    block_size = session.config.block_size
    count = _tokens_within_context(options.tokens, block_size)
    used = (count + FOLLOWING_TOKENS) * (1 + texts_for(options.passkeys))
    ids = session.tokenizer.encode(text[: _MAX_CHARACTERS_PER_TOKEN * used])[:used]

    held_back = FOLLOWING_TOKENS if needs_following else 0
    needed = (options.tokens or _MIN_TOKENS) + held_back
    if len(ids) < needed:
        reason = f", since a compressor is judged on the {held_back} that follow what it read" if held_back else ""
        remedy = "Give a longer --text, or lower --tokens." if options.tokens else "Give a longer --text."
        raise LitCacheError(f"The text has only {len(ids)} tokens, and {needed} are needed{reason}. {remedy}")
    if len(ids) - held_back < count:
        count = len(ids) - held_back
        shared.report(f"The text is short, so {count} tokens are read.")
    whole = BenchTask("text", ids[:count], following=ids[count : count + FOLLOWING_TOKENS])
    without_bos = [token for token in ids if token != session.tokenizer.bos_id]  # each passage gets its own
    return [whole, *passkey_tasks(session.tokenizer, without_bos, count, options.passkeys, block_size)]


def _tokens_within_context(wanted: int | None, block_size: int) -> int:
    """The number of tokens to read. The default is lowered to fit the context, but --tokens is never changed."""
    room = block_size - FOLLOWING_TOKENS
    why = f"The model's context of {block_size} has room for {room} tokens and the {FOLLOWING_TOKENS} after them."
    if room < (wanted or _MIN_TOKENS):
        raise LitCacheError(f"{why} Lower --tokens, or use another model.")
    if wanted is not None:
        check_integer("tokens", wanted, _MIN_TOKENS)
        return wanted
    if room < _DEFAULT_TOKENS:
        shared.report(why)
    return min(_DEFAULT_TOKENS, room)
