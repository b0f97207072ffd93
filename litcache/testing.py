"""The conformance check for cache strategies."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from litcache.caches.select import CacheChoice, DTypeChoice, resolve, select_formats
from litcache.gpt import GPT
from litcache.model.config import Config

__all__ = ["check_kv_cache"]

_VOCABULARY = 641
_LONGEST_BUDGET = 512
# Of the mean error, relative to the mean logit. A stored value that is rounded the other way moves later logits.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 1e-2, "int4": 5e-2}

Comparison = tuple[str, Tensor, Tensor]  # what is promised, the logits, and those expected


def check_kv_cache(
    kv_cache: CacheChoice,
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
        exact: The cache must also give the logits of a forward pass without one, also in a sliding window.
        config: Check on this shape instead.
    """
    tolerance = max(_TOLERANCES[name] for name in select_formats(kv_dtype) or ["float32"])
    length = 100 + min(kv_budget or getattr(kv_cache, "budget", 0), _LONGEST_BUDGET)
    for model in map(_random_model, _configs(kv_cache, exact) if config is None else [config]):
        for model.backend in ("torch", "auto"):
            where = f"layers {', '.join(model.config.layer_types)}; backend {model.backend}"
            model.set_kv_caches(4, length, kv_cache=kv_cache, kv_budget=kv_budget, kv_dtype=kv_dtype)
            for promise, actual, expected in _comparisons(model, length, exact):
                error = float((actual - expected).abs().mean() / expected.abs().mean())
                if not error <= tolerance:
                    raise AssertionError(f"{promise}, but the logits are off by {error:.1e} ({where}).")


def _configs(kv_cache: CacheChoice, exact: bool) -> list[Config]:
    kinds = getattr(resolve(kv_cache) if isinstance(kv_cache, str) else kv_cache, "layer_kinds", ("attention",))
    patterns = [["attention"], ["gdn", "attention"]] if "attention" in kinds else []
    patterns += [["gdn", "gdn2"]] if "recurrent" in kinds else []
    sizes = {"vocab_size": _VOCABULARY, "n_layer": 2, "n_embd": 40, "n_head": 4, "n_query_groups": 2, "head_size": 16}
    configs = [Config(layer_types=pattern, delta_key_heads=2, delta_value_heads=4, **sizes) for pattern in patterns]  # type: ignore[arg-type]
    if exact and "attention" in kinds:
        configs.append(Config(layer_types=["sliding_attention"], sliding_window_size=7, **sizes))  # type: ignore[arg-type]
    return configs


@torch.no_grad()
def _random_model(config: Config) -> GPT:
    """With weights large enough, and decay slow enough, that a wrong cache shows."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = GPT(config).eval()
        for name, weight in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                weight.fill_(-2)
            elif weight.ndim > 1:
                weight.normal_(0, weight.size(1) ** -0.5)
    return model


def _comparisons(model: GPT, length: int, exact: bool) -> Iterator[Comparison]:
    memory = model.memory_handle()
    generator = torch.Generator().manual_seed(0)
    # A token that came twice would tie with itself in a policy's scores, and rounding would choose which stays.
    size = model.config.vocab_size
    text, other = (torch.randperm(max(size, length), generator=generator)[:length] % size for _ in range(2))

    def feed(seq: int, tokens: Tensor, size: int = length) -> Tensor:
        return torch.cat([model.step({seq: part})[seq] for part in tokens.split(size)])

    expected = feed(0, text)
    yield "The logits must be finite", expected, expected
    for size in (1, 7, 70):
        memory.reset()
        yield f"No token may see a later one, and steps of {size} must equal one step", feed(0, text, size), expected
    if exact:
        with torch.no_grad():
            yield "An exact cache must equal a forward pass without one", expected, model(text[None])[0]

    memory.reset()
    feed(1, other[:3])
    pairs = zip(text.split(11), other[3:].split(5), strict=False)
    yield (
        "A sequence must not depend on its batch",
        torch.cat([model.step({1: b, 0: a})[0] for a, b in pairs]),
        expected,
    )

    def continued(promise: str, point: int, prepare: Callable[[], int]) -> Comparison:
        """Compares the tokens just after the operation, since a fault may fade."""
        memory.reset()
        feed(0, text[:point])
        seq = prepare()
        start = memory.length(seq)
        return promise, feed(seq, text[start : start + 8]), expected[start : start + 8]

    def rewind(kept: int) -> int:
        start = memory.length(0)
        model.step({0: torch.cat([text[start : start + kept], other[: 16 - kept]])}, tentative=True)
        memory.truncate(0, start + kept)
        return 0

    def return_to_checkpoint() -> int:
        start = memory.length(0)
        memory.checkpoint(0)
        feed(0, other[start:])
        memory.truncate(0, start)
        return 0

    def copy(through_file: bool) -> int:
        if through_file:
            with tempfile.TemporaryDirectory() as folder:
                memory.save(0, Path(folder, "cache"))
                memory.load(2, Path(folder, "cache"))
        else:
            memory.fork(0, 2)
        feed(0, other[:20])
        return 2

    for point in (2, 59, length - 30):
        for kept in (0, 9):
            yield continued("Tokens that are taken back must leave no trace", point, lambda: rewind(kept))  # noqa: B023
        yield continued("A checkpoint must restore everything", point, return_to_checkpoint)
        yield continued("A fork must be a whole and separate copy", point, lambda: copy(through_file=False))
        yield continued("A saved sequence must load whole", point, lambda: copy(through_file=True))
