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
from litcache.cli.compressing import CompressionFlags, DocumentCompression
from litcache.cli.parser import Command
from litcache.cli.prompt_cache import PromptCache
from litcache.errors import LitCacheError
from litcache.files import as_path
from litcache.generate.job import Job
from litcache.generate.request import Completion
from litcache.generate.stream import Stream
from litcache.ranks import is_first_process
from litcache.session import Session
from litcache.text.prompts import Question


@dataclass
class InputAndOutput:
    """These options say where the prompts come from, and how the replies are printed.

    Args:
        prompt: The text to reply to. With piped text or prompt_file, a question that follows that text.
        prompt_file: A file that holds one long prompt; - is standard input.
        prompts: A file of many prompts: one a line, a JSON list, or JSON lines; - is standard input.
        prompt_cache: A file that keeps what is computed for the prompt. It is read if it exists, and then written.
        json: Print each reply as a line of JSON, with its token ids and statistics.
        encoding: The encoding of the file or piped text, such as gbk, if it is neither Unicode nor Windows-1252.
    """

    prompt: str | None = None
    prompt_file: Path | None = None
    prompts: Path | None = None
    prompt_cache: Path | None = None
    json: bool = False
    encoding: str | None = None

    def read(self) -> Any:
        """The prompt, or with `prompts` a list of them."""
        if self.prompts is not None:
            if self.prompt is not None or self.prompt_file is not None:
                raise LitCacheError("--prompts cannot go with --prompt or --prompt_file. Give one of them.")
            return inputs.read_prompts(self.prompts, self.encoding)
        document = self._read_document()
        if document.strip():
            return Question(document, self.prompt) if self.prompt else document.removesuffix("\n")
        if not self.prompt:
            raise LitCacheError('There is no prompt. Give --prompt "...", --prompt_file or --prompts, or pipe text in.')
        return self.prompt

    def has_document(self, prompt: Any) -> bool:
        """Whether what `read` gave begins with the text of a file or a pipe."""
        return isinstance(prompt, Question) or (self.prompts is None and not self.prompt)

    def _read_document(self) -> str:
        if self.prompt_file is None:
            return inputs.piped_text(required=self.prompt is None, encoding=self.encoding)
        document = inputs.read_file_or_stdin(self.prompt_file, self.encoding)
        if not document.strip():
            raise LitCacheError(f"{self.prompt_file} is empty. Check the path.")
        return document


def main(argv: Sequence[str]) -> None:
    command = Command("generate", "Reply to a prompt, or to a file of prompts.")
    command.add("Input and output", InputAndOutput)
    command.add("Compression", CompressionFlags)
    shared.add_decoding_options(command)
    shared.add_model_options(command, several_devices=True)
    command.parse(argv)
    shared.expect_devices(command)
    io = InputAndOutput(**command.arguments(InputAndOutput))
    options = shared.generation_options(command)
    shared.warn_of_unused_adapters(command)
    if options.logprobs is not None and not io.json:
        raise LitCacheError("--logprobs are printed only as JSON. Add --json.")
    if io.prompt_cache is not None and not command.values["prefix_reuse"]:
        raise LitCacheError("--prompt_cache needs --prefix_reuse. Leave one out.")
    flags = CompressionFlags(**command.arguments(CompressionFlags))
    compression = DocumentCompression(flags) if flags.are_given else None
    prompt = io.read() if is_first_process() else None  # now, so that a mistake shows before the model is fetched
    if compression is not None and prompt is not None and not io.has_document(prompt):
        raise LitCacheError("--compress and --keep act on a long text. Give it with --prompt_file, or pipe it in.")

    reuses_a_prefix = io.prompts is not None or io.prompt_cache is not None or compression is not None
    if not reuses_a_prefix and command.values["cache_dir"] is None and options.num_samples == 1:
        command.values["prefix_reuse"] = False  # no later prompt will come, and checkpoints take time
    session = shared.load_session(command)
    if prompt is None and is_first_process():  # the launch has shown that a rank variable was another program's
        prompt = io.read()
    prompt = session.model.ranks.decide(prompt)
    job = session.job(prompt, options)

    cache = None if io.prompt_cache is None else PromptCache(session, job, as_path(io.prompt_cache))
    if compression is None:
        _reply_with_cache(session, job, cache, as_json=io.json)
        return
    document = prompt.document if isinstance(prompt, Question) else str(prompt)
    is_new = compression.apply(session, job, document, cache.loaded if cache else None)
    if cache is None and command.values["cache_dir"] is not None:
        shared.report("litcache: --cache_dir keeps no compressed text. To compress only once, add --prompt_cache FILE.")
    if cache is not None and is_new:
        cache.save_compressed()  # before the question, which would only add to its size
    _reply(session, job, as_json=io.json)


def _reply_with_cache(session: Session, job: Job, cache: PromptCache | None, as_json: bool) -> None:
    if cache is not None:
        cache.protect_if_compressed()
    _reply(session, job, as_json)
    if cache is not None:
        cache.save()


def _reply(session: Session, job: Job, as_json: bool) -> None:
    if job.gives_one:
        _print_one(session, job, as_json)
    else:
        _print_many(session, job, as_json)


def _as_json(reply: Completion) -> str:
    return json.dumps(asdict(reply))


def _print_one(session: Session, job: Job, as_json: bool) -> None:
    if as_json:
        (reply,) = session.completions(job)
        shared.write(_as_json(reply) + "\n")
    else:
        reply = _print_stream(session.stream(job))
    shared.report(shared.statistics(reply, session.is_drafting))


def _print_stream(stream: Stream) -> Completion:
    """Prints the text as it comes, and ends its line even if the reply is cut short."""
    has_begun = False
    try:
        for piece in stream:
            shared.write(piece)
            has_begun = True
    finally:
        if has_begun or stream.completion is not None:
            shared.write("\n")
    assert stream.completion is not None
    return stream.completion


def _print_many(session: Session, job: Job, as_json: bool) -> None:
    totals = shared.Totals()
    start = time.perf_counter()
    disable_bar = None if is_first_process() else True  # None leaves it to tqdm, which shows it on a terminal
    with tqdm(total=len(job), unit="reply", leave=False, disable=disable_bar) as progress:
        for reply in session.completions(job):
            with tqdm.external_write_mode(sys.stdout):
                if totals.replies > 0 and not as_json:
                    shared.write("\n")
                text = _as_json(reply) if as_json else reply.text
                shared.write(text + "\n")
            totals.add(reply)
            progress.update()
    shared.report(totals.statistics(time.perf_counter() - start, session.is_drafting))
