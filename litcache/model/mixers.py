"""A block's `attn`: the projections around softmax attention, or around the delta rule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.packing import Packing
from litcache.kvcache import Batch, KVCache, LayerSpec
from litcache.model.config import Config
from litcache.model.layers import Linear, Norm
from litcache.model.recordable import recordable
from litcache.ops.delta_rule import Gates


class Mixer(nn.Module):
    """What the two have in common: one projection to q, k and v, in that order, and a cache strategy."""

    def __init__(self, config: Config, layer: LayerSpec, kv_cache: KVCache | None, bias: bool) -> None:
        super().__init__()
        self.layer = layer
        self.kv_cache = kv_cache
        self.widths = [
            layer.query_heads * layer.key_size,
            layer.key_heads * layer.key_size,
            layer.value_heads * layer.value_size,
        ]
        self.qkv = Linear(config.n_embd, sum(self.widths), bias)

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key_shape, value_shape = (-1, self.layer.key_size), (-1, self.layer.value_size)
        return q.unflatten(-1, key_shape), k.unflatten(-1, key_shape), v.unflatten(-1, value_shape)


@recordable
class CausalSelfAttention(Mixer):
    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        sliding = config.layer_types[block_idx] == "sliding_attention"
        layer = LayerSpec(
            index=block_idx,
            kind="attention",
            query_heads=config.n_head,
            key_heads=config.n_query_groups,
            value_heads=config.n_query_groups,
            key_size=config.head_size,
            value_size=config.head_size,
            window=config.sliding_window_size if sliding else None,
        )
        super().__init__(config, layer, kv_cache, config.attn_bias)
        self.norm_q, self.norm_k = (
            Norm.of(config, config.head_size if config.norm_qk == "head" else width)
            if config.norm_qk
            else nn.Identity()
            for width in self.widths[:2]
        )
        self.gate = Linear(config.n_embd, self.widths[0], config.attn_bias) if config.attn_output_gate else None
        self.proj = Linear(self.widths[0], config.n_embd, config.attn_proj_bias)
        self.adapter: nn.Module | None
        self.register_module("adapter", None)

    def forward(
        self, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention, batch: Batch | Packing | None
    ) -> Tensor:
        operators = ops.current()
        q, k, v = self.qkv(x).split(self.widths, dim=-1)
        q, k = self.norm_q(q), self.norm_k(k)
        if rotation is not None:
            q, k = (operators.rope(part, rotation, self.layer.key_size) for part in (q, k))
        q, k, v = self.split_heads(q, k, v)
        y = self._transform_output(mha(q, k, v, self.layer, self.kv_cache, batch), q, mha).flatten(-2)
        if self.gate is not None:
            y = operators.activate(self.gate(x), "sigmoid", times=y)
        output: Tensor = self.proj(y)
        return output

    def _transform_output(self, y: Tensor, query: Tensor, mha: MultiHeadSelfAttention) -> Tensor:
        """Where an adapter adds to the attention's result. Both tensors are [batch, tokens, heads, size]."""
        return y if self.adapter is None else self.adapter(y, query, mha, self)


@recordable
class GatedDeltaNet(Mixer):
    """GDN, KDA or GDN2: the same layer, with a decay and gates for each head or for each channel."""

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        layer = LayerSpec(
            index=block_idx,
            kind="recurrent",
            query_heads=config.delta_key_heads,
            key_heads=config.delta_key_heads,
            value_heads=config.delta_value_heads,
            key_size=config.delta_key_size,
            value_size=config.delta_value_size,
            conv_size=config.delta_conv_size,
        )
        super().__init__(config, layer, kv_cache, bias=False)
        kind, width = config.layer_types[block_idx], config.n_embd
        _, key_width, value_width = self.widths
        self.gate_heads = layer.key_heads if kind == "gdn2" else layer.value_heads
        self.erase_limit = 2.0 if config.delta_negative_eigenvalues else 1.0
        self.output_activation = config.delta_output_gate or ("sigmoid" if kind == "kda" else "silu")

        def low_rank(outputs: int, bias: bool) -> nn.Module:
            return nn.Sequential(Linear(width, layer.value_size, bias=False), Linear(layer.value_size, outputs, bias))

        decays = self.gate_heads * (1 if kind == "gdn" else layer.key_size)
        self.conv_weight = nn.Parameter(torch.empty(sum(self.widths), layer.conv_size))
        self.decay = Linear(width, decays, bias=False) if kind == "gdn" else low_rank(decays, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.gate_heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(decays, dtype=torch.float32))
        self.erase = Linear(width, key_width if kind == "gdn2" else layer.value_heads, bias=False)
        self.write = Linear(width, value_width, bias=False) if kind == "gdn2" else None
        self.gate = Linear(width, value_width, bias=False) if kind == "gdn" else low_rank(value_width, bias=True)
        self.norm = Norm(layer.value_size, config.norm_eps if config.delta_norm_eps is None else config.delta_norm_eps)
        self.proj = Linear(value_width, width, bias=False)
        if not self.A_log.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.conv_weight.uniform_(-1, 1).mul_(self.layer.conv_size**-0.5)
        self.A_log.uniform_(1, 16).log_()
        self.dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()  # the inverse of softplus

    def forward(
        self, x: Tensor, rotation: Tensor | None, mha: MultiHeadSelfAttention, batch: Batch | Packing | None
    ) -> Tensor:
        operators = ops.current()
        q, k, v = self.split_heads(*self.qkv(x).split(self.widths, dim=-1))
        log_decay = operators.log_decay(self.decay(x), self.A_log, self.dt_bias)
        erase = operators.activate(self.erase(x).float(), "sigmoid", factor=self.erase_limit)
        write = erase if self.write is None else operators.activate(self.write(x).float(), "sigmoid")
        gates = Gates(
            log_decay.unflatten(-1, (self.gate_heads, -1)),
            erase.unflatten(-1, (self.gate_heads, -1)),
            write.unflatten(-1, (self.layer.value_heads, -1)),
            self.conv_weight,
        )
        y = self.norm(mha(q, k, v, self.layer, self.kv_cache, batch, gates).flatten(-2))
        output: Tensor = self.proj(operators.activate(self.gate(x).float(), self.output_activation, y).to(x.dtype))
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves the decay's parameters, but never casts them: an error there compounds with every token."""
        protected = (self.A_log, self.dt_bias, self.A_log.grad, self.dt_bias.grad)

        def keeping_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            cast = result.dtype != tensor.dtype and any(tensor is other for other in protected)
            return tensor.to(result.device) if cast else result

        return super()._apply(keeping_float32, recurse)  # type: ignore[no-untyped-call]
