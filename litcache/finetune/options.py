"""The options of training. Each field is a keyword of `LLM.finetune` and a flag of the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from litcache.adapters.lora import ROLES
from litcache.caches.select import CacheChoice
from litcache.devices import weight_dtype
from litcache.drafters.base import MAX_DRAFT
from litcache.errors import LitCacheError, check_choice, check_integer, check_number

METHODS = ("lora", "adapter", "adapter_v2", "full")

_MAX_RANK = 4096


def _check_integers(options: object, prefix: str, **minimums: int) -> None:
    """Checks each field against its minimum. A field may be None only if that is its default."""
    for name, minimum in minimums.items():
        value = getattr(options, name)
        default = getattr(type(options), name)
        if value is not None or default is not None:
            check_integer(prefix + name, value, minimum)


@dataclass(frozen=True)
class DataArgs:
    """These options say how the data is read.

    Args:
        prompt_column: The column or key that holds the prompt, if it has none of the usual names.
        response_column: The column that holds the reply.
        text_column: The column that holds plain text, all of which is trained on.
        val_data: A file of examples for validation. Without one, some of the data is held out.
        val_split_fraction: The share that is held out, up to 200 examples; 0 is none.
        raw: Skip the chat template, and join prompt and reply as they are. The result then continues text.
        template_kwargs: More variables for the chat template, such as enable_thinking. The result keeps them as its
            defaults.
        encoding: The encoding of the data files, such as gbk or cp1251, if it is not UTF or Windows-1252.
    """

    prompt_column: str | None = None
    response_column: str | None = None
    text_column: str | None = None
    val_data: str | Path | None = None
    val_split_fraction: float = 0.05
    raw: bool = False
    template_kwargs: Mapping[str, Any] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_number("val_split_fraction", self.val_split_fraction, maximum=0.5)
        for name in ("prompt_column", "response_column", "text_column"):
            if not isinstance(getattr(self, name), str | None):
                raise LitCacheError(f"{name} must be a column's name, not {getattr(self, name)!r}.")
        if not isinstance(self.encoding, str | None):
            raise LitCacheError(f"encoding must be a name such as utf-8, not {self.encoding!r}.")
        if not isinstance(self.template_kwargs, Mapping | None):
            raise LitCacheError(f"template_kwargs must be a dict, not {self.template_kwargs!r}.")
        if self.template_kwargs and self.raw:
            raise LitCacheError("template_kwargs cannot be used, because raw skips the chat template. Leave one out.")
        if self.text_column is not None and (self.prompt_column or self.response_column):
            raise LitCacheError("text_column cannot go with prompt_column or response_column. Leave one out.")


@dataclass(frozen=True)
class TrainArgs:
    """These options, given under `train`, set the steps and the batches.

    Args:
        epochs: Passes over the data. Defaults to as many as max_steps takes, or else to 3; for a drafter, 6.
        max_steps: The most optimiser steps.
        global_batch_size: Examples in one optimiser step, over all devices.
        micro_batch_size: Examples in memory at once on a device. Defaults to as many as make 1,024 tokens on a CPU
            and 4,096 elsewhere.
        max_seq_length: Longer examples are cut, and plain text is split, at this many tokens. Defaults to 2,048 for
            examples and 256 for text, or to four times kv_budget if that is more.
        lr_warmup_steps: Defaults to a tenth of the steps, and at most 100.
        min_lr: Where the cosine schedule ends. Defaults to a tenth of lr.
        max_norm: Gradients are scaled down to this norm.
        save_interval: Steps between saves of the state that resume reads. Defaults to about two minutes.
        log_interval: Steps between rows of logs/metrics.csv.
    """

    epochs: int | None = None
    max_steps: int | None = None
    global_batch_size: int = 8
    micro_batch_size: int | None = None
    max_seq_length: int | None = None
    lr_warmup_steps: int | None = None
    min_lr: float | None = None
    max_norm: float = 1.0
    save_interval: int | None = None
    log_interval: int = 1

    def __post_init__(self) -> None:
        _check_integers(self, "train.", epochs=1, max_steps=1, global_batch_size=1, micro_batch_size=1)
        _check_integers(self, "train.", max_seq_length=2, lr_warmup_steps=0, save_interval=1, log_interval=1)
        check_number("train.min_lr", self.min_lr or 0)
        check_number("train.max_norm", self.max_norm, above=True)


@dataclass(frozen=True)
class EvalArgs:
    """These options, given under `eval`, set the validations.

    Args:
        interval: Steps between validations; the last step always has one.
        max_new_tokens: The length of the sample reply that each validation prints; 0 is none.
    """

    interval: int = 100
    max_new_tokens: int = 64

    def __post_init__(self) -> None:
        _check_integers(self, "eval.", interval=1, max_new_tokens=0)


@dataclass(frozen=True)
class LoopArgs:
    """These options set the optimiser and the devices.

    Args:
        lr: The peak learning rate of AdamW. The default suits the method and the model's width.
        weight_decay: AdamW's weight decay, which acts on matrices only.
        seed: Fixes the first weights, the split, the order of examples and dropout.
        resume: Carry on from the state saved in out_dir, if there is one.
        activation_checkpointing: Compute each block again on the way back: far less memory, and a third more time.
        precision: 32-true, bf16-mixed or 16-mixed. Defaults to mixed where the hardware has instructions for it.
        accelerator: "auto" is CUDA if there is such a device, and otherwise the CPU.
        devices: The devices on each node. Each runs the whole program again, as Lightning Fabric does.
        num_nodes: The number of machines.
        strategy: For several devices: "ddp" gives each the whole model, and "fsdp" a share of it.
    """

    lr: float | None = None
    weight_decay: float = 0.01
    seed: int = 1337
    resume: bool = False
    activation_checkpointing: bool = False
    precision: str | int | None = None
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    devices: int = 1
    num_nodes: int = 1
    strategy: Literal["ddp", "fsdp"] = "ddp"

    def __post_init__(self) -> None:
        if self.lr is not None:
            check_number("lr", self.lr, above=True)
        check_number("weight_decay", self.weight_decay)
        check_integer("seed", self.seed, minimum=0, maximum=2**63 - 1)
        _check_integers(self, "", devices=1, num_nodes=1)
        check_choice("strategy", self.strategy, ("ddp", "fsdp"))
        weight_dtype(self.precision)


@dataclass(frozen=True)
class MethodArgs:
    """These options say which weights finetuning trains.

    Args:
        method: What is trained. Defaults to lora; to the method of the model's adapter, if it has one; and to full
            for random weights.
        lora_r: The rank of each update.
        lora_alpha: Updates are multiplied by this over the rank. Defaults to twice the rank.
        lora_dropout: The dropout on the input of each update.
        lora_query: Adapt the queries, of softmax attention and of the delta rule.
        lora_key: Adapt the keys.
        lora_value: Adapt the values.
        lora_projection: Adapt the output projections, and the delta rule's gates.
        lora_mlp: Adapt the MLPs; in a mixture of experts, only the shared expert.
        lora_head: Adapt the head.
        lora_targets: In place of those six, the checkpoint's own names of layers, as in q_proj,v_proj.
        adapter_prompt_length: The length of the learned prefix.
        adapter_start_layer: The first block that has a prefix.
    """

    method: Literal["lora", "adapter", "adapter_v2", "full"] | None = None
    lora_r: int = 16
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_query: bool = True
    lora_key: bool = True
    lora_value: bool = True
    lora_projection: bool = True
    lora_mlp: bool = True
    lora_head: bool = False
    lora_targets: str | Sequence[str] | None = None
    adapter_prompt_length: int = 10
    adapter_start_layer: int = 2

    def __post_init__(self) -> None:
        check_choice("method", self.method or "lora", METHODS)
        check_integer("lora_r", self.lora_r, maximum=_MAX_RANK)
        if self.lora_alpha is not None:
            check_number("lora_alpha", self.lora_alpha, above=True)
        check_number("lora_dropout", self.lora_dropout, maximum=0.99)
        _check_integers(self, "", adapter_prompt_length=1, adapter_start_layer=0)

    @property
    def roles(self) -> list[str]:
        """The kinds of layer that LoRA adapts."""
        return [role for role in ROLES if getattr(self, f"lora_{role}")]

    @property
    def target_names(self) -> list[str]:
        """The names in `lora_targets`, which is a string with commas, or a list of such strings."""
        given = self.lora_targets or ""
        joined = given if isinstance(given, str) else ",".join(map(str, given))
        return [name.strip() for name in joined.split(",") if name.strip()]


@dataclass(frozen=True)
class CacheArgs:
    """These options make finetuning go through a bounded cache, which the result then runs with by default.

    Args:
        kv_cache: window, h2o, snapkv, or the import path of an EvictingKVCache; dense is the exact cache. Defaults to
            the one that the model was finetuned through, if any.
        kv_budget: The tokens that the cache keeps.
    """

    kv_cache: CacheChoice = None
    kv_budget: int | None = None


@dataclass(frozen=True)
class DraftArgs:
    """These options shape a drafter and the replies that it learns from.

    Args:
        max_prompts: The model replies to this many of the prompts, drawn at random.
        max_new_tokens: The longest reply.
        draft_layers: The drafter's depth.
        block_size: The anchor and the tokens that are drafted after it.
        draft_vocab_size: It proposes only this many of the tokens most frequent in the replies; 0 is every token.
        anchors: The blocks drawn from a reply each time it is used.
        method: dflash drafts a whole block at once. mtp is a head of one layer that drafts a token at a time; it
            starts from the model's own, if that has one.
    """

    max_prompts: int = 1000
    max_new_tokens: int = 256
    draft_layers: int = 2
    block_size: int = 8
    draft_vocab_size: int = 8192
    anchors: int = 16
    method: Literal["dflash", "mtp"] = "dflash"

    def __post_init__(self) -> None:
        _check_integers(self, "", max_prompts=2, max_new_tokens=2, draft_layers=1, draft_vocab_size=0, anchors=1)
        check_integer("block_size", self.block_size, 2, MAX_DRAFT + 1)
        check_choice("method", self.method, ("dflash", "mtp"))


@dataclass(frozen=True)
class TrainingOptions:
    """These are the options that finetuning and the training of a drafter share."""

    data: DataArgs
    loop: LoopArgs
    train: TrainArgs
    eval: EvalArgs
    cache: CacheArgs = field(default_factory=CacheArgs)  # a drafter takes none
