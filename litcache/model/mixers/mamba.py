"""The projections and gates around Mamba-2's recurrence, alone in a block or beside attention."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.shard import HeadShard
from litcache.model.config import Config
from litcache.model.fusing import SharesInput
from litcache.model.layers import GroupedNorm, Linear, Norm, scaled
from litcache.model.mixers.attention import CausalSelfAttention
from litcache.model.mixers.base import LoRARole, Mixer
from litcache.model.mixers.decay import DecayingLayer
from litcache.model.mixers.qkv import qkv_roles, qkv_rows, qkv_widths, with_heads
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards, channels
from litcache.model.step import Step
from litcache.ops.state_space import StateSpaceGates

_PARTS = ("c", "b", "x", "dt", "gate")  # of the checkpoint's one input projection


def _slot(config: Config, block_idx: int, part: int) -> LayerSpec:
    """The cache slot of a Mamba-2 layer. Each group of B and C counts as a head of keys and queries."""
    return LayerSpec(
        index=block_idx,
        part=part,
        kind="recurrent",
        rule="state_space",
        query_heads=config.mamba_groups,
        key_heads=config.mamba_groups,
        value_heads=config.mamba_heads,
        key_size=config.mamba_state_size,
        value_size=config.mamba_head_size,
        conv_size=config.mamba_conv_size,
    )


@recordable
class Mamba2Layer(SharesInput, DecayingLayer):
    """Mamba-2's weights and arithmetic. A mixer holds it as `mamba`, and owns its cache slot.

    `qkv` gives C, B and x, which act as queries, keys and values.
    """

    def __init__(self, config: Config, layer: LayerSpec) -> None:
        super().__init__()
        width = config.n_embd
        widths = qkv_widths(layer)
        inner = widths[2]
        self.input_multiplier = config.multiplier("mamba_in")
        self.part_multipliers = {part: config.multiplier(f"mamba_{part}") for part in _PARTS}
        self.output_multiplier = config.multiplier("mamba_out")
        self.norm_place = config.mamba_norm

        self.qkv = Linear(width, sum(widths), config.mamba_bias)
        self.gate = Linear(width, inner, config.mamba_bias)
        self.dt = Linear(width, layer.value_heads, config.mamba_bias)
        self.conv_weight = nn.Parameter(torch.empty(sum(widths), layer.conv_size))
        self.conv_bias = nn.Parameter(torch.zeros(sum(widths))) if config.mamba_conv_bias else None
        self.A_log = nn.Parameter(torch.empty(layer.value_heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(layer.value_heads, dtype=torch.float32))
        self.D = nn.Parameter(torch.ones(layer.value_heads, dtype=torch.float32))
        self.norm: nn.Module = nn.Identity()
        if config.mamba_norm and layer.key_heads == 1:
            self.norm = Norm(inner, config.norm_eps)
        elif config.mamba_norm:
            self.norm = GroupedNorm(inner, layer.key_heads, config.norm_eps)
        self.proj = Linear(inner, width, config.mamba_proj_bias)
        self.reset_parameters()

    def input_layers(self) -> list[nn.Module]:
        return [self.qkv, self.gate, self.dt]

    def forward(self, x: Tensor, step: Step, layer: LayerSpec) -> Tensor:
        x = scaled(x, self.input_multiplier)
        qkv, gate, raw_dt = self.project_input(x)
        c, b, inner_x = qkv.split(qkv_widths(layer), dim=-1)

        multipliers = self.part_multipliers
        q = scaled(c, multipliers["c"]).unflatten(-1, (-1, layer.key_size))
        k = scaled(b, multipliers["b"]).unflatten(-1, (-1, layer.key_size))
        v = scaled(inner_x, multipliers["x"]).unflatten(-1, (-1, layer.value_size))
        raw_dt = scaled(raw_dt.float(), multipliers["dt"]).unsqueeze(-1)
        gate = scaled(gate.float(), multipliers["gate"])
        gates = StateSpaceGates(raw_dt, self.dt_bias, self.A_log, self.D, self.conv_weight, self.conv_bias)
        y = step.mix(Inputs(q, k, v, gates), layer).flatten(-2)

        activate = ops.current().activate
        if self.norm_place == "before_gate":
            y = activate(gate, "silu", times=self.norm(y))
        else:
            y = self.norm(activate(gate, "silu", times=y))
        return scaled(self.proj(y.to(x.dtype)), self.output_multiplier)

    def shards(self, rank: Rank, layer: LayerSpec) -> Shards:
        """What a rank keeps, by the names that the parts have in the mixer.

        Several ranks may have the same group of B and C, unless each group has a norm of its own.
        """
        groups = rank.heads(layer.key_heads, may_share=not isinstance(self.norm, GroupedNorm))
        heads = rank.heads(layer.value_heads)
        rows = qkv_rows(layer, groups, groups, heads)
        values = channels(heads, layer.value_size)
        outputs: dict[str, Sequence[range]] = {"qkv": rows, "conv_weight": rows, "gate": [values]}
        outputs |= {name: [heads] for name in ("dt", "A_log", "dt_bias", "D")}
        if self.conv_bias is not None:
            outputs["conv_bias"] = rows
        if self.norm_place is not None:
            outputs["norm"] = [values]
        slot = with_heads(layer, HeadShard(groups, groups, heads, rows, ranks_per_head=1))
        outputs = {f"mamba.{name}": kept for name, kept in outputs.items()}
        return Shards(outputs, inputs={"mamba.proj": values}, caches=[slot])


def _with_mamba_roles(roles: dict[str, list[LoRARole]], layer: LayerSpec) -> dict[str, list[LoRARole]]:
    """Adds Mamba-2's roles. Its output projection has none, since PEFT refuses one there in most of these families."""
    return roles | {"mamba.qkv": qkv_roles(layer), "mamba.proj": []}


@recordable
class Mamba2(Mixer):
    """Mamba-2 as a block's only mixer."""

    always_pre_norm = True

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        self.caches = [_slot(config, block_idx, part=0)]
        self.mamba = Mamba2Layer(config, self.caches[0])

    def forward(self, x: Tensor, step: Step) -> Tensor:
        output: Tensor = self.sum_over_ranks(self.mamba(x, step, self.caches[0]))
        return output

    def shards(self, rank: Rank) -> Shards:
        return self.mamba.shards(rank, self.caches[0])

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        return _with_mamba_roles(super().lora_roles(), self.caches[0])


@recordable
class AttentionAndMamba2(CausalSelfAttention):
    """Attention and Mamba-2 read the same input, each with a cache slot of its own, and their results are added."""

    always_pre_norm = True

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        self.caches = [self.layer, _slot(config, block_idx, part=1)]
        self.input_multiplier = config.multiplier("attention_in")
        self.output_multiplier = config.multiplier("attention_out")
        self.mamba = Mamba2Layer(config, self.caches[1])

    def forward(self, x: Tensor, step: Step) -> Tensor:
        attended = super().forward(scaled(x, self.input_multiplier), step)
        recurred = self.sum_over_ranks(self.mamba(x, step, self.caches[1]))
        return ops.current().add(scaled(attended, self.output_multiplier), recurred)

    def shards(self, rank: Rank) -> Shards:
        attention = super().shards(rank)
        mamba = self.mamba.shards(rank, self.caches[1])
        return replace(
            attention,
            outputs={**attention.outputs, **mamba.outputs},
            inputs={**attention.inputs, **mamba.inputs},
            caches=[*attention.caches, *mamba.caches],
        )

    def attention_sinks(self, layer: LayerSpec) -> Tensor | None:
        return self.sinks if layer.kind == "attention" else None

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        return _with_mamba_roles(super().lora_roles(), self.caches[1])
