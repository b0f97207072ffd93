"""The projections around a gated short convolution."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.shard import HeadShard
from litcache.model.config import Config
from litcache.model.layers import Linear
from litcache.model.mixers.qkv import QKVMixer, qkv_rows, with_heads
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards
from litcache.model.step import Step
from litcache.ops.recurrence import ConvolutionGates


@recordable
class GatedConvolution(QKVMixer):
    """proj(C * conv(B * x)), as in LFM2. `qkv` gives C, B and x, and each channel counts as a head of size 1."""

    always_pre_norm = True

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        width = config.n_embd
        layer = LayerSpec(
            index=block_idx,
            kind="recurrent",
            rule="convolution",
            query_heads=width,
            key_heads=width,
            value_heads=width,
            key_size=1,
            value_size=1,
            conv_size=config.conv_size,
        )
        self.caches = [layer]
        self.qkv = Linear(width, 3 * width, config.conv_bias)
        self.conv_weight = nn.Parameter(torch.empty(width, layer.conv_size))
        self.conv_bias = nn.Parameter(torch.zeros(width)) if config.conv_bias else None
        self.proj = Linear(width, width, config.conv_bias)
        if not self.conv_weight.is_meta:
            nn.init.uniform_(self.conv_weight, -(layer.conv_size**-0.5), layer.conv_size**-0.5)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.split_heads(*self.qkv(x).split(self.widths, dim=-1))
        y = step.mix(Inputs(q, k, v, ConvolutionGates(self.conv_weight, self.conv_bias)), self.layer)
        output: Tensor = self.sum_over_ranks(self.proj(y.flatten(-2).to(x.dtype)))
        return output

    def shards(self, rank: Rank) -> Shards:
        own = rank.units(self.layer.value_heads)
        outputs: dict[str, Sequence[range]] = {"qkv": qkv_rows(self.layer, own, own, own), "conv_weight": [own]}
        if self.conv_bias is not None:
            outputs["conv_bias"] = [own]
        shard = HeadShard(own, own, own, channels=[own], ranks_per_head=1)
        return Shards(outputs, inputs={"proj": own}, caches=[with_heads(self.layer, shard)])
