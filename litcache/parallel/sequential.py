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
    if count > config.n_layer:
        raise LitCacheError(f"{config.n_layer} blocks cannot go on {count} devices. Use 1 to {config.n_layer}.")


def keep_own_blocks(model: Network, ranks: Ranks) -> None:
    blocks = model.transformer.h
    model.block_owners = [index * ranks.count // len(blocks) for index in range(len(blocks))]
    for index, owner in enumerate(model.block_owners):
        if owner != ranks.index:
            mixers = [module for module in blocks[index].modules() if isinstance(module, Mixer)]
            blocks[index] = RemoteBlock(model.config, index, mixers).train(model.training)
