"""From the `kv_cache` and `kv_dtype` options to a strategy and a type for each layer."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from litcache.errors import CacheError, first_line, suggestion
from litcache.kvcache.base import KVCache, LayerSpec
from litcache.kvcache.dense import DenseKVCache
from litcache.kvcache.hybrid import HybridKVCache
from litcache.kvcache.recurrent import RecurrentKVCache

CacheChoice = str | KVCache | Callable[[int], KVCache] | None
DTypeChoice = str | torch.dtype | None

_BUILT_IN: dict[str, Callable[[], KVCache]] = {
    "dense": DenseKVCache,
    "recurrent": RecurrentKVCache,
    "hybrid": HybridKVCache,
}
_FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def select_strategies(choice: CacheChoice, layers: Sequence[LayerSpec]) -> list[KVCache]:
    if isinstance(choice, str):
        choice = _BUILT_IN[choice]() if choice in _BUILT_IN else _import(choice)
    if isinstance(choice, type) and issubclass(choice, KVCache):
        try:
            choice = choice()
        except TypeError as error:
            raise CacheError(f"Cannot make the cache: {first_line(error)}. Pass an instance instead.") from error
    if choice is None:
        choice = HybridKVCache()
    if isinstance(choice, KVCache):
        if "recurrent" not in choice.layer_kinds and any(layer.kind == "attention" for layer in layers):
            choice = HybridKVCache(attention=choice)
        return [_checked(choice, layer) for layer in layers]
    if not callable(choice):
        raise CacheError(f"kv_cache must be a name, a KVCache, or a function from block index to one, not {choice!r}.")
    for_block: Callable[..., Any] = choice
    return [_checked(for_block(layer.index), layer) for layer in layers]


def select_dtype(choice: DTypeChoice) -> torch.dtype | None:
    if choice is None:
        return None
    name = str(choice).removeprefix("torch.")
    if name not in _FLOAT_TYPES:
        raise CacheError(f"kv_dtype must be one of {', '.join(_FLOAT_TYPES)}, not {choice!r}.")
    return _FLOAT_TYPES[name]


def _import(path: str) -> CacheChoice:
    if "." not in path and ":" not in path:
        raise CacheError(
            f"kv_cache {path!r} is neither one of {', '.join(_BUILT_IN)} nor an import path such as "
            f"'my_module.MyCache'.{suggestion(path, _BUILT_IN)}"
        )
    try:
        found: CacheChoice = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise CacheError(f"Cannot import kv_cache {path!r}: {first_line(error)}. Check it, and PYTHONPATH.") from error
    return found


def _checked(strategy: KVCache, layer: LayerSpec) -> KVCache:
    if not isinstance(strategy, KVCache):
        raise CacheError(f"kv_cache gave {strategy!r} for block {layer.index}. It must give a KVCache.")
    if layer.kind not in strategy.layer_kinds:
        raise CacheError(
            f"{type(strategy).__name__} cannot serve block {layer.index}, whose kind is {layer.kind!r}. "
            "Leave kv_cache unset, or use HybridKVCache."
        )
    return strategy._for_layer(layer)
