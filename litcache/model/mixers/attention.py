"""The projections around softmax attention."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.shard import HeadShard
from litcache.model.config import Config
from litcache.model.fusing import SharesInput, norm_and_rope
from litcache.model.layers import Linear, Norm, WeightlessNorm
from litcache.model.mixers.base import LoRARole
from litcache.model.mixers.qkv import QKVMixer, qkv_rows, with_heads
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards, channels
from litcache.model.step import Step
from litcache.ops.packed import Weight


def attention_slot(config: Config, block_idx: int) -> LayerSpec:
    """The cache slot of an attention block that has keys and values of its own."""
    kv_heads, head_size = config.attention_sizes(block_idx)
    is_sliding = config.layer_types[block_idx] == "sliding_attention"
    return LayerSpec(
        index=block_idx,
        kind="attention",
        query_heads=config.n_head,
        key_heads=kv_heads,
        value_heads=kv_heads,
        key_size=head_size,
        value_size=head_size,
        window=config.sliding_window_size if is_sliding else None,
        softcap=config.attention_logit_softcapping,
        is_shared=block_idx in config.kv_sources.values(),
    )


@recordable
class CausalSelfAttention(QKVMixer, SharesInput):
    """Grouped-query attention, full or sliding, with optional norms on q and k and an optional output gate."""

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        layer = attention_slot(config, block_idx)
        self.caches = [layer]
        if block_idx not in config.nope_layers:
            self.rope = "local" if layer.window else "global"
        self.query_growth = (config.query_growth, config.query_growth_interval) if config.query_growth else None
        self.norms_span_heads = config.norm_qk == "all"
        query_width, key_width, _ = self.widths

        def norm(width: int) -> nn.Module:
            if config.norm_qk is None:
                return nn.Identity()
            return Norm.of(config, width if self.norms_span_heads else layer.key_size)

        self.qkv_parts = 2 if config.has_values_from_keys(block_idx) else 3  # q and k, or q, k and v
        self.qkv = Linear(config.n_embd, sum(self.widths[: self.qkv_parts]), config.attn_bias)
        self.norm_q = norm(query_width)
        self.norm_k = norm(key_width)
        self.norm_v = WeightlessNorm(layer.value_size, config.norm_eps) if config.norm_v else nn.Identity()
        self.gate = Linear(config.n_embd, query_width, config.attn_bias) if config.attn_output_gate else None
        self.proj = Linear(query_width, config.n_embd, config.attn_proj_bias)
        self.sinks = nn.Parameter(torch.zeros(config.n_head)) if config.attention_sinks else None
        self.adapter: nn.Module | None  # adds to the attention's result
        self.register_module("adapter", None)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v before their norms and RoPE, with the heads side by side."""
        return self._split(self.qkv(x))

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives q, k and v. If the projection has no values, the keys stand in for them."""
        parts = qkv.split(self.widths[: self.qkv_parts], dim=-1)
        return parts[0], parts[1], parts[-1]

    def input_layers(self) -> list[nn.Module]:
        return [self.qkv] if self.gate is None else [self.qkv, self.gate]

    def forward(self, x: Tensor, step: Step) -> Tensor:
        operators = ops.current()
        projected = self.project_input(x)
        q, k, v = self._split(projected[0])
        q, k = norm_and_rope(q, k, self.norm_q, self.norm_k, step.rotation, self.layer.key_size)
        v = self.norm_v(v)
        if self.query_growth is not None:
            q = operators.scale_by_position(q, step.positions, *self.query_growth)
        q, k, v = self.split_heads(q, k, v)
        if self.layer.is_shared:
            step.share(k, v, self.layer)
        layer = self.layer if self.sinks is None else replace(self.layer, sinks=self.sinks)
        y = step.mix(Inputs(q, k, v, x=x), layer)
        if self.adapter is not None:
            y = self.adapter(y, q, step.mha, self)
        y = y.flatten(-2)
        if self.gate is not None:
            y = operators.activate(projected[1], "sigmoid", times=y)
        output: Tensor = self.sum_over_ranks(self.proj(y))
        return output

    def shards(self, rank: Rank) -> Shards:
        layer = self.layer
        query_heads = rank.heads(layer.query_heads)
        kv_heads = rank.heads(layer.key_heads, may_share=True)
        rows = qkv_rows(layer, query_heads, kv_heads, kv_heads)
        queries = channels(query_heads, layer.key_size)
        outputs: dict[str, Sequence[range]] = {"qkv": rows[: self.qkv_parts]}
        if self.gate is not None:
            outputs["gate"] = [queries]
        if self.sinks is not None:
            outputs["sinks"] = [query_heads]
        if self.norms_span_heads:
            outputs["norm_q"] = [queries]
            outputs["norm_k"] = [channels(kv_heads, layer.key_size)]
        shard = HeadShard(query_heads, kv_heads, kv_heads, rows, ranks_per_head=max(1, rank.total // layer.key_heads))
        return Shards(outputs, inputs={"proj": queries}, caches=[with_heads(layer, shard)])

    def output_weight(self, layer: LayerSpec) -> Weight | None:
        return self.proj.matrix if isinstance(self.proj, Linear) else None

    def attention_sinks(self, layer: LayerSpec) -> Tensor | None:
        return self.sinks

    def query_key_projection(self, layer: LayerSpec) -> Linear | None:
        if layer.is_shared:  # other blocks' queries would have to suit the basis too
            return None
        return self.qkv if isinstance(self.qkv, Linear) and isinstance(self.norm_k, nn.Identity) else None

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        roles = super().lora_roles()
        if self.gate is not None:  # checkpoints keep it in one module with the queries
            roles["gate"] = [LoRARole("query", range(self.gate.out_features))]
        return roles
