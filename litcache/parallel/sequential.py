"""The sequential strategy: each rank holds a run of blocks, with their caches."""

from dataclasses import replace

import torch
from torch import Tensor

from litcache.caches.base import LayerSpec
from litcache.collectives import Ranks
from litcache.errors import LitCacheError
from litcache.model.config import Config
from litcache.model.mixers import Mixer
from litcache.model.network import Network
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards


@recordable
class RemoteBlock(Mixer):
    """Stands in for another rank's block. Its cache slots are on the meta device, so that all ranks plan alike."""

    def __init__(self, config: Config, block_idx: int, mixers: list[Mixer]) -> None:
        super().__init__(config, block_idx, mixers[0].kv_cache if mixers else None)
        self.caches = [_on_meta_device(mixer, layer) for mixer in mixers for layer in mixer.caches]

    @property
    def attn(self) -> "RemoteBlock":
        return self

    def attention_sinks(self, layer: LayerSpec) -> Tensor | None:
        return layer.sinks

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x

    def shards(self, rank: Rank) -> Shards:
        raise LitCacheError("A model that is spread by blocks cannot also be sharded.")


def _on_meta_device(mixer: Mixer, layer: LayerSpec) -> LayerSpec:
    sinks = mixer.attention_sinks(layer)
    return replace(layer, device=torch.device("meta"), sinks=None if sinks is None else sinks.detach().to("meta"))


def check_block_count(config: Config, count: int) -> None:
    """Refuses a number of ranks that would leave one with no block, or part the blocks that share a cache."""
    most = _first_shared(config) + 1
    if config.kv_sources and count > most:
        raise LitCacheError(f"The blocks from {most - 1} on share caches, and so a device. Use 1 to {most} devices.")
    if count > config.n_layer:
        raise LitCacheError(f"{config.n_layer} blocks cannot go on {count} devices. Use 1 to {config.n_layer}.")


def _first_shared(config: Config) -> int:
    """The first block whose cache later ones read, or the number of blocks."""
    return min(config.kv_sources.values(), default=config.n_layer)


def _block_owners(config: Config, count: int) -> list[int]:
    """The rank of each block. The runs are even, unless the last must take more to have all that share caches."""
    owners = [index * count // config.n_layer for index in range(config.n_layer)]
    first = _first_shared(config)
    if first >= owners.index(count - 1):
        return owners
    return [index * (count - 1) // first for index in range(first)] + [count - 1] * (config.n_layer - first)


def keep_own_blocks(model: Network, ranks: Ranks) -> None:
    """Puts a `RemoteBlock` in the place of each block that is another rank's."""
    blocks = model.transformer.h
    model.block_owners = _block_owners(model.config, ranks.count)
    for index, owner in enumerate(model.block_owners):
        if owner != ranks.index:
            mixers = [module for module in blocks[index].modules() if isinstance(module, Mixer)]
            blocks[index] = RemoteBlock(model.config, index, mixers).train(model.training)
