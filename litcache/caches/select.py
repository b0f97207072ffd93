"""From the `kv_cache` and `kv_dtype` options to a strategy and a type for each layer."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.dense import DenseKVCache
from litcache.caches.drivers import driver_for
from litcache.caches.drivers.base import methods_of
from litcache.caches.evicting import EvictingKVCache, keeps_queries
from litcache.caches.hybrid import HybridKVCache, part_for
from litcache.caches.naming import look_up
from litcache.caches.policies import H2OKVCache, SnapKVCache, WindowKVCache
from litcache.caches.recurrent import RecurrentKVCache
from litcache.caches.sharded import ShardedKVCache
from litcache.collectives import PeerGroup, Ranks
from litcache.errors import CacheError, first_line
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
_HYBRID_METHODS = (HybridKVCache.allocate, HybridKVCache.attend)


def strategy_by_block(choice: CacheChoice, budget: int | None, has_attention: bool) -> Callable[[int], KVCache]:
    """The `kv_cache` option, in any of its forms, as a function from block index to strategy."""
    chosen = _instantiate(choice, budget)
    if isinstance(chosen, KVCache):
        if "recurrent" not in chosen.layer_kinds:
            if not has_attention:
                raise CacheError(
                    f"{type(chosen).__name__} cannot serve this model, which has no attention. Its state has a fixed "
                    "size already. Leave kv_cache and kv_budget unset."
                )
            chosen = HybridKVCache(attention=chosen)
        return lambda index: chosen
    if not callable(chosen):
        raise CacheError(f"kv_cache must be a name, a KVCache, or a function from block index to one, not {chosen!r}.")
    function: Callable[[int], KVCache] = chosen
    return function


def select_formats(choice: DTypeChoice) -> tuple[str, str] | None:
    """The `kv_dtype` option as a format for keys and one for values. A pair may be written "int8,int4"."""
    if choice is None:
        return None
    parts: Sequence[object]
    if isinstance(choice, str):
        parts = choice.strip("[]()").split(",")
    elif isinstance(choice, Sequence):
        parts = choice
    else:
        parts = [choice]
    names = [str(part).strip(" '\"").removeprefix("torch.") for part in parts]
    if len(names) not in (1, 2) or not set(names) <= set(FORMATS):
        raise CacheError(
            f"kv_dtype must be one of {', '.join(FORMATS)}, or a pair of them for keys and values, not {choice!r}."
        )
    return names[0], names[-1]


def resolve(name: str) -> CacheChoice:
    """The built-in strategy of this name, or whatever is at this import path."""
    found: CacheChoice = look_up("kv_cache", name, _BUILT_IN)[0]
    return found


def as_option(strategy: KVCache) -> str:
    """The text of `kv_cache` that gives a strategy like this one, apart from its budget."""
    kind = type(strategy)
    names = {built_in: name for name, built_in in _BUILT_IN.items()}
    name = names.get(kind, f"{kind.__module__}.{kind.__qualname__}")
    accepted = inspect.signature(kind).parameters.keys() - {"budget"}
    arguments = [f"{option}={value!r}" for option, value in strategy.options().items() if option in accepted]
    return f"{name}({', '.join(arguments)})" if arguments else name


def is_built_in(name: str) -> bool:
    """Whether this text, with any arguments in brackets, names a strategy that needs no import."""
    return name.partition("(")[0].strip() in _BUILT_IN


def takes_budget(choice: object) -> bool:
    return isinstance(choice, type) and "budget" in inspect.signature(choice).parameters


def lacks_budget(choice: CacheChoice) -> bool:
    """Whether the strategy takes a budget, and has none in its brackets."""
    found, arguments = look_up("kv_cache", choice, _BUILT_IN) if isinstance(choice, str) else (choice, {})
    return takes_budget(found) and "budget" not in arguments


def _instantiate(choice: Any, budget: int | None) -> Any:
    """Makes the strategy that a name or a class stands for. An instance or a function is returned as it is."""
    arguments: dict[str, Any] = {}
    if isinstance(choice, str):
        choice, arguments = look_up("kv_cache", choice, _BUILT_IN)
    if isinstance(choice, type) and hasattr(choice, "score") and not issubclass(choice, KVCache):
        raise CacheError(f"{choice.__name__} is not a KVCache. Give a Compressor as compress, not as kv_cache.")
    if budget is not None and not takes_budget(choice):
        raise CacheError(
            "kv_budget needs a kv_cache that takes one: window, h2o, snapkv, or a class with a budget argument. "
            "An instance already has its own."
        )
    if not (isinstance(choice, type) and issubclass(choice, KVCache)):
        if arguments:
            raise CacheError("Only a KVCache class takes arguments in brackets. Leave them out.")
        return choice
    if budget is not None and arguments.setdefault("budget", budget) != budget:
        raise CacheError(
            f"kv_budget is {budget}, but kv_cache has budget={arguments['budget']!r} in its brackets. Give only one."
        )
    try:
        return choice(**arguments)
    except TypeError as error:
        if takes_budget(choice) and "budget" not in arguments:
            raise CacheError(
                f"kv_cache {choice.__name__} needs a kv_budget: the tokens to keep, such as 1024."
            ) from error
        raise CacheError(f"Cannot make the cache: {first_line(error)}. Check its arguments.") from error


def strategy_for_slot(strategy: KVCache, layer: LayerSpec, max_length: int, ranks: Ranks) -> KVCache:
    """What really serves one cache slot of a block that was given this strategy. Refuses what cannot work."""
    if not isinstance(strategy, KVCache):
        raise CacheError(f"kv_cache gave {strategy!r} for block {layer.index}. It must give a KVCache.")
    if layer.kind not in strategy.layer_kinds:
        raise CacheError(
            f"{type(strategy).__name__} cannot serve block {layer.index}, whose kind is {layer.kind!r}. "
            "Leave kv_cache unset, or use HybridKVCache."
        )
    while isinstance(strategy, HybridKVCache):
        if methods_of(strategy) != _HYBRID_METHODS:
            raise CacheError(
                f"{type(strategy).__name__} replaces HybridKVCache's allocate or attend, but each layer calls its "
                "part directly. Override them in the parts, and give those to HybridKVCache."
            )
        strategy = part_for(strategy, layer)
    if layer.rule != "delta" and not isinstance(strategy, RecurrentKVCache):
        raise CacheError(
            f"{type(strategy).__name__} is written for the delta rule, which block {layer.index} does not follow. "
            "Leave kv_cache unset, or subclass RecurrentKVCache and call its attend."
        )
    if isinstance(strategy, EvictingKVCache):
        strategy = _bounded_or_exact(strategy, layer, max_length)
    if layer.kind == "attention":
        _check_formats(strategy, layer)
    if layer.shard is not None and layer.shard.ranks_per_head > 1:
        strategy = _among_peers(strategy, layer, ranks.peers(layer.shard.ranks_per_head))
    return strategy


def _bounded_or_exact(strategy: EvictingKVCache, layer: LayerSpec, max_length: int) -> KVCache:
    """The strategy; or if the layer could never exceed the budget, the exact cache, which rewinds more freely."""
    name = type(strategy).__name__
    fits = min(layer.window or max_length, max_length) <= strategy.budget
    if fits and driver_for(strategy, layer).has_kernels:
        return DenseKVCache()
    if layer.window and fits:
        raise CacheError(
            f"kv_cache {name} has its own allocate or attend, which cannot serve block {layer.index}'s sliding window. "
            "Give a function from block index to strategy, with DenseKVCache for such blocks."
        )
    if layer.window:
        raise CacheError(
            f"kv_cache {name} cannot evict inside block {layer.index}'s sliding window of "
            f"{layer.window}. Raise kv_budget from {strategy.budget} to at least that."
        )
    return strategy


def _check_formats(strategy: KVCache, layer: LayerSpec) -> None:
    if layer.formats is None:
        return
    if not isinstance(strategy, DenseKVCache):
        raise CacheError(
            f"kv_dtype {'/'.join(layer.formats)} cannot go with kv_cache {type(strategy).__name__}, which stores "
            "keys and values itself. Give one float type."
        )
    if layer.values_are_keys and len(set(layer.formats)) > 1:
        raise CacheError(
            f"kv_dtype {'/'.join(layer.formats)} gives keys and values two formats, but block {layer.index} stores one "
            "latent that is both. Give one."
        )
    if "int4" in layer.formats and layer.key_size % 2:
        raise CacheError(f"kv_dtype int4 needs an even head size, not {layer.key_size}. Use int8.")


def _among_peers(strategy: KVCache, layer: LayerSpec, peers: PeerGroup) -> KVCache:
    """Ranks with the same KV head split it by position if it grows without bound, and otherwise each keep it all."""
    if isinstance(strategy, EvictingKVCache) and keeps_queries(strategy):
        raise CacheError(
            f"kv_cache {type(strategy).__name__} cannot go with tensor_parallel on more devices than KV heads, since "
            "it needs all the queries of a head. Use fewer devices, sequential, or the window cache."
        )
    if type(strategy) is DenseKVCache and not layer.window:
        return ShardedKVCache(peers)
    return strategy
