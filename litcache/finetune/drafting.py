"""Training a DFlash drafter on the target's own replies."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor
from tqdm import tqdm

from litcache.checkpoint.hub import CONFIG_FILE
from litcache.drafters.dflash.files import dflash_files
from litcache.drafters.dflash.model import DFlash, DFlashConfig, default_layer_ids
from litcache.errors import LitCacheError
from litcache.files import parse_json, read_text, replacing, staging
from litcache.finetune.blocks import BlockFilling
from litcache.finetune.examples import MAX_HELD_OUT, Example, hold_out
from litcache.finetune.loop import Task, say, train
from litcache.finetune.options import DraftArgs
from litcache.finetune.plan import TrainingPlan
from litcache.finetune.replica import launch
from litcache.finetune.rows import TrainingRow, name_places
from litcache.finetune.state import Metrics
from litcache.gpt import GPT
from litcache.loading import LoadedModel
from litcache.model.config import Config
from litcache.model.fingerprint import fingerprint
from litcache.text.prompts import encode_prompt
from litcache.text.tokenizer import Tokenizer

Replies = Callable[[list[list[int]], int], Iterator[list[int]]]  # from the ids of prompts, and a length

REPLIES_FILE = "logs/replies.json"

_TEXT_PROMPT = 64  # tokens of a plain text, which the model continues
_PATIENCE = 2  # validations
_WORTHWHILE = 1.005


@torch.inference_mode(False)
def train_draft(loaded: LoadedModel, plan: TrainingPlan[DraftArgs], replies: Replies) -> list[Metrics]:
    training, validation = _prompts(loaded, plan)
    config = _config(loaded.model, plan.method)
    fabric = launch(plan.options)
    loaded.model.to(fabric.device)
    examples = _examples(fabric, training + validation, plan, replies, fingerprint(loaded.model))
    train_set, held_out = (
        [x for x in part if x.trained.sum() > 1] for part in (examples[: len(training)], examples[len(training) :])
    )
    if not train_set or not held_out:
        raise LitCacheError(
            "The model's replies are a single token long, so there is nothing to draft. Check the data."
        )
    config.vocabulary, config.mask_token_id = _vocabulary(train_set, plan.method, loaded)
    torch.manual_seed(plan.options.loop.seed)
    task = _Drafting(loaded.model, DFlash(config), train_set, held_out, plan)
    _, history = train(fabric, task, plan.options, plan.folder)
    if fabric.is_global_zero:
        say(f"Saved in {plan.folder.path}, at {max(_rates(history)):.2f} tokens a step on held-out prompts.")
    fabric.barrier()
    return history


def _prompts(loaded: LoadedModel, plan: TrainingPlan[DraftArgs]) -> tuple[list[list[int]], list[list[int]]]:
    """For training and for validation. None occurs twice."""
    tokenizer, options = loaded.assets.require_tokenizer(), plan.options
    limit = min(options.train.max_seq_length or 2048, loaded.model.max_seq_length - 2)
    seen: set[tuple[int, ...]] = set()

    def draw(rows: Sequence[TrainingRow], count: int) -> list[list[int]]:
        prompts, too_long = list[list[int]](), []
        for index in np.random.default_rng(options.loop.seed).permutation(len(rows)):
            if len(prompts) >= count:
                break
            for ids in _encode(rows[index], tokenizer, options.data.raw, min(_TEXT_PROMPT, limit)):
                if len(ids) > limit:
                    too_long.append(rows[index].place)
                elif tuple(ids) not in seen and len(prompts) < count:
                    seen.add(tuple(ids))
                    prompts.append(ids)
        if too_long:
            problem = f"{len(too_long)} prompts are left out, as longer than train.max_seq_length ({limit} tokens)"
            warnings.warn(f"{problem}: {name_places(too_long)}.", stacklevel=2)
        return prompts

    validation = draw(plan.rows.validation or [], MAX_HELD_OUT)
    training = draw(plan.rows.train, plan.method.max_prompts)
    if not validation:
        held = hold_out(len(training), options) or {0}
        training, validation = ([x for i, x in enumerate(training) if (i in held) == side] for side in (False, True))
    if not training or not validation:
        raise LitCacheError(f"A drafter needs at least two different prompts of up to {limit} tokens. Add some.")
    return training, validation


def _encode(row: TrainingRow, tokenizer: Tokenizer, raw: bool, piece: int) -> list[list[int]]:
    messages = list(row.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    try:
        if not messages:
            ids = tokenizer.encode(row.text)
            return [ids[start : start + piece] for start in range(0, len(ids), piece)]
        if raw or not tokenizer.chat_template:
            return [tokenizer.encode(messages[-1]["content"])]
        return [encode_prompt(tokenizer, messages, None, False, {"tools": row.tools}).ids]
    except LitCacheError as error:
        raise LitCacheError(f"{row.place}: {error}") from error


def _examples(
    fabric: Fabric, prompts: list[list[int]], plan: TrainingPlan[DraftArgs], replies: Replies, model: str
) -> list[Example]:
    """The replies are kept, since a batch rounds differently on another run, and resuming needs the same ones."""
    path, length = plan.folder.path / REPLIES_FILE, plan.method.max_new_tokens
    asked = {"model": model, "max_new_tokens": length, "prompts": prompts}
    stored: Any = fabric.broadcast(
        parse_json(read_text(path), str(path)) if fabric.is_global_zero and path.exists() else {}
    )
    if isinstance(stored, dict) and asked.items() <= stored.items():
        answers = stored["replies"]
    elif stored:
        raise LitCacheError(f"The run in {plan.folder.path} had another model or other prompts. Use a new out_dir.")
    else:
        own, world = prompts[fabric.global_rank :: fabric.world_size], fabric.world_size
        if fabric.is_global_zero:
            say(f"The model is replying to {len(prompts)} prompts.")
        hidden = None if fabric.is_global_zero else True
        made = list(tqdm(replies(own, length), total=len(own), unit="reply", disable=hidden)) if own else []
        shares = [fabric.broadcast(made, rank) for rank in range(world)]
        answers = [shares[index % world][index // world] for index in range(len(prompts))]
        if fabric.is_global_zero:
            with replacing(path) as temporary:
                temporary.write_text(json.dumps(asked | {"replies": answers}))
    return [Example.of(p + a, [range(len(p), len(p) + len(a))]) for p, a in zip(prompts, answers, strict=True)]


def _config(target: GPT, given: DraftArgs) -> DFlashConfig:
    theirs = target.config
    layers = Config(
        block_size=theirs.block_size,
        vocab_size=theirs.vocab_size,
        n_layer=given.draft_layers,
        n_embd=theirs.n_embd,
        n_head=theirs.n_head,
        n_query_groups=theirs.n_query_groups,
        head_size=theirs.head_size + theirs.head_size % 2,
        intermediate_size=min(theirs.intermediate_size, 3 * theirs.n_embd),
        norm_qk="head",
        norm_eps=1e-6,
    )
    ids = sorted({min(max(index, 0), theirs.n_layer - 1) for index in default_layer_ids(theirs.n_layer, 5)})
    return DFlashConfig(
        layers=layers, target_layers=theirs.n_layer, target_layer_ids=ids, block_size=given.block_size, mask_token_id=0
    )


def _vocabulary(examples: Iterable[Example], given: DraftArgs, loaded: LoadedModel) -> tuple[list[int] | None, int]:
    """The frequent tokens, and as the mask the rarest; a special one if any is unused."""
    counts = Counter(token for example in examples for token in example.ids[example.trained].tolist())
    special = loaded.assets.require_tokenizer().special_tokens
    mask = min(range(loaded.model.config.vocab_size), key=lambda token: (counts[token], token not in special))
    return sorted(token for token, _ in counts.most_common(given.draft_vocab_size)) or None, mask


def _rates(history: Sequence[Metrics]) -> list[float]:
    return [row["tokens_per_step"] for row in history if "tokens_per_step" in row]


class _Drafting(Task):
    columns = ("tokens_per_step",)

    def __init__(
        self, target: GPT, drafter: DFlash, train: list[Example], held_out: list[Example], plan: TrainingPlan[DraftArgs]
    ) -> None:
        norm = target.transformer.ln_f
        with torch.no_grad():  # the head expects the scale of the target's own final norm
            drafter.get_parameter("transformer.ln_f.weight").copy_(norm.weight + norm.offset)
        self.objective = self._filling = BlockFilling(drafter, target, plan.method.anchors)
        self.train, self.validation, self._held_out = train, [], held_out
        self.default_lr = 2e-3 * min(1, 576 / target.config.n_embd)
        self.identity = asdict(plan.method)
        self._folder: Path = plan.folder.path
        self._dtype = torch.float32 if target.weights_dtype.itemsize > 2 else torch.bfloat16

    def review(self, weights: Mapping[str, Tensor], history: Sequence[Metrics]) -> Metrics:
        with torch.device("meta"):
            drafter = DFlash(self._filling.drafter.config)
        drafter.load_state_dict({name.removeprefix("drafter."): x for name, x in weights.items()}, assign=True)
        rate = self._filling.tokens_per_step(drafter, self._held_out)
        say(f"  {rate:.2f} tokens a step")
        if rate > max(_rates(history), default=-math.inf):
            with staging(self._folder, last=[CONFIG_FILE]) as temporary:
                temporary.mkdir()
                for name, content in dflash_files(drafter, self._dtype).items():
                    (temporary / name).write_bytes(content)
        return {"tokens_per_step": rate}

    def is_finished(self, history: Sequence[Metrics]) -> bool:
        rates = _rates(history)
        return len(rates) > _PATIENCE and max(rates[-_PATIENCE:]) < _WORTHWHILE * max(rates[:-_PATIENCE])
