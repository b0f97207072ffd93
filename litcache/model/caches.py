"""Setting up a model's caches."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from litcache.caches.policies import WindowKVCache
from litcache.caches.pool import Pool
from litcache.caches.select import CacheChoice, DTypeChoice, select_formats, select_strategies
from litcache.caches.storage import Layout
from litcache.errors import CacheError, check_integer, first_line
from litcache.kvcache import HybridKVCache, KVCache, LayerSpec, Memory
from litcache.model.mixers import Mixer
from litcache.model.runner import Runner

if TYPE_CHECKING:
    from litcache.gpt import GPT

MAX_ENDLESS_LENGTH = 2**20  # beyond, float32 no longer resolves RoPE's angles

_MIN_CHECKPOINT_BYTES = 192 * 2**20


def choose_strategies(
    model: "GPT",
    batch_size: int,
    max_seq_length: int | None,
    kv_cache: CacheChoice,
    kv_budget: int | None,
    kv_dtype: DTypeChoice,
    checkpoint_bytes: int | None,
    fixed: bool,
) -> tuple[list[KVCache], Callable[[], Layout]]:
    """Checks the options without needing the weights. Returns each block's strategy, and what lays them out."""
    max_length = model.max_seq_length if max_seq_length is None else max_seq_length
    check_integer("batch_size", batch_size, error=CacheError)
    check_integer(
        "max_seq_length", max_length, maximum=max(model.config.block_size, MAX_ENDLESS_LENGTH), error=CacheError
    )
    check_integer("checkpoint_bytes", checkpoint_bytes or 0, minimum=0, error=CacheError)
    formats, mixers, exact = select_formats(kv_dtype), model.mixers(), HybridKVCache()
    choice = (lambda index: mixers[index].kv_cache or exact) if kv_cache is None else kv_cache

    def describe_layers() -> list[LayerSpec]:
        """Called again whenever the weights change, as they may have moved or been cast."""
        return [_describe(model, mixer, formats, max_length) for mixer in mixers]

    strategies = select_strategies(choice, kv_budget, describe_layers(), max_length)
    if max_length > model.config.block_size:
        _check_endless(model, strategies, describe_layers(), max_length)

    def make_layout() -> Layout:
        return Layout(describe_layers(), strategies, max_length)

    return strategies, make_layout


def open_memory(model: "GPT", **options: Any) -> tuple[Memory, list[KVCache]]:
    """A new `Memory`, and each block's strategy. The model is not changed."""
    strategies, make_layout = choose_strategies(model, **options)
    batch_size, fixed, checkpoint_bytes = (options[name] for name in ("batch_size", "fixed", "checkpoint_bytes"))
    if checkpoint_bytes is None:  # larger models have larger states
        weight_bytes = sum(model.ranks.collect(sum(weight.nbytes for weight in model.parameters())))
        checkpoint_bytes = max(_MIN_CHECKPOINT_BYTES, weight_bytes // 8)
    try:
        with torch.inference_mode(False):
            return Memory(Pool(Runner(model), make_layout, batch_size, fixed, checkpoint_bytes)), strategies
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        max_length = options["max_seq_length"] or model.max_seq_length
        raise CacheError(
            f"{batch_size} caches of {max_length} tokens do not fit in memory ({first_line(error)}). Ask for less."
        ) from error


def _describe(model: "GPT", mixer: Mixer, formats: tuple[str, str] | None, max_length: int) -> LayerSpec:
    rope, device, weights = model._ropes[mixer.layer.index], model.weights_device, model.weights_dtype
    device = mixer.layer.device if mixer.layer.device.type == "meta" else device  # the block is another rank's
    # On a CPU the arithmetic is float32, so 16 bits are best spent on precision.
    dtype = torch.float32 if weights.itemsize > 2 else torch.float16 if model.weights_device.type == "cpu" else weights
    if formats and formats[0] == formats[1] and "float" in formats[0]:
        dtype, formats = getattr(torch, formats[0]), None
    movable = not model.config.learned_positions and max_length <= (model.long_rope_after or max_length)
    rotation = (lambda distance: rope.rotation_by(distance, device) if rope else None) if movable else None
    return replace(mixer.layer, scale=model.mha.scale, dtype=dtype, device=device, _formats=formats, _rotation=rotation)


def _check_endless(model: "GPT", strategies: list[KVCache], layers: list[LayerSpec], max_length: int) -> None:
    """Past the trained context, no token may see another from further away than the model knows."""
    context = model.config.block_size

    def reach(strategy: KVCache, layer: LayerSpec) -> int:
        if layer._rotation is not None and isinstance(strategy, WindowKVCache):
            return strategy.budget
        return layer.window if layer._rotation is not None and layer.window else max_length

    reaches = [reach(*pair) for pair in zip(strategies, layers, strict=True) if pair[1].kind == "attention"]
    if not reaches or max(reaches) > context:
        raise CacheError(
            f"max_seq_length must be from 1 to {context}, the model's context, not {max_length}. "
            "A model with RoPE can go further with kv_cache 'window' and a kv_budget within its context."
        )
