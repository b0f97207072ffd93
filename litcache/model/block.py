"""One block of the network: a mixer and an MLP, each added to the residual stream."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.base import KVCache
from litcache.model.config import Config
from litcache.model.fusing import ResidualStream
from litcache.model.layer_embeddings import LayerInput
from litcache.model.layers import Norm, scaled
from litcache.model.mixers import MIXERS
from litcache.model.mixers.shared_kv import SharedKVAttention
from litcache.model.mlp import NormedExperts, has_experts, make_mlp
from litcache.model.recordable import recordable
from litcache.model.step import Step


@recordable
class Block(nn.Module):
    """Mixes tokens in `attn`, whose class the layer type chooses, and then features in `mlp`.

    The layer type "mlp" mixes no tokens, and with `Config.single_part_blocks` the other types have no MLP.
    """

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__()
        mixer_class = SharedKVAttention if block_idx in config.kv_sources else MIXERS[config.layer_types[block_idx]]
        placement = "pre" if mixer_class.always_pre_norm else config.norm_placement
        self.has_mixer = config.layer_types[block_idx] != "mlp"
        has_mlp = not (self.has_mixer and config.single_part_blocks)

        def norm(side: str, has_part: bool) -> nn.Module:
            """The norm on one side of the mixer or the MLP, if the block has that part and a norm there."""
            return Norm.of(config, config.n_embd) if has_part and placement in (side, "both") else nn.Identity()

        self.parallel_residual = config.parallel_residual
        self.residual_multiplier = config.multiplier("residual")
        self.norm_1 = norm("pre", self.has_mixer)
        self.attn = mixer_class(config, block_idx, kv_cache)
        self.post_attention_norm = norm("post", self.has_mixer)
        self.norm_2 = norm("pre", has_mlp)
        self.mlp = make_mlp(config, block_idx) if has_mlp else None
        self.post_mlp_norm = norm("post", has_mlp)

        has_experts_beside = has_mlp and config.moe_beside_mlp and has_experts(config, block_idx)
        self.experts = NormedExperts(config) if has_experts_beside else None
        self.dense_mlp_norm = Norm.of(config, config.n_embd) if has_experts_beside else nn.Identity()
        self.layer_input = LayerInput(config, block_idx) if config.layer_embedding_size else None
        self.scale = nn.Parameter(torch.ones(1)) if config.block_scales else None

    def forward(
        self, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention, batch: Step | None = None
    ) -> Tensor:
        """Users call and wrap blocks with these arguments. `batch` is the step; with none, each row is a sequence."""
        if batch is None:
            batch = Step.whole(x.new_zeros(x.shape[:2], dtype=torch.int64))
        stream = ResidualStream(x)
        self.update(stream, replace(batch, rotation=rotation, mha=mha))
        return stream.value()

    def update(self, stream: ResidualStream, step: Step) -> None:
        """Adds the results of its parts to the stream. The step must have this block's `rotation` and `mha`."""
        operators = ops.current()
        mlp_input = ResidualStream(stream.value()) if self.parallel_residual else stream
        if self.has_mixer:
            attended = self.attn(stream.normed(self.norm_1), step)
            stream.add(scaled(self.post_attention_norm(attended), self.residual_multiplier))
        if self.mlp is not None:
            transformed = self.mlp(mlp_input.normed(self.norm_2))
            if self.experts is not None:
                transformed = operators.add(self.dense_mlp_norm(transformed), self.experts(mlp_input.value()))
            stream.add(scaled(self.post_mlp_norm(transformed), self.residual_multiplier))
        if self.layer_input is not None:
            stream.add(self.layer_input(stream.value(), step.layer_embeddings))
        if (scale := self.scale) is not None:
            output = stream.value()
            gains = ops.constant(self, lambda: scale.float().repeat(output.size(-1)))
            stream.replace(operators.affine(output, gains))
