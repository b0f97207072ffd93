"""The conformance check for cache strategies and compressors."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from litcache.caches.base import KVCache
from litcache.caches.hybrid import HybridKVCache
from litcache.caches.select import CacheChoice, DTypeChoice, resolve, select_formats, strategy_by_block
from litcache.compression.base import Compressor
from litcache.compression.choice import choose_compressor
from litcache.gpt import GPT
from litcache.model.config import Config

__all__ = ["check_kv_cache"]

_VOCABULARY = 641
_LONGEST_BUDGET = 512
_PAST_BUDGET = 100  # tokens by which the text is longer than the budget
# Of the mean error, relative to the mean logit. A stored value that is rounded the other way moves later logits.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 1e-2, "int4": 5e-2}
_TENTATIVE = 16  # tokens in a step that is partly taken back
_COMPARED = 8  # tokens after an operation; no more, since a fault may fade
_COMPRESSED = 70  # tokens that a compressor is given

# The sequences of a trial.
_MAIN = 0
_NEIGHBOUR = 1
_COPY = 2
_ORIGIN = 3  # what the main one starts from: empty, or the compressed beginning


def check_kv_cache(
    kv_cache: CacheChoice | Compressor | type[Compressor],
    *,
    kv_budget: int | None = None,
    kv_dtype: DTypeChoice = None,
    exact: bool = False,
    config: Config | None = None,
) -> None:
    """Raises `AssertionError`, naming the broken promise, unless every feature works with this strategy.

    It runs small random models, dense and hybrid, on both backends.

    Args:
        kv_cache: As for `set_kv_caches`, like `kv_budget` and `kv_dtype`. A small budget makes the check quick.
            Or a `Compressor`, with which the dense cache is then checked on sequences that begin compressed.
        exact: The cache must also give the logits of a forward pass without one, also in a sliding window.
        config: Check on this shape instead.
    """
    compressor = _as_compressor(kv_cache)
    strategy = cast(CacheChoice, kv_cache) if compressor is None else None
    tolerance = max(_TOLERANCES[name] for name in select_formats(kv_dtype) or ["float32"])
    configs = _configs(strategy, exact) if config is None else [config]
    for model in map(_random_model, configs):
        length = _text_length(strategy, kv_budget, model.config.n_layer)
        room = length if compressor is None else length + 2 * _COMPRESSED  # also for probes
        for backend in ("torch", "auto"):
            model.backend = backend
            model.set_kv_caches(4, room, kv_cache=strategy, kv_budget=kv_budget, kv_dtype=kv_dtype)
            where = f"layers {', '.join(model.config.layer_types)}; backend {model.backend}"
            for promise, actual, expected in _comparisons(_Trial(model, length, compressor), exact):
                error = float((actual - expected).abs().mean() / expected.abs().mean())
                if not error <= tolerance:  # NaN fails too
                    raise AssertionError(f"{promise}, but the logits are off by {error:.1e} ({where}).")


def _as_compressor(choice: Any) -> Compressor | None:
    found = resolve(choice) if isinstance(choice, str) else choice
    is_compressor = isinstance(found, Compressor) or (isinstance(found, type) and issubclass(found, Compressor))
    return choose_compressor(choice) if is_compressor else None


def _text_length(kv_cache: CacheChoice, kv_budget: int | None, blocks: int) -> int:
    """A length past every block's budget, so that entries are evicted."""
    if kv_cache is None:
        return _PAST_BUDGET
    strategies = map(strategy_by_block(kv_cache, kv_budget, has_attention=True), range(blocks))
    budget = kv_budget or max(map(_budget_of, strategies))
    if budget > _LONGEST_BUDGET:
        warnings.warn(
            f"The check reads only {_LONGEST_BUDGET + _PAST_BUDGET} tokens, so with a budget of {budget} it may never "
            f"evict. Check with a budget of at most {_LONGEST_BUDGET}.",
            stacklevel=3,
        )
    return min(budget, _LONGEST_BUDGET) + _PAST_BUDGET


def _budget_of(strategy: KVCache) -> int:
    if isinstance(strategy, HybridKVCache):
        return _budget_of(strategy.attention)
    return getattr(strategy, "budget", None) or 0


class _Comparison(NamedTuple):
    """Two sets of logits that agree if the promise is kept."""

    promise: str
    actual: Tensor
    expected: Tensor


class _Trial:
    """A model with the strategy's caches, and the texts that the promises are checked on.

    With a compressor, the text follows a compressed beginning, and lengths are counted from the end of that.

    Attributes:
        text: The tokens whose logits are compared.
        other: Tokens that must not affect those logits.
        expected: The logits of `text`, fed in one step.
    """

    def __init__(self, model: GPT, length: int, compressor: Compressor | None) -> None:
        self.model = model
        self.memory = model.memory_handle()
        self.compressor = compressor
        generator = torch.Generator().manual_seed(0)
        self.text = _random_text(length, model.config.vocab_size, generator)
        self.other = _random_text(length, model.config.vocab_size, generator)
        self.beginning = _random_text(0 if compressor is None else _COMPRESSED, model.config.vocab_size, generator)
        if compressor is not None:
            self.compress_beginning(_ORIGIN, compressor)
        self.restart(0)
        self.expected = self.feed(_MAIN, self.text)

    def compress_beginning(self, seq: int, compressor: Compressor) -> None:
        self.memory.free(seq)
        self.feed(seq, self.beginning)
        self.memory.compress(seq, compressor, keep=0.5)

    def feed(self, seq: int, tokens: Tensor, step_size: int | None = None) -> Tensor:
        """Appends tokens to a sequence, by default in one step, and returns their logits."""
        parts = tokens.split(step_size or len(self.text))
        return torch.cat([self.model.step({seq: part})[seq] for part in parts])

    def restart(self, length: int) -> None:
        """Drops every sequence, and then gives the main one this much of the text."""
        self.memory.keep(_ORIGIN)
        self.memory.fork(_ORIGIN, _MAIN)
        if length:
            self.feed(_MAIN, self.text[:length])

    def truncate(self, length: int) -> None:
        self.memory.truncate(_MAIN, len(self.beginning) + length)

    def carry_on(self, promise: str, seq: int) -> _Comparison:
        """Feeds the next few tokens to a sequence that should hold a beginning of the text, and nothing else."""
        start = self.memory.length(seq) - len(self.beginning)
        following = slice(start, start + _COMPARED)
        return _Comparison(promise, self.feed(seq, self.text[following]), self.expected[following])


def _comparisons(trial: _Trial, exact: bool) -> Iterator[_Comparison]:
    """Tries every promise. The simplest come first, since the first that is broken is the one reported."""
    yield _logits_are_finite(trial)
    for step_size in (1, 7, 70):
        yield _step_size_does_not_matter(trial, step_size)
    if trial.compressor is not None:
        yield _compressing_is_repeatable(trial, trial.compressor)
    if exact:
        yield _equals_a_forward_pass(trial)
    yield _batch_does_not_matter(trial)
    for length in (2, 59, len(trial.text) - 30):
        for kept in (0, 9):
            yield _taking_back_leaves_no_trace(trial, length, kept)
        yield _checkpoint_restores_everything(trial, length)
        yield _fork_is_a_separate_copy(trial, length)
        yield _saved_sequence_loads_whole(trial, length)


def _logits_are_finite(trial: _Trial) -> _Comparison:
    """Compares the logits with themselves, which fails only for NaN or infinity."""
    return _Comparison("The logits must be finite", trial.expected, trial.expected)


def _step_size_does_not_matter(trial: _Trial, step_size: int) -> _Comparison:
    trial.restart(0)
    logits = trial.feed(_MAIN, trial.text, step_size)
    promise = f"No token may see a later one, and steps of {step_size} must equal one step"
    return _Comparison(promise, logits, trial.expected)


def _compressing_is_repeatable(trial: _Trial, compressor: Compressor) -> _Comparison:
    """Fails for one that draws random numbers, or that remembers an earlier sequence."""
    trial.feed(_NEIGHBOUR, trial.other[:_COMPRESSED])
    trial.memory.compress(_NEIGHBOUR, compressor, keep=0.5)
    trial.compress_beginning(_MAIN, compressor)
    return trial.carry_on("A compressor must keep the same entries of the same text", _MAIN)


@torch.no_grad()
def _equals_a_forward_pass(trial: _Trial) -> _Comparison:
    uncached = trial.model(torch.cat([trial.beginning, trial.text])[None])[0, len(trial.beginning) :]
    return _Comparison("An exact cache must equal a forward pass without one", trial.expected, uncached)


def _batch_does_not_matter(trial: _Trial) -> _Comparison:
    """Each step also feeds a neighbour, which is at another position and takes another number of tokens."""
    trial.restart(0)
    trial.feed(_NEIGHBOUR, trial.other[:3])
    logits = []
    for own, neighbours in zip(trial.text.split(11), trial.other[3:].split(5), strict=False):
        outputs = trial.model.step({_NEIGHBOUR: neighbours, _MAIN: own})
        logits.append(outputs[_MAIN])
    return _Comparison("A sequence must not depend on its batch", torch.cat(logits), trial.expected)


def _taking_back_leaves_no_trace(trial: _Trial, length: int, kept: int) -> _Comparison:
    """Feeds a draft whose first `kept` tokens are right, and truncates the rest."""
    trial.restart(length)
    right = trial.text[length : length + kept]
    wrong = trial.other[: _TENTATIVE - kept]
    trial.model.step({_MAIN: torch.cat([right, wrong])}, tentative=True)
    trial.truncate(length + kept)
    return trial.carry_on("Tokens that are taken back must leave no trace", _MAIN)


def _checkpoint_restores_everything(trial: _Trial, length: int) -> _Comparison:
    trial.restart(length)
    trial.memory.checkpoint(_MAIN)
    trial.feed(_MAIN, trial.other[length:])
    trial.truncate(length)
    return trial.carry_on("A checkpoint must restore everything", _MAIN)


def _fork_is_a_separate_copy(trial: _Trial, length: int) -> _Comparison:
    trial.restart(length)
    trial.memory.fork(_MAIN, _COPY)
    trial.feed(_MAIN, trial.other[:20])  # would show in a copy that shares what it should not
    return trial.carry_on("A fork must be a whole and separate copy", _COPY)


def _saved_sequence_loads_whole(trial: _Trial, length: int) -> _Comparison:
    trial.restart(length)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache")
        trial.memory.save(_MAIN, path)
        trial.memory.load(_COPY, path)
    trial.feed(_MAIN, trial.other[:20])
    return trial.carry_on("A saved sequence must load whole", _COPY)


def _configs(kv_cache: CacheChoice, exact: bool) -> list[Config]:
    """Small models with each kind of layer that the strategy serves."""
    strategy = resolve(kv_cache) if isinstance(kv_cache, str) else kv_cache
    kinds = getattr(strategy, "layer_kinds", ("attention",))
    sizes: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "n_layer": 2,
        "n_embd": 40,
        "n_head": 4,
        "n_query_groups": 2,
        "head_size": 16,
    }
    patterns = []
    if "attention" in kinds:
        patterns += [["attention"], ["gdn", "attention"]]
    if "recurrent" in kinds:
        patterns.append(["gdn", "gdn2"])
    configs = [Config(layer_types=pattern, delta_key_heads=2, delta_value_heads=4, **sizes) for pattern in patterns]
    if exact and "attention" in kinds:
        configs.append(Config(layer_types=["sliding_attention"], sliding_window_size=7, **sizes))
    return configs


@torch.no_grad()
def _random_model(config: Config) -> GPT:
    """A model whose weights are large enough, and whose decay is slow enough, that a wrong cache shows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = GPT(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                weight.fill_(-2)
            elif weight.ndim > 1:
                weight.normal_(0, weight.size(1) ** -0.5)
    return model


def _random_text(length: int, vocab_size: int, generator: torch.Generator) -> Tensor:
    """Random tokens, with no repeats if the vocabulary is large enough.

    A token that came twice would tie with itself in a policy's scores, and rounding would choose which stays.
    """
    shuffled = torch.randperm(max(vocab_size, length), generator=generator)
    return shuffled[:length] % vocab_size
