"""One block of the network: a mixer and an MLP, each added to the residual stream."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.base import KVCache
from litcache.model.config import Config
from litcache.model.layers import Norm
from litcache.model.mixers import MIXERS
from litcache.model.mlp import make_mlp
from litcache.model.recordable import recordable
from litcache.model.step import Step


@recordable
class Block(nn.Module):
    """Mixes tokens in `attn`, whose class the layer type chooses, and then features in `mlp`."""

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__()
        mixer_class = MIXERS[config.layer_types[block_idx]]
        placement = "pre" if mixer_class.always_pre_norm else config.norm_placement

        def norm(side: str) -> nn.Module:
            return Norm.of(config, config.n_embd) if placement in (side, "both") else nn.Identity()

        self.parallel_residual = config.parallel_residual
        self.norm_1 = norm("pre")
        self.attn = mixer_class(config, block_idx, kv_cache)
        self.post_attention_norm = norm("post")
        self.norm_2 = norm("pre")
        self.mlp = make_mlp(config, block_idx)
        self.post_mlp_norm = norm("post")

    def forward(
        self, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention, batch: Step | None = None
    ) -> Tensor:
        """Users call and wrap blocks with these arguments. With no step as `batch`, each row is a whole sequence."""
        if batch is None:
            batch = Step.whole(x.new_zeros(x.shape[:2], dtype=torch.int64))
        step = replace(batch, rotation=rotation, mha=mha)
        add = ops.current().add

        attended = self.attn(self.norm_1(x), step)
        h = add(x, self.post_attention_norm(attended))
        transformed = self.mlp(self.norm_2(x if self.parallel_residual else h))
        return add(h, self.post_mlp_norm(transformed))
