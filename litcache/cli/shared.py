"""What the commands that decode have in common."""

import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from litcache.api import LLM
from litcache.cli.parser import Command
from litcache.devices import choose_device
from litcache.errors import LitCacheError
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Completion
from litcache.load_options import Placement
from litcache.ranks import expect_processes, is_first_process
from litcache.session import Session

# Fewer tokens than this are computed again without a word, since some templates rewrite a few in every turn.
_NOTABLE_MISS = 16


@dataclass
class AdapterFlags:
    """These options load several LoRAs on one model.

    Args:
        adapters: NAME=PATH, where the path is a LoRA's folder or Hugging Face id. On the server, a request's model
            name chooses one; in other commands, --adapter NAME does.
    """

    adapters: Sequence[str] | None = None

    def by_name(self) -> dict[str, str]:
        """The adapters as `LLM.load` takes them. A YAML file may give that form too."""
        given: Any = self.adapters or []
        if isinstance(given, dict):
            return given
        places: dict[str, str] = {}
        for entry in given:
            name, _, place = entry.partition("=")
            if not name or not place:
                raise LitCacheError(f"--adapters takes NAME=PATH, such as sql=out/sql, not {entry[:100]!r}.")
            if name in places:
                raise LitCacheError(f"--adapters has the name {name!r} twice. Give each adapter its own.")
            places[name] = place
        return places


def add_decoding_options(command: Command, skip: Collection[str] = ()) -> None:
    command.add("Decoding", LLM.complete, skip={"logits_processor", "adapter", *skip})


def add_model_options(command: Command, skip: Collection[str] = (), *, several_devices: bool = False) -> None:
    command.add("Model and caches", LLM.load, skip={"distribute", "adapters", *skip})
    if "adapters" not in skip:
        command.add("Named adapters", AdapterFlags)
    others = ("devices", "generate_strategy", "num_nodes") if several_devices else ()
    command.add("Devices", LLM.distribute, only=("accelerator", *others))


def generation_options(command: Command) -> GenerationOptions:
    """The decoding flags, checked before a model is fetched."""
    arguments = command.arguments(LLM.complete)
    arguments.pop("prompt", None)
    return GenerationOptions(**arguments, adapter=chosen_adapter(command))


def _named_adapters(command: Command) -> dict[str, str]:
    return AdapterFlags(command.values.get("adapters")).by_name()


def chosen_adapter(command: Command) -> str | None:
    """The name that --adapter gives, if it is one of --adapters. Otherwise that flag is a path."""
    given: str | None = command.values["adapter"]
    return given if given in _named_adapters(command) else None


def warn_of_unused_adapters(command: Command) -> None:
    """Warns if --adapters has loaded some and --adapter chooses none, in a command that offers no later choice."""
    if _named_adapters(command) and chosen_adapter(command) is None:
        warnings.warn("None of --adapters is used. Choose one with --adapter NAME.", stacklevel=1)


def expect_devices(command: Command) -> None:
    """Notes how many processes the flags ask for, so that only the first reads and prints, even before the launch."""
    unset: dict[str, Any] = {"precision": None, "quantize": None, "fixed_kv_cache_size": None}
    placement = Placement(**command.arguments(LLM.distribute), **unset)
    devices, nodes = placement.device_counts(choose_device(placement.accelerator))
    expect_processes(devices * nodes)


def load_session(command: Command, **options: Any) -> Session:
    """Loads and places the model. The flags have the names and defaults of `LLM`'s arguments."""
    choose_device(command.values["accelerator"])
    given = command.arguments(LLM.load)
    given["adapters"] = _named_adapters(command)
    if chosen_adapter(command) is not None:
        given["adapter"] = None
    with torch.random.fork_rng(devices=[]):  # every rank must draw the same random weights
        torch.default_generator.manual_seed(0)
        llm = LLM.load(command.values["model"], distribute=None, **given, **options)
    llm.distribute(**command.arguments(LLM.distribute))
    caches = llm.session.loop.cache_options
    if "kv_cache" in given and given["kv_cache"] is None and caches.kv_cache is not None:
        report(f"As in finetuning: --kv_cache {caches.kv_cache} --kv_budget {caches.kv_budget}; dense is exact.")
    return llm.session


def write(text: str) -> None:
    """Prints a result to standard output, once however many processes there are."""
    if is_first_process():
        print(text, end="", flush=True)


def report(line: str) -> None:
    """Prints a line about the run to standard error, once however many processes there are."""
    if is_first_process():
        print(line, file=sys.stderr, flush=True)


def statistics(reply: Completion, drafting: bool) -> str:
    """The line that tells what one reply cost."""
    prefill = f"{reply.prompt_tokens} prompt tokens ({_reuse(reply)}) in {reply.prefill_seconds:.2f} s"
    decode = f"{len(reply.token_ids)} new tokens"
    if reply.steps:
        decoded = len(reply.token_ids) - 1  # the first comes from the prefill
        decode += f", {decoded / reply.decode_seconds:.1f} a second"
        if drafting:
            decode += f", {decoded / reply.steps:.2f} tokens a step"
    return f"[{prefill} | {decode} | {reply.finish_reason} | {reply.backend}]"


def _reuse(reply: Completion) -> str:
    if reply.compressed_tokens:
        return f"{reply.cached_tokens} cached, {reply.compressed_tokens} of them lossy"
    if reply.missed_tokens < _NOTABLE_MISS:
        return f"{reply.cached_tokens} cached"
    return f"{reply.cached_tokens} cached, {reply.missed_tokens} computed again: {reply.miss_reason.replace('_', ' ')}"


@dataclass
class Totals:
    """Sums over the replies to a batch of prompts."""

    replies: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    steps: int = 0
    backend: str = ""

    def add(self, reply: Completion) -> None:
        self.replies += 1
        self.prompt_tokens += reply.prompt_tokens
        self.cached_tokens += reply.cached_tokens
        self.new_tokens += len(reply.token_ids)
        self.steps += reply.steps
        self.backend = reply.backend

    def statistics(self, seconds: float, drafting: bool) -> str:
        """The line that tells what all the replies cost."""
        prefill = f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached)"
        decode = f"{self.new_tokens} new tokens, {self.new_tokens / seconds:.1f} a second"
        if drafting and self.steps:
            decoded = self.new_tokens - self.replies  # each one's first comes from its prefill
            decode += f", {decoded / self.steps:.2f} tokens a step"
        return f"[{self.replies} replies in {seconds:.1f} s | {prefill} | {decode} | {self.backend}]"
