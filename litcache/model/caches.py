"""Setting up a model's caches."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from litcache.errors import CacheError, check_integer, first_line
from litcache.kvcache import HybridKVCache, KVCache, Memory
from litcache.kvcache.pool import Pool
from litcache.kvcache.select import CacheChoice, DTypeChoice, select_dtype, select_strategies
from litcache.kvcache.storage import Layout
from litcache.model.runner import Runner

if TYPE_CHECKING:
    from litcache.model.gpt import GPT

_MIN_CHECKPOINT_BYTES = 192 * 2**20


def open_memory(
    model: "GPT",
    batch_size: int,
    max_seq_length: int | None,
    kv_cache: CacheChoice,
    kv_dtype: DTypeChoice,
    checkpoint_bytes: int | None,
    fixed: bool,
) -> tuple[Memory, list[KVCache]]:
    """A new `Memory`, and each block's strategy. The model is not changed."""
    max_length = model.max_seq_length if max_seq_length is None else max_seq_length
    check_integer("batch_size", batch_size, error=CacheError)
    check_integer("max_seq_length", max_length, maximum=model.config.block_size, error=CacheError)
    if checkpoint_bytes is None:  # larger models have larger states
        checkpoint_bytes = max(_MIN_CHECKPOINT_BYTES, sum(weight.nbytes for weight in model.parameters()) // 8)
    check_integer("checkpoint_bytes", checkpoint_bytes, minimum=0, error=CacheError)
    dtype, mixers, exact = select_dtype(kv_dtype), model._mixers(), HybridKVCache()
    choice = (lambda index: mixers[index].kv_cache or exact) if kv_cache is None else kv_cache
    strategies = select_strategies(choice, [mixer.layer for mixer in mixers])

    def make_layout() -> Layout:
        """Called again whenever the weights change, as they may have moved or been cast."""
        layers = []
        for mixer in mixers:
            weight = next(mixer.qkv.parameters())
            # On a CPU the arithmetic is float32, so 16 bits are best spent on precision.
            own = torch.float32 if weight.dtype.itemsize > 2 else torch.float16 if weight.is_cpu else weight.dtype
            layers.append(replace(mixer.layer, scale=model.mha.scale, dtype=dtype or own, device=weight.device))
        return Layout(layers, strategies, max_length)

    try:
        with torch.inference_mode(False):
            return Memory(Pool(Runner(model), make_layout, batch_size, fixed, checkpoint_bytes)), strategies
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        raise CacheError(
            f"{batch_size} caches of {max_length} tokens do not fit in memory ({first_line(error)}). Ask for less."
        ) from error
