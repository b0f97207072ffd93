"""From the cache options to a layout: which cache slots a network has, and what serves each."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from litcache.attention import replaces_attention
from litcache.caches.base import KVCache, LayerSpec, RopeSpec
from litcache.caches.dense import DenseKVCache
from litcache.caches.evicting import MIN_BUDGET, EvictingKVCache, interval_for
from litcache.caches.hybrid import HybridKVCache
from litcache.caches.layout import Layout
from litcache.caches.policies import WindowKVCache
from litcache.caches.select import CacheChoice, DTypeChoice, select_formats, strategy_by_block, strategy_for_slot
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.tail import Side
from litcache.errors import CacheError, check_integer
from litcache.model.layers import Norm
from litcache.model.mixers import Mixer
from litcache.model.network import Network
from litcache.runtime.balancing import balanced_basis

MAX_ENDLESS_LENGTH = 2**20  # beyond, float32 no longer resolves RoPE's angles

MIN_CHECKPOINT_BYTES = 192 * 2**20


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """The arguments of `GPT.set_kv_caches`."""

    batch_size: int = 1
    max_seq_length: int | None = None
    kv_cache: CacheChoice = None
    kv_budget: int | None = None
    kv_dtype: DTypeChoice = None
    checkpoint_bytes: int | None = None
    fixed: bool = False
    float16_on_cpu: bool = False  # `LLM`'s default: with no kv_dtype, take 16 bits even beside float32 weights

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, error=CacheError)
        check_integer("checkpoint_bytes", self.checkpoint_bytes or 0, minimum=0, error=CacheError)


class CacheSetup:
    """The strategies that the options give a network's cache slots. Making one checks them, and needs no weights.

    Attributes:
        strategies: For each slot.
        by_mixer: What each mixer with a slot shows as its `kv_cache`.
    """

    def __init__(self, network: Network, options: CacheOptions) -> None:
        self.options = options
        self.max_length = network.max_seq_length if options.max_seq_length is None else options.max_seq_length
        longest = max(network.config.block_size, MAX_ENDLESS_LENGTH)
        check_integer("max_seq_length", self.max_length, maximum=longest, error=CacheError)
        self._formats = select_formats(options.kv_dtype)
        if self._formats is None and options.float16_on_cpu and network.weights_device.type == "cpu":
            self._formats = ("float16", "float16")
        self._mixers = [mixer for mixer in network.mixers() if mixer.caches]
        self.strategies: list[KVCache] = []
        self.by_mixer: dict[Mixer, KVCache] = {}
        self._choose_strategies(network)
        self.check_network(network)

    def layout(self, network: Network) -> Layout:
        """The drivers of all slots. Make it again whenever the weights change, as they may have moved or been cast."""
        slots = [(mixer, layer) for mixer in self._mixers for layer in mixer.caches]
        layers = []
        for (mixer, declared), strategy in zip(slots, self.strategies, strict=True):
            layer = self._describe(network, mixer, declared)
            if isinstance(strategy, DenseKVCache) and layer.codecs[Side.KEYS].bits:
                layer = self._with_key_basis(network, mixer, layer)
            layers.append(layer)
        return Layout(layers, self.strategies, self.max_length, network.weights_device)

    def checkpoint_bytes(self, network: Network) -> int:
        """The budget for checkpoints. By default it follows the weights, since larger models have larger states."""
        if self.options.checkpoint_bytes is not None:
            return self.options.checkpoint_bytes
        own_bytes = sum(weight.nbytes for weight in network.parameters())
        return max(MIN_CHECKPOINT_BYTES, sum(network.ranks.collect(own_bytes)) // 8)

    def check_network(self, network: Network) -> None:
        """Refuses a way of attending that the caches would ignore."""
        if replaces_attention(network.mha) and any(map(_has_built_in_attention, self.strategies)):
            raise CacheError(
                "model.mha overrides scaled_dot_product_attention, which the built-in caches do not call, so decoding "
                "would ignore it. Write that attention as a KVCache too, and give it as kv_cache."
            )

    def check_strategies(self, mixers: Sequence[Mixer]) -> None:
        """Refuses to go on if a user has changed the mixers or their strategies behind the caches' back."""
        if [mixer.kv_cache for mixer in mixers if mixer.caches] != list(self.by_mixer.values()):
            raise CacheError(
                "A block's kv_cache has been replaced since the caches were set. Call set_kv_caches again."
            )

    def _choose_strategies(self, network: Network) -> None:
        """Fills `strategies` and `by_mixer`. With no `kv_cache`, a block keeps its own, or gets the exact one."""
        exact = HybridKVCache()
        own = {mixer.caches[0].index: mixer.kv_cache or exact for mixer in self._mixers}
        choice = own.__getitem__ if self.options.kv_cache is None else self.options.kv_cache
        has_attention = any(layer.kind == "attention" for mixer in self._mixers for layer in mixer.caches)
        strategy_of = strategy_by_block(choice, self.options.kv_budget, has_attention)
        is_endless = self.max_length > network.config.block_size
        if is_endless and not has_attention:
            raise self._too_long(network)

        for mixer in self._mixers:
            given = strategy_of(mixer.caches[0].index)
            for declared in mixer.caches:
                layer = self._describe(network, mixer, declared)
                strategy = strategy_for_slot(given, layer, self.max_length, network.ranks)
                _check_serves_all_options(strategy, layer)
                if is_endless and layer.kind == "attention":
                    strategy = self._within_context(network, strategy, layer)
                self.strategies.append(strategy)
            self.by_mixer[mixer] = self.strategies[-1] if len(mixer.caches) == 1 else given

    def _describe(self, network: Network, mixer: Mixer, layer: LayerSpec) -> LayerSpec:
        """A slot as its mixer declared it, with what the options and the weights add."""
        dtype = _default_dtype(network)
        formats = self._formats
        if formats and formats[0] == formats[1] and "float" in formats[0]:  # one float type, which any cache can store
            dtype = getattr(torch, formats[0])
            formats = None
        has_fixed_angles = network.long_rope_after is None or self.max_length <= network.long_rope_after
        movable_keys = has_fixed_angles and not network.config.learned_positions
        rope = network.ropes[layer.index]
        is_remote = layer.device.type == "meta"  # the block is another rank's
        return replace(
            layer,
            scale=network.mha.scale,
            dtype=dtype,
            device=layer.device if is_remote else network.weights_device,
            input_size=network.config.n_embd,
            formats=formats,
            movable_keys=movable_keys,
            rope=None if rope is None else RopeSpec(rope.frequencies, rope.amplitude, rope.long_after),
            output_weight=mixer.output_weight(layer),
            value_weight=mixer.value_weight(layer),
            sinks=mixer.attention_sinks(layer),
        )

    def _with_key_basis(self, network: Network, mixer: Mixer, layer: LayerSpec) -> LayerSpec:
        """The slot with a basis for its quantised keys, if the weights suggest a better one than the plain."""
        projection = mixer.query_key_projection(layer)
        if projection is None:
            return layer
        norm = getattr(network.transformer.h[layer.index], "norm_1", None)
        horizon = max(network.config.block_size, self.max_length)
        basis = balanced_basis(layer, projection, norm if isinstance(norm, Norm) else None, horizon, network.ranks)
        return replace(layer, key_basis=basis)

    def _within_context(self, network: Network, strategy: KVCache, layer: LayerSpec) -> KVCache:
        """The strategy for sequences longer than the trained context, or a refusal.

        No token may see another from further away than that context, so a window's budget may have to be lowered.
        """
        context = network.config.block_size
        if not isinstance(strategy, WindowKVCache):
            if not layer.movable_keys or (layer.window or self.max_length) > context:
                raise self._too_long(network)
            return strategy
        # Between evictions it holds up to an interval beyond its budget.
        budgets = range(min(strategy.budget, context), MIN_BUDGET - 1, -1)
        budget = next((each for each in budgets if each + interval_for(each) <= context), None)
        if not layer.movable_keys or strategy.budget > context or budget is None:
            raise self._too_long(network)
        if budget == strategy.budget:
            return strategy
        warnings.warn(
            f"kv_budget is lowered from {strategy.budget} to {budget}: the window holds up to {interval_for(budget)} "
            f"more tokens between evictions, and all must fit in the model's context of {context}.",
            stacklevel=1,
        )
        return WindowKVCache(budget, strategy.pinned)

    def _too_long(self, network: Network) -> CacheError:
        return CacheError(
            f"max_seq_length must be from 1 to {network.config.block_size}, the model's context, not "
            f"{self.max_length}. A model with RoPE can go further with kv_cache 'window' and a kv_budget within its "
            "context."
        )


def _default_dtype(network: Network) -> torch.dtype:
    """The type of keys and values. On a CPU the arithmetic is float32, so 16 bits are best spent on precision."""
    if network.weights_dtype.itemsize > 2:
        return torch.float32
    return torch.float16 if network.weights_device.type == "cpu" else network.weights_dtype


def _check_serves_all_options(strategy: KVCache, layer: LayerSpec) -> None:
    """Refuses a user's own `attend` where attention is more than it has been told to compute."""
    if _has_built_in_attention(strategy) and "attend" not in vars(strategy):
        return
    if layer.softcap is not None:
        ignored = f"block {layer.index}'s soft cap"
    elif layer.sinks is not None:
        ignored = f"block {layer.index}'s attention sinks"
    elif layer.is_shared:
        ignored = f"the later blocks that read block {layer.index}'s cache"
    else:
        return
    raise CacheError(
        f"kv_cache {type(strategy).__name__} has its own attend, which would ignore {ignored}. "
        "Use a built-in cache, or an EvictingKVCache that writes only score."
    )


def _has_built_in_attention(strategy: KVCache) -> bool:
    """Whether its `attend` is that of a built-in attention cache, rather than a user's or a recurrence."""
    return type(strategy).attend in (DenseKVCache.attend, EvictingKVCache.attend, ShardedKVCache.attend)
