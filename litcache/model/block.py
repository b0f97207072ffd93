"""One block of the network: a mixer and an MLP, each added to the residual stream."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.base import KVCache
from litcache.model.config import Config
from litcache.model.layer_embeddings import LayerInput
from litcache.model.layers import Norm
from litcache.model.mixers import MIXERS
from litcache.model.mixers.reading import ReadingAttention
from litcache.model.mlp import NormedExperts, has_experts, make_mlp
from litcache.model.recordable import recordable
from litcache.model.step import Step


@recordable
class Block(nn.Module):
    """Mixes tokens in `attn`, whose class the layer type chooses, and then features in `mlp`."""

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__()
        mixer_class = ReadingAttention if block_idx in config.kv_sources else MIXERS[config.layer_types[block_idx]]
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

        has_experts_beside = config.moe_beside_mlp and has_experts(config, block_idx)
        self.experts = NormedExperts(config) if has_experts_beside else None
        self.dense_mlp_norm = Norm.of(config, config.n_embd) if has_experts_beside else nn.Identity()
        self.layer_input = LayerInput(config, block_idx) if config.layer_embedding_size else None
        self.scale = nn.Parameter(torch.ones(1)) if config.block_scales else None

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
        if self.experts is not None:
            transformed = add(self.dense_mlp_norm(transformed), self.experts(h))
        return self._finished(add(h, self.post_mlp_norm(transformed)), step)

    def _finished(self, h: Tensor, step: Step) -> Tensor:
        """Adds the block's own embedding, and applies its scale, if it has those."""
        operators = ops.current()
        if self.layer_input is not None:
            h = operators.add(h, self.layer_input(h, step.layer_embeddings))
        if (scale := self.scale) is not None:
            h = operators.affine(h, ops.constant(self, lambda: scale.float().repeat(h.size(-1))))
        return h
