"""`litcache generate`."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from litcache.cli import inputs, shared
from litcache.cli.parser import Command
from litcache.errors import LitCacheError
from litcache.files import as_path, replacing
from litcache.generate.job import Job
from litcache.generate.request import Completion
from litcache.ranks import is_first_process
from litcache.session import Session
from litcache.text.prompts import Question


@dataclass
class InputAndOutput:
    """
    Args:
        prompt: The text to reply to. With piped text or prompt_file, a question that follows that text.
        prompt_file: A file that holds one long prompt; - is standard input.
        prompts: A file of many prompts: one a line, a JSON list, or JSON lines; - is standard input.
        prompt_cache: A file that keeps what is computed for the prompt. It is read if it exists, and then written.
        json: Print each reply as a line of JSON, with its token ids and statistics.
        encoding: That of the prompts' file or piped text, such as gbk, if it is neither Unicode nor Windows-1252.
    """

    prompt: str | None = None
    prompt_file: Path | None = None
    prompts: Path | None = None
    prompt_cache: Path | None = None
    json: bool = False
    encoding: str | None = None

    def read(self) -> Any:
        if self.prompts is not None:
            if self.prompt is not None or self.prompt_file is not None:
                raise LitCacheError("--prompts cannot go with --prompt or --prompt_file. Give one of them.")
            return inputs.read_prompts(self.prompts, self.encoding)
        if self.prompt_file is None:
            document = inputs.piped_text(required=self.prompt is None, encoding=self.encoding)
        elif not (document := inputs.read_file_or_stdin(self.prompt_file, self.encoding)).strip():
            raise LitCacheError(f"{self.prompt_file} is empty. Check the path.")
        if document.strip():
            return Question(document, self.prompt) if self.prompt else document.removesuffix("\n")
        if not self.prompt:
            raise LitCacheError('There is no prompt. Give --prompt "...", --prompt_file or --prompts, or pipe text in.')
        return self.prompt


def main(argv: Sequence[str]) -> None:
    command = Command("generate", "Reply to a prompt, or to a file of prompts.")
    command.add("Input and output", InputAndOutput)
    shared.add_decoding_options(command)
    shared.add_model_options(command, several_devices=True)
    command.parse(argv)
    io = InputAndOutput(**command.arguments(InputAndOutput))
    options = shared.generation_options(command)
    if options.logprobs is not None and not io.json:
        raise LitCacheError("--logprobs are printed only as JSON. Add --json.")
    if io.prompt_cache is not None and not command.values["prefix_reuse"]:
        raise LitCacheError("--prompt_cache needs --prefix_reuse. Leave one out.")
    prompt = io.read() if is_first_process() else None

    if io.prompts is None and io.prompt_cache is None and options.num_samples == 1:
        command.values["prefix_reuse"] = False  # no later prompt will come, and checkpoints take time
    session = shared.load_session(command)
    job = session.job(session.model.ranks.decide(prompt), options)
    cache = None if io.prompt_cache is None else as_path(io.prompt_cache)
    replaceable = cache is not None and _open_cache(session, job, cache)
    (_print_one if job.gives_one else _print_many)(session, job, io.json)
    if cache is not None and replaceable:
        session.save_cache(cache)


def _open_cache(session: Session, job: Job, path: Path) -> bool:
    """Loads the file if there is one. Returns whether it may be written afterwards without a loss."""
    if session.model.ranks.decide(not path.exists() or not path.stat().st_size):
        if not is_first_process():
            return True
        with replacing(path) as temporary:  # finds out now, not after a long prefill, if it cannot be written
            temporary.touch()
        path.unlink()
        return True
    loaded = session.load_cache(path)
    if loaded.note:
        shared.report(f"litcache: {path} holds a chat, so it is only read.")
        return False
    if loaded.length > 2 * next(iter(job)).prompt_length + job.options.max_new_tokens:
        shared.report(
            f"litcache: {path} holds a much longer text ({loaded.length} tokens), so it is left as it is. "
            "The model sees only the prompt: give the text again with each question."
        )
        return False
    return True


def _as_json(reply: Completion) -> str:
    return json.dumps(asdict(reply))


def _print_one(session: Session, job: Job, as_json: bool) -> None:
    stream, ending = session.stream(job), ""
    try:
        for piece in stream:
            if not as_json:
                shared.write(piece)
                ending = "\n"
        ending = "" if as_json else "\n"
    finally:
        shared.write(ending)
    assert stream.completion is not None
    if as_json:
        shared.write(_as_json(stream.completion) + "\n")
    shared.report(shared.statistics(stream.completion, session.is_drafting))


def _print_many(session: Session, job: Job, as_json: bool) -> None:
    totals, start = shared.Totals(), time.perf_counter()
    with tqdm(total=len(job), unit="reply", leave=False, disable=None if is_first_process() else True) as progress:
        for reply in session.completions(job):
            with tqdm.external_write_mode(sys.stdout):
                shared.write((_as_json(reply) if as_json else "\n" * bool(totals.replies) + reply.text) + "\n")
            totals.add(reply)
            progress.update()
    shared.report(totals.statistics(time.perf_counter() - start, session.is_drafting))
