"""Training a DFlash drafter or an MTP head on the target's own replies."""

import math
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from litcache.checkpoint.hub import CONFIG_FILE
from litcache.drafters.dflash.files import dflash_files
from litcache.drafters.dflash.model import DFlash, DFlashConfig, default_layer_ids
from litcache.drafters.mtp.files import head_files, read_own_head
from litcache.drafters.mtp.head import MtpHead
from litcache.errors import LitCacheError
from litcache.files import staging
from litcache.finetune.block_filling import BlockFilling
from litcache.finetune.draft_data import TargetReplies, choose_prompts, with_replies
from litcache.finetune.examples import Example
from litcache.finetune.loop import Task, train
from litcache.finetune.multi_token import MultiTokenPrediction
from litcache.finetune.options import DraftArgs
from litcache.finetune.plan import TrainingPlan
from litcache.finetune.replica import launch
from litcache.finetune.state import Metrics
from litcache.gpt import GPT
from litcache.loading import LoadedModel
from litcache.model.config import Config
from litcache.progress import say

_TARGET_LAYERS_READ = 5
_RATE = 2e-3
_RATE_WIDTH = 576  # for a wider model the rate falls in proportion
_REFRESH_SHARE = 0.1  # a head that has been trained before gets this share of the rate
# Training stops once so many validations in a row have failed to beat the best before them by this factor.
_PATIENCE = 2
_WORTHWHILE = 1.005


@torch.inference_mode(False)
def train_draft(loaded: LoadedModel, plan: TrainingPlan[DraftArgs], replies: TargetReplies) -> list[Metrics]:
    """Trains a drafter for the model, leaves the best one in the plan's folder, and returns the rows of the log."""
    training, validation = choose_prompts(loaded, plan)
    own_head = None
    if plan.method.method == "mtp":
        _warn_of_dflash_options(plan.method)
        if loaded.mtp is not None:
            own_head = read_own_head(loaded, quantize=None).float()

    fabric = launch(plan.options)
    loaded.model.to(fabric.device)
    examples = with_replies(fabric, loaded, training + validation, plan, replies)
    train_set = _worth_drafting(examples[: len(training)])
    held_out = _worth_drafting(examples[len(training) :])
    counts = _token_counts(train_set)
    vocabulary = sorted(token for token, _ in counts.most_common(plan.method.draft_vocab_size)) or None

    torch.manual_seed(plan.options.loop.seed)
    task: _Drafting
    if plan.method.method == "dflash":
        drafter = _new_dflash(loaded.model, plan.method, vocabulary, _mask_token(counts, loaded))
        task = _DFlashDrafting(loaded.model, drafter, train_set, held_out, plan)
    else:
        head = own_head or _new_head(loaded.model)
        head.vocabulary = vocabulary
        task = _MtpDrafting(loaded.model, head, train_set, held_out, plan)
        if own_head is not None:
            say("Training starts from the model's own head.")
            task.default_lr *= _REFRESH_SHARE
    return train(fabric, task, plan.options, plan.folder)


def _warn_of_dflash_options(given: DraftArgs) -> None:
    for name in ("draft_layers", "anchors"):
        if getattr(given, name) != getattr(DraftArgs, name):
            warnings.warn(f"{name} will have no effect, since the method is mtp.", stacklevel=2)


def _worth_drafting(examples: Sequence[Example]) -> list[Example]:
    longer = [example for example in examples if example.trained.sum() > 1]
    if not longer:
        raise LitCacheError(
            "The model's replies are a single token long, so there is nothing to draft. Check the data."
        )
    return longer


def _layers_config(target: Config, depth: int) -> Config:
    """A new drafter's layers are Qwen3's, at the target's width. They suit a target of any kind."""
    return Config(
        block_size=target.block_size,
        vocab_size=target.vocab_size,
        n_layer=depth,
        n_embd=target.n_embd,
        n_head=target.n_head,
        n_query_groups=target.n_query_groups,
        head_size=target.head_size + target.head_size % 2,  # RoPE turns pairs
        intermediate_size=min(target.intermediate_size, 3 * target.n_embd),
        norm_qk="head",
        norm_eps=1e-6,
    )


def _new_dflash(target: GPT, given: DraftArgs, vocabulary: list[int] | None, mask_token: int) -> DFlash:
    target_layers = target.config.n_layer
    spread = default_layer_ids(target_layers, _TARGET_LAYERS_READ)
    config = DFlashConfig(
        layers=_layers_config(target.config, given.draft_layers),
        target_layers=target_layers,
        target_layer_ids=sorted({min(max(index, 0), target_layers - 1) for index in spread}),
        block_size=given.block_size,
        mask_token_id=mask_token,
        vocabulary=vocabulary,
    )
    drafter = DFlash(config)
    _copy_final_norm(target, drafter)
    return drafter


def _new_head(target: GPT) -> MtpHead:
    head = MtpHead(_layers_config(target.config, depth=1))
    _copy_final_norm(target, head)
    return head


@torch.no_grad()
def _copy_final_norm(target: GPT, drafter: DFlash | MtpHead) -> None:
    """The target's `lm_head` expects the scale of the target's own final norm."""
    norm = target.transformer.ln_f
    drafter.get_parameter("transformer.ln_f.weight").copy_(norm.weight + norm.offset)


def _token_counts(examples: Iterable[Example]) -> Counter[int]:
    """How often each token occurs in the replies."""
    counts: Counter[int] = Counter()
    for example in examples:
        counts.update(example.ids[example.trained].tolist())
    return counts


def _mask_token(counts: Counter[int], loaded: LoadedModel) -> int:
    """DFlash's mask is the token that is rarest in the replies. Of equally rare ones, a special token is preferred."""
    special = loaded.assets.require_tokenizer().special_tokens
    return min(range(loaded.model.config.vocab_size), key=lambda token: (counts[token], token not in special))


def _tokens_per_step(history: Sequence[Metrics]) -> list[float]:
    """The tokens a step that each validation so far has measured."""
    return [row["tokens_per_step"] for row in history if "tokens_per_step" in row]


class _Drafting(Task):
    """This task trains a drafter, and saves it whenever it drafts better than before for the held-out prompts."""

    columns = ("tokens_per_step",)

    def __init__(
        self, target: GPT, train: list[Example], held_out: list[Example], plan: TrainingPlan[DraftArgs]
    ) -> None:
        self.train = train
        self.validation = []  # `review` measures tokens a step in place of a loss
        self.default_lr = _RATE * min(1, _RATE_WIDTH / target.config.n_embd)
        self.identity = asdict(plan.method)
        self._held_out = held_out
        self._folder = plan.folder.path
        self._dtype = torch.float32 if target.weights_dtype.itemsize > 2 else torch.bfloat16

    @abstractmethod
    def measure(self, weights: Mapping[str, Tensor]) -> float:
        """The tokens a step of a drafter with these weights, on the held-out prompts."""

    @abstractmethod
    def files(self, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
        """The contents of the folder of a drafter with these weights, by file name."""

    def review(self, weights: Mapping[str, Tensor], history: Sequence[Metrics]) -> Metrics:
        rate = self.measure(weights)
        say(f"  {rate:.2f} tokens a step")
        if rate > max(_tokens_per_step(history), default=-math.inf):
            with staging(self._folder, last=[CONFIG_FILE]) as temporary:
                temporary.mkdir()
                for name, content in self.files(weights).items():
                    (temporary / name).write_bytes(content)
        return {"tokens_per_step": rate}

    def finish(self, weights: Iterable[tuple[str, Tensor]], history: Sequence[Metrics], is_first: bool) -> None:
        if is_first:
            say(f"Saved in {self._folder}, at {max(_tokens_per_step(history)):.2f} tokens a step on held-out prompts.")

    def is_finished(self, history: Sequence[Metrics]) -> bool:
        rates = _tokens_per_step(history)
        if len(rates) <= _PATIENCE:
            return False
        return max(rates[-_PATIENCE:]) < _WORTHWHILE * max(rates[:-_PATIENCE])


class _DFlashDrafting(_Drafting):
    """The training of a DFlash drafter."""

    def __init__(
        self, target: GPT, drafter: DFlash, train: list[Example], held_out: list[Example], plan: TrainingPlan[DraftArgs]
    ) -> None:
        super().__init__(target, train, held_out, plan)
        self.objective = self._filling = BlockFilling(drafter, target, plan.method.anchors)

    def measure(self, weights: Mapping[str, Tensor]) -> float:
        return self._filling.tokens_per_step(self._drafter_with(weights), self._held_out)

    def files(self, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
        return dflash_files(self._drafter_with(weights), self._dtype)

    def _drafter_with(self, weights: Mapping[str, Tensor]) -> DFlash:
        with torch.device("meta"):
            drafter = DFlash(self._filling.drafter.config)
        drafter.load_state_dict({name.removeprefix("drafter."): x for name, x in weights.items()}, assign=True)
        return drafter


class _MtpDrafting(_Drafting):
    """The training of an MTP head."""

    def __init__(
        self, target: GPT, head: MtpHead, train: list[Example], held_out: list[Example], plan: TrainingPlan[DraftArgs]
    ) -> None:
        super().__init__(target, train, held_out, plan)
        self.objective = self._prediction = MultiTokenPrediction(head, target, plan.method.block_size - 1)

    def measure(self, weights: Mapping[str, Tensor]) -> float:
        return self._prediction.tokens_per_step(self._head_with(weights), self._held_out)

    def files(self, weights: Mapping[str, Tensor]) -> dict[str, bytes]:
        return head_files(self._head_with(weights), self._dtype)

    def _head_with(self, weights: Mapping[str, Tensor]) -> MtpHead:
        with torch.device("meta"):
            head = MtpHead(self._prediction.head.config, self._prediction.head.vocabulary)
        trained = {name.removeprefix("head."): x for name, x in weights.items()}
        head.load_state_dict(trained, strict=False, assign=True)  # the target gives the rest
        return head.eval()
