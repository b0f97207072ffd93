"""What a drafter learns from: prompts drawn from the user's rows, and the target's own replies to them."""

import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from lightning_fabric import Fabric

from litcache.errors import LitCacheError
from litcache.files import parse_json, read_text, replacing
from litcache.finetune.examples import MAX_HELD_OUT, Example, hold_out
from litcache.finetune.options import DraftArgs, TrainingOptions
from litcache.finetune.plan import TrainingPlan
from litcache.finetune.rows import RowList, TrainingRow, name_places
from litcache.loading import LoadedModel
from litcache.model.fingerprint import fingerprint
from litcache.progress import ProgressReport, say
from litcache.text.prompts import escaped_messages, render_messages
from litcache.text.windows import TooManyTokensError

TargetReplies = Callable[[list[list[int]], int], Iterator[list[int]]]  # from the ids of prompts, and a length

REPLIES_FILE = "logs/replies.json"

_PROMPT_LENGTH = 2048
_TEXT_PROMPT_LENGTH = 64  # a plain text is cut into prompts of so many tokens, which the model continues


def choose_prompts(loaded: LoadedModel, plan: TrainingPlan[DraftArgs]) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the prompts for training, and those for validation. None occurs twice."""
    drawer = _PromptDrawer(loaded, plan.options)
    validation = drawer.draw(plan.rows.validation or RowList(), MAX_HELD_OUT)
    training = drawer.draw(plan.rows.train, plan.method.max_prompts)
    if not validation:
        held = hold_out(len(training), plan.options) or {0}
        validation = [prompt for index, prompt in enumerate(training) if index in held]
        training = [prompt for index, prompt in enumerate(training) if index not in held]
    if not training or not validation:
        raise LitCacheError(f"A drafter needs at least two different prompts of up to {drawer.limit} tokens. Add some.")
    return training, validation


def with_replies(
    fabric: Fabric, loaded: LoadedModel, prompts: list[list[int]], plan: TrainingPlan[DraftArgs], replies: TargetReplies
) -> list[Example]:
    """Returns each prompt with the target's reply.

    The replies are kept in the run's folder, since another batch may round differently, and resuming needs the same.
    """
    path = plan.folder.path / REPLIES_FILE
    length = plan.method.max_new_tokens
    asked = {"model": fingerprint(loaded.model), "max_new_tokens": length, "prompts": prompts}
    stored: Any = {}
    if fabric.is_global_zero and path.exists():
        stored = parse_json(read_text(path), str(path))
    stored = fabric.broadcast(stored)
    if isinstance(stored, dict) and asked.items() <= stored.items():
        answers = stored["replies"]
    elif stored:
        raise LitCacheError(f"The run in {plan.folder.path} had another model or other prompts. Use a new out_dir.")
    else:
        answers = _ask_target(fabric, prompts, length, replies)
        if fabric.is_global_zero:
            with replacing(path) as temporary:
                temporary.write_text(json.dumps(asked | {"replies": answers}))
    examples = []
    for prompt, answer in zip(prompts, answers, strict=True):
        ids = prompt + answer
        examples.append(Example.of(ids, [range(len(prompt), len(ids))]))
    return examples


def _ask_target(fabric: Fabric, prompts: list[list[int]], length: int, replies: TargetReplies) -> list[list[int]]:
    """Has the target reply to every prompt. Each process takes a share of them, and all get all the replies."""
    processes = fabric.world_size
    own_prompts = prompts[fabric.global_rank :: processes]
    if fabric.is_global_zero:
        say(f"The model is replying to {len(prompts)} prompts.")
    own_replies = []
    if own_prompts:
        with ProgressReport("Replying", len(own_prompts), "prompts") as progress:
            for reply in replies(own_prompts, length):
                own_replies.append(reply)
                progress.advance()
    shares = [fabric.broadcast(own_replies, rank) for rank in range(processes)]
    return [shares[index % processes][index // processes] for index in range(len(prompts))]


class _PromptDrawer:
    """Draws prompts from rows at random, and never the same one twice."""

    def __init__(self, loaded: LoadedModel, options: TrainingOptions) -> None:
        self._tokenizer = loaded.assets.require_tokenizer()
        self._options = options
        self._seen: set[tuple[int, ...]] = set()
        self.limit = min(options.train.max_seq_length or _PROMPT_LENGTH, loaded.model.max_seq_length - 2)

    def draw(self, rows: RowList, count: int) -> list[list[int]]:
        prompts: list[list[int]] = []
        too_long = []
        for index in np.random.default_rng(self._options.loop.seed).permutation(len(rows)):
            if len(prompts) >= count:
                break
            row = rows[index]
            try:
                self._add_new(self._prompts_of(row), prompts, count)
            except TooManyTokensError:
                too_long.append(row.place)
            except LitCacheError as error:
                raise LitCacheError(f"{row.place}: {error}") from error
        if too_long:
            problem = f"{len(too_long)} prompts are left out, as longer than train.max_seq_length ({self.limit} tokens)"
            warnings.warn(f"{problem}: {name_places(too_long)}.", stacklevel=2)
        return prompts

    def _add_new(self, candidates: Iterator[list[int]], prompts: list[list[int]], count: int) -> None:
        for ids in candidates:
            if len(ids) > self.limit:
                raise TooManyTokensError(len(ids))
            if tuple(ids) not in self._seen:
                self._seen.add(tuple(ids))
                prompts.append(ids)
            if len(prompts) >= count:
                return

    def _prompts_of(self, row: TrainingRow) -> Iterator[list[int]]:
        """A conversation gives one prompt, without its last replies. A text gives one for each piece."""
        tokenizer = self._tokenizer
        messages = list(row.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            ids = tokenizer.encode_array(row.text)
            length = min(_TEXT_PROMPT_LENGTH, self.limit)
            for start in range(0, len(ids), length):
                yield ids[start : start + length].tolist()
        elif self._options.data.raw or not tokenizer.chat_template:
            yield tokenizer.encode_marked(messages[-1]["content"], True, limit=self.limit)[0]
        else:
            variables = {**(self._options.data.template_kwargs or {}), "tools": row.tools}
            text = render_messages(tokenizer, escaped_messages(messages, tokenizer), variables)
            yield tokenizer.encode_escaped(text, [], self.limit)[0]
