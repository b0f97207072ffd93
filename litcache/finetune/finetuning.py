"""Finetuning a model by one of the four methods."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import torch
from lightning_fabric import Fabric
from torch import Tensor, nn

from litcache.adapters.base import Adapter
from litcache.adapters.lora import linear_targets, new_pairs
from litcache.adapters.peft import LoRA
from litcache.adapters.prefix import PrefixAdapter
from litcache.caches.remembered import remembering
from litcache.errors import LitCacheError
from litcache.finetune.bounded import NextTokenThroughCache, TrainingCache, evicts_from
from litcache.finetune.dataset import Dataset, encode_rows
from litcache.finetune.loop import Task, train
from litcache.finetune.objective import NextToken
from litcache.finetune.options import MethodArgs
from litcache.finetune.plan import TrainingPlan
from litcache.finetune.replica import launch
from litcache.finetune.state import Metrics
from litcache.gpt import GPT
from litcache.loading import LoadedModel
from litcache.model.fingerprint import fingerprint
from litcache.progress import say

SampleReply = Callable[[list[int], int], str]  # from a prompt's ids and a length

# For each method: the rate that suits a narrow model, and the width beyond which it falls in proportion.
_RATES = {"lora": (1e-3, 768), "adapter": (2e-2, 2048), "adapter_v2": (5e-3, 768), "full": (2e-4, 576)}
_RATE_FROM_SCRATCH = (5e-3, 128)


@torch.inference_mode(False)
def finetune(
    loaded: LoadedModel,
    plan: TrainingPlan[MethodArgs],
    reply: SampleReply,
    fabric: Fabric | None = None,
    objective: type[NextToken] = NextToken,
) -> list[Metrics]:
    """Trains the model in place, saves the result in the plan's folder, and returns the rows of the log."""
    method = _choose_method(loaded, plan.method)
    _warn_of_idle_options(plan.method, method, continuing=loaded.adapter is not None)
    cache = TrainingCache(loaded.model, plan.options.cache)
    dataset = encode_rows(plan.rows, loaded.assets, loaded.model.config, plan.options, loaded.untrained, cache.budget)
    _check_cache(cache, dataset, plan, objective)
    had_adapter = loaded.adapter is not None
    earlier_assets = loaded.assets
    task = None
    loaded.check_source()
    try:
        if not had_adapter and method != "full":
            loaded.adapter = _new_adapter(loaded, method, plan)
        generation_config = remembering(dataset.assets.generation_config, cache.to_remember())
        loaded.assets = replace(dataset.assets, generation_config=generation_config)
        fabric = fabric or launch(plan.options)
        task = _Finetuning(loaded, dataset, method, plan, reply, objective, cache)
        return train(fabric, task, plan.options, plan.folder)
    except BaseException:
        if task is None or not task.has_applied:  # no weight has changed, so the model can be as it was
            loaded.assets = earlier_assets
            if not had_adapter:
                loaded.remove_adapter()
        raise


def _choose_method(loaded: LoadedModel, given: MethodArgs) -> str:
    """Returns the method that was asked for, or the default one. Refuses one that cannot train this model."""
    if given.method:
        method: str = given.method
    elif loaded.adapter is not None:
        method = loaded.adapter.method
    else:
        method = "full" if loaded.untrained else "lora"
    loaded.require_whole(f"Finetuning by the method {method}", floats=method == "full" or loaded.source is None)
    if loaded.named_assets and method != "lora":
        raise LitCacheError(
            f"The method {method} would change the model under its named adapters. Train a LoRA, or load the model "
            "without adapters."
        )
    if loaded.adapter is not None and loaded.adapter.method != method:
        raise LitCacheError(
            f"This model has an adapter of method {loaded.adapter.method}, so it cannot train {method}. "
            "Start from the base model, or from a merged one, which `litcache export` makes."
        )
    return method


def _warn_of_idle_options(given: MethodArgs, method: str, continuing: bool) -> None:
    """Names the options that were set, and that belong to another method or to a new adapter."""
    idle = []
    for name, value in asdict(given).items():
        if name == "method" or value == getattr(MethodArgs, name):
            continue
        owner = name.partition("_")[0]  # "lora" or "adapter"
        if continuing or not method.startswith(owner):
            idle.append(name)
    if idle:
        cause = "the model's own adapter is trained further" if continuing else f"the method is {method}"
        warnings.warn(f"{', '.join(idle)} will have no effect, since {cause}.", stacklevel=2)


def _check_cache(
    cache: TrainingCache, dataset: Dataset, plan: TrainingPlan[MethodArgs], objective: type[NextToken]
) -> None:
    """Refuses what cannot go with a bounded cache, and says how many examples it will have an effect on."""
    loop = plan.options.loop
    if cache.budget is None:
        if plan.options.cache.kv_budget is not None:
            warnings.warn("kv_budget will have no effect, since no layer of this model sees so far.", stacklevel=2)
        return
    if objective is not NextToken:
        raise LitCacheError(f"{objective.__name__} cannot go through a bounded cache. Leave kv_cache out.")
    if loop.strategy == "fsdp" and loop.devices * loop.num_nodes > 1:
        raise LitCacheError(
            "strategy fsdp cannot go with a bounded kv_cache, since each process would gather the weights another "
            "number of times. Use ddp."
        )
    affected = sum(evicts_from(example, cache) for example in dataset.train)
    if not affected:
        warnings.warn(
            f"No example is longer than the kv_budget of {cache.budget}, so training will see no eviction. Lower it, "
            "or use longer examples and a larger train.max_seq_length.",
            stacklevel=2,
        )
    else:
        say(f"Through {cache.describe()}: {affected} of {len(dataset.train)} examples are longer than the budget.")


def _new_adapter(loaded: LoadedModel, method: str, plan: TrainingPlan[MethodArgs]) -> Adapter:
    model = loaded.model
    given = plan.method
    seed = plan.options.loop.seed
    if method != "lora":
        return PrefixAdapter(model, method, given.adapter_prompt_length, given.adapter_start_layer, seed)
    targets = linear_targets(model, loaded.family)
    alpha = given.lora_alpha or 2 * given.lora_r
    pairs = new_pairs(model, targets, given.target_names, given.roles, given.lora_r, alpha, seed)
    return LoRA(model, pairs, targets, given.lora_dropout)


def working_copy(model: GPT, trained: Sequence[nn.Parameter]) -> GPT:
    """Returns a copy for Fabric to move and wrap. It shares the frozen weights, and has the others as float32."""
    trained_ids = set(map(id, trained))
    weights = {}
    for weight in model.parameters():
        if id(weight) in trained_ids:
            weights[id(weight)] = nn.Parameter(weight.detach().to(torch.float32, copy=True))
        else:
            weights[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    return copy.deepcopy(model, weights)


class _Finetuning(Task):
    """This task trains a working copy of the user's model, and copies the weights back for samples and at the end."""

    def __init__(
        self,
        loaded: LoadedModel,
        dataset: Dataset,
        method: str,
        plan: TrainingPlan[MethodArgs],
        reply: SampleReply,
        objective: type[NextToken],
        cache: TrainingCache,
    ) -> None:
        self._loaded = loaded
        self._reply = reply
        self._sample_length = plan.options.eval.max_new_tokens
        self._folder = plan.folder.path
        self.train = dataset.train
        self.validation = dataset.validation
        model = loaded.model
        trained = loaded.adapter.parameters() if loaded.adapter else list(model.parameters())
        working = working_copy(model, trained)
        self.objective = objective(working) if cache.budget is None else NextTokenThroughCache(working, cache)
        rate, width = _RATE_FROM_SCRATCH if loaded.untrained and method == "full" else _RATES[method]
        self.default_lr = rate * min(1, width / model.config.n_embd)
        # The weights in training change, so only the others can tell which model this is.
        frozen = {name for name, weight in self.objective.model.named_parameters() if not weight.requires_grad}
        self.identity = {
            **asdict(plan.method),
            "method": method,
            "weights": fingerprint(model, frozen),
            "kv_cache": cache.describe(),
        }
        if method == "full" and loaded.source not in (None, str(plan.folder.path.resolve())):
            self.identity |= {"first weights": fingerprint(model)}
        self.has_applied = False

    @torch.no_grad()
    def apply(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copies the trained weights into the user's model."""
        self.has_applied = True
        for name, weight in weights:
            self._loaded.model.get_parameter(name.removeprefix("model.")).copy_(weight)
        if self._loaded.adapter is None:
            self._loaded.source = None

    def review(self, weights: Mapping[str, Tensor], history: Sequence[Metrics]) -> Metrics:
        if self._sample_length:
            self.apply(weights.items())
            prompt = (self.validation or self.train)[0].prompt
            shown = self._loaded.assets.require_tokenizer().decode(prompt)
            say(f"  Prompt: {shown[-200:]!r}\n  Sample: {self._reply(prompt, self._sample_length)!r}")
        return {}

    def finish(self, weights: Iterable[tuple[str, Tensor]], history: Sequence[Metrics], is_first: bool) -> None:
        self.apply(weights)
        if is_first:
            self._loaded.save_into(self._folder)
            say(f"Saved in {self._folder}.")
        if self._loaded.adapter is None:  # all the weights were trained, and the folder now holds them
            self._loaded.set_source(str(self._folder.resolve()))
            self._loaded.untrained = False
