"""From the `kv_cache` and `kv_dtype` options to a strategy and a type for each layer."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.dense import DenseKVCache
from litcache.caches.evicting import EvictingKVCache
from litcache.caches.hybrid import HybridKVCache
from litcache.caches.policies import H2OKVCache, SnapKVCache, WindowKVCache
from litcache.caches.recurrent import RecurrentKVCache
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.share import Peers
from litcache.errors import CacheError, first_line, suggestion
from litcache.ops.codec import FORMATS

CacheChoice = str | KVCache | Callable[[int], KVCache] | None
DTypeChoice = str | torch.dtype | Sequence[str | torch.dtype] | None

_BUILT_IN: dict[str, type[KVCache]] = {
    "dense": DenseKVCache,
    "recurrent": RecurrentKVCache,
    "hybrid": HybridKVCache,
    "window": WindowKVCache,
    "h2o": H2OKVCache,
    "snapkv": SnapKVCache,
}


def select_strategies(
    choice: CacheChoice, budget: int | None, layers: Sequence[LayerSpec], max_length: int
) -> list[KVCache]:
    choice = _instantiate(resolve(choice) if isinstance(choice, str) else choice, budget)
    if (
        isinstance(choice, KVCache)
        and "recurrent" not in choice.layer_kinds
        and any(layer.kind == "attention" for layer in layers)
    ):
        choice = HybridKVCache(attention=choice)
    if not isinstance(choice, KVCache) and not callable(choice):
        raise CacheError(f"kv_cache must be a name, a KVCache, or a function from block index to one, not {choice!r}.")
    given = [choice if isinstance(choice, KVCache) else choice(layer.index) for layer in layers]
    return [_checked(strategy, layer, max_length) for strategy, layer in zip(given, layers, strict=True)]


def select_formats(choice: DTypeChoice) -> tuple[str, str] | None:
    """For keys and for values. A pair may be written "int8,int4"."""
    if choice is None:
        return None
    parts = (
        choice.strip("[]()").split(",")
        if isinstance(choice, str)
        else choice
        if isinstance(choice, Sequence)
        else [choice]
    )
    names = [str(part).strip(" '\"").removeprefix("torch.") for part in parts]
    if len(names) not in (1, 2) or not set(names) <= set(FORMATS):
        raise CacheError(
            f"kv_dtype must be one of {', '.join(FORMATS)}, or a pair of them for keys and values, not {choice!r}."
        )
    return names[0], names[-1]


def resolve(name: str) -> CacheChoice:
    return _BUILT_IN[name] if name in _BUILT_IN else _import(name)


def takes_budget(choice: object) -> bool:
    return isinstance(choice, type) and "budget" in inspect.signature(choice).parameters


def _instantiate(choice: Any, budget: int | None) -> Any:
    if budget is not None and not takes_budget(choice):
        raise CacheError(
            "kv_budget needs a kv_cache that takes one: window, h2o, snapkv, or a class with a budget argument. "
            "An instance already has its own."
        )
    if not (isinstance(choice, type) and issubclass(choice, KVCache)):
        return choice
    try:
        return choice(**({} if budget is None else {"budget": budget}))
    except TypeError as error:
        if takes_budget(choice) and budget is None:
            raise CacheError(
                f"kv_cache {choice.__name__} needs a kv_budget: the tokens to keep, such as 1024."
            ) from error
        raise CacheError(f"Cannot make the cache: {first_line(error)}. Pass an instance instead.") from error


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


def _checked(strategy: KVCache, layer: LayerSpec, max_length: int) -> KVCache:
    if not isinstance(strategy, KVCache):
        raise CacheError(f"kv_cache gave {strategy!r} for block {layer.index}. It must give a KVCache.")
    if layer.kind not in strategy.layer_kinds:
        raise CacheError(
            f"{type(strategy).__name__} cannot serve block {layer.index}, whose kind is {layer.kind!r}. "
            "Leave kv_cache unset, or use HybridKVCache."
        )
    strategy = strategy._for_layer(layer)
    if isinstance(strategy, EvictingKVCache):
        strategy = strategy._or_dense(layer, max_length)
    if layer.kind == "attention" and layer._formats:
        if not isinstance(strategy, DenseKVCache):
            raise CacheError(
                f"kv_dtype {'/'.join(layer._formats)} cannot go with kv_cache {type(strategy).__name__}, which stores "
                "keys and values itself. Give one float type."
            )
        if "int4" in layer._formats and layer.key_size % 2:
            raise CacheError(f"kv_dtype int4 needs an even head size, not {layer.key_size}. Use int8.")
    return (
        strategy if layer._share is None or layer._share.peers is None else _among(layer._share.peers, strategy, layer)
    )


def _among(peers: Peers, strategy: KVCache, layer: LayerSpec) -> KVCache:
    """Ranks with the same KV head split it by position if it grows without bound, and otherwise each keep it all."""
    if isinstance(strategy, EvictingKVCache) and (strategy.uses_attention or strategy.uses_received):
        raise CacheError(
            f"kv_cache {type(strategy).__name__} cannot go with tensor_parallel on more devices than KV heads, since "
            "it needs all the queries of a head. Use fewer devices, sequential, or the window cache."
        )
    return ShardedKVCache(peers) if type(strategy) is DenseKVCache and not layer.window else strategy
