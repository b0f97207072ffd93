"""Multi-head latent attention (MLA), computed on the latent itself by weight absorption."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.shard import HeadShard
from litcache.errors import LitCacheError
from litcache.model.config import Config
from litcache.model.layers import Linear, Norm
from litcache.model.mixers.base import LoRARole, Mixer
from litcache.model.recordable import needs_python, recordable
from litcache.model.sharding import Rank, Shards, channels
from litcache.model.step import Step
from litcache.ops.packed import Weight


class _Folded(NamedTuple):
    """The up-projection, as one matrix for each head's query and one for its output."""

    into_latent: Tensor  # [heads, latent, nope_size]
    out_of_latent: Tensor  # [heads, value, latent]
    value_bias: Tensor | None  # [heads, value]


@recordable
class LatentAttention(Mixer):
    """Attention whose keys and values are all projections, by `kv_up`, of one latent for each token.

    Weight absorption avoids making them: the keys' projection is folded into the queries, and the values' is applied
    to the output. So the cache has one KV head, whose entry is a rotary part that all heads share, and then the
    latent. It is both the key and the value.
    """

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        self.latent_size = config.latent_size
        self.rotary_size = config.latent_rotary_size
        self.nope_size = config.head_size - self.rotary_size  # the part of a head's query and key without RoPE
        self.value_size = config.latent_value_size
        self.is_interleaved = config.latent_rope_interleaved
        entry_size = self.rotary_size + self.latent_size
        layer = LayerSpec(
            index=block_idx,
            kind="attention",
            query_heads=config.n_head,
            key_heads=1,
            value_heads=1,
            key_size=entry_size,
            value_size=entry_size,
            values_are_keys=True,
        )
        self.caches = [layer]
        if block_idx not in config.nope_layers:
            self.rope = "global"

        query_rank = config.latent_query_rank
        self.q_down = Linear(config.n_embd, query_rank, config.attn_bias) if query_rank else None
        self.norm_q = Norm(query_rank, config.latent_norm_eps) if query_rank else None
        self.q = Linear(query_rank or config.n_embd, config.n_head * config.head_size, bias=False)
        self.kv_down = Linear(config.n_embd, entry_size, config.attn_bias)
        self.norm_kv = Norm(self.latent_size, config.latent_norm_eps)
        self.kv_up = Linear(self.latent_size, config.n_head * (self.nope_size + self.value_size), bias=False)
        self.kv_up.is_folded = True
        self.proj = Linear(config.n_head * self.value_size, config.n_embd, config.attn_proj_bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        operators = ops.current()
        if operators.adapter_choices is not None and getattr(self.kv_up, "adapter", None) is not None:
            raise LitCacheError("A named adapter cannot take the place of one on kv_b_proj. Load the base without it.")
        folded = ops.constant(self, lambda: self._fold(x))

        query_latent = x if self.q_down is None or self.norm_q is None else self.norm_q(self.q_down(x))
        queries = self.q(query_latent).unflatten(-1, (-1, self.nope_size + self.rotary_size))
        nope, rotary = queries.split([self.nope_size, self.rotary_size], dim=-1)
        q = self._join_and_rotate(rotary, operators.linear_per_head(nope, folded.into_latent), step)

        latent, rotary = self.kv_down(x).unsqueeze(-2).split([self.latent_size, self.rotary_size], dim=-1)
        entries = self._join_and_rotate(rotary, self.norm_kv(latent), step)

        mixed = step.mix(Inputs(q, entries, entries, x=x), self.caches[0])
        y = operators.linear_per_head(mixed[..., self.rotary_size :], folded.out_of_latent, folded.value_bias)
        output: Tensor = self.sum_over_ranks(self.proj(y.flatten(-2)))
        return output

    def _join_and_rotate(self, rotary: Tensor, latent: Tensor, step: Step) -> Tensor:
        """Joins the two, [..., heads, size]. The rotary part comes first, where everything else expects RoPE."""
        operators = ops.current()
        joined = operators.join_rotary(rotary, latent, self.is_interleaved)
        if step.rotation is None:
            return joined
        return operators.rope(joined.flatten(-2), step.rotation, joined.size(-1)).view(joined.shape)

    def _fold(self, x: Tensor) -> _Folded:
        """Returns `kv_up` as the matrices that each head's query and output absorb, with the values' bias if any.

        An adapter, a hook or a wrapper makes `kv_up` differ from its stored weight, so then it is measured. Its output
        for zero is the bias, and its output for each unit vector, less that bias, is a column of the weight. `x` gives
        only the dtype and the device.
        """
        bias = None
        if isinstance(self.kv_up, Linear) and self.kv_up.adapter is None and not needs_python(self.kv_up):
            weight: Tensor = self.kv_up.weight
        else:
            unit_vectors_then_zero = torch.eye(self.latent_size + 1, self.latent_size, dtype=x.dtype, device=x.device)
            outputs = self.kv_up(unit_vectors_then_zero)
            at_zero = outputs[-1]
            weight = (outputs[:-1] - at_zero).T
            bias = self._split(at_zero)[1].contiguous()  # a softmax ignores the keys' bias
        for_keys, for_values = self._split(weight)
        return _Folded(for_keys.mT.contiguous(), for_values.contiguous(), bias)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `kv_up` that give keys, and those that give values, each by head."""
        by_head = rows.unflatten(0, (-1, self.nope_size + self.value_size))
        return by_head[:, : self.nope_size], by_head[:, self.nope_size :]

    def shards(self, rank: Rank) -> Shards:
        """Every rank computes the latent, and the dense cache then shares it out by position."""
        heads = rank.heads(self.caches[0].query_heads)
        outputs = {
            "q": [channels(heads, self.nope_size + self.rotary_size)],
            "kv_up": [channels(heads, self.nope_size + self.value_size)],
        }
        shard = HeadShard(heads, range(1), range(1), channels=(), ranks_per_head=rank.total)
        layer = replace(self.caches[0], query_heads=len(heads), shard=shard)
        return Shards(outputs, inputs={"proj": channels(heads, self.value_size)}, caches=[layer])

    def output_weight(self, layer: LayerSpec) -> Weight | None:
        return self.proj.matrix if isinstance(self.proj, Linear) and isinstance(self.kv_up, Linear) else None

    def value_weight(self, layer: LayerSpec) -> Tensor | None:
        return self._split(self.kv_up.weight.detach())[1] if isinstance(self.kv_up, Linear) else None

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        """The latent counts as the value, and the rotary part as the key. `kv_up` has no role, as it is folded."""
        latent = range(self.latent_size)
        roles = {
            "q": [LoRARole("query", range(self.q.out_features))],
            "kv_down": [LoRARole("value", latent), LoRARole("key", range(latent.stop, self.kv_down.out_features))],
            "proj": [LoRARole("projection", range(self.proj.out_features))],
        }
        if self.q_down is not None:
            roles["q_down"] = [LoRARole("query", range(self.q_down.out_features))]
        return roles
