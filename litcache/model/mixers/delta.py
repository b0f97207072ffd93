"""The projections and gates around the delta rule."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import KVCache, LayerSpec
from litcache.caches.inputs import Inputs
from litcache.caches.shard import HeadShard
from litcache.model.config import Config
from litcache.model.fusing import SharesInput, gated_norm
from litcache.model.layers import Linear, Norm
from litcache.model.mixers.decay import DecayingLayer
from litcache.model.mixers.qkv import QKVMixer, qkv_rows, with_heads
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards, channels
from litcache.model.step import Step
from litcache.ops.delta_rule import RawGates


@recordable
class GatedDeltaNet(QKVMixer, SharesInput, DecayingLayer):
    """GDN, KDA or GDN2: the same layer, with a decay and gates for each head or for each channel.

    GDN has one of each for a head. KDA decays each channel. GDN2 also erases and writes each channel, with two gates.
    """

    always_pre_norm = True

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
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
        self.caches = [layer]
        self.variant = variant = config.layer_types[block_idx]
        self.gate_heads = layer.key_heads if variant == "gdn2" else layer.value_heads
        self.erase_limit = 2.0 if config.delta_negative_eigenvalues else 1.0
        self.output_activation = config.delta_output_gate or ("sigmoid" if variant == "kda" else "silu")
        width = config.n_embd
        _, key_width, value_width = self.widths
        decays = self.gate_heads * (1 if variant == "gdn" else layer.key_size)

        def gate_projection(outputs: int, low_rank_bias: bool) -> nn.Module:
            """A projection for the decay or the output gate. It has full rank in GDN, and a low rank in the others."""
            if variant == "gdn":
                return Linear(width, outputs, bias=False)
            down = Linear(width, layer.value_size, bias=False)
            return nn.Sequential(down, Linear(layer.value_size, outputs, low_rank_bias))

        self.qkv = Linear(width, sum(self.widths), bias=False)
        self.conv_weight = nn.Parameter(torch.empty(sum(self.widths), layer.conv_size))
        self.decay = gate_projection(decays, low_rank_bias=False)
        self.A_log = nn.Parameter(torch.empty(self.gate_heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(decays, dtype=torch.float32))
        self.erase = Linear(width, key_width if variant == "gdn2" else layer.value_heads, bias=False)
        self.write = Linear(width, value_width, bias=False) if variant == "gdn2" else None
        self.gate = gate_projection(value_width, low_rank_bias=config.delta_gate_bias)
        self.norm = Norm(layer.value_size, config.norm_eps if config.delta_norm_eps is None else config.delta_norm_eps)
        self.proj = Linear(value_width, width, bias=False)
        self.reset_parameters()

    def input_layers(self) -> list[nn.Module]:
        return [layer for layer in (self.qkv, self.gate, self.decay, self.erase, self.write) if layer is not None]

    def forward(self, x: Tensor, step: Step) -> Tensor:
        operators = ops.current()
        qkv, output_gate, *for_gates = self.project_input(x)
        q, k, v = self.split_heads(*qkv.split(self.widths, dim=-1))
        raw = self._raw_gates(*for_gates)
        kernel_activates = operators.fuses and step.table is not None
        gates = raw if kernel_activates else operators.activate_gates(raw)
        y = step.mix(Inputs(q, k, v, gates), self.layer)
        y = gated_norm(y.flatten(-2), self.norm, output_gate, self.output_activation)
        output: Tensor = self.sum_over_ranks(self.proj(y.to(x.dtype)))
        return output

    def _raw_gates(self, decay: Tensor, erase: Tensor, write: Tensor | None = None) -> RawGates:
        return RawGates(
            decay.unflatten(-1, (self.gate_heads, -1)),
            erase.unflatten(-1, (self.gate_heads, -1)),
            None if write is None else write.unflatten(-1, (self.layer.value_heads, -1)),
            self.A_log,
            self.dt_bias,
            self.erase_limit,
            self.conv_weight,
        )

    def shards(self, rank: Rank) -> Shards:
        layer = self.layer
        key_heads = rank.heads(layer.key_heads, may_share=True)
        value_heads = rank.heads(layer.value_heads)
        gate_heads = key_heads if self.variant == "gdn2" else value_heads
        rows = qkv_rows(layer, key_heads, key_heads, value_heads)
        values = channels(value_heads, layer.value_size)
        decays = channels(gate_heads, len(self.dt_bias) // self.gate_heads)
        last = "" if self.variant == "gdn" else ".1"  # of a low-rank projection, only the second half is shared out
        outputs: dict[str, Sequence[range]] = {
            "qkv": rows,
            "conv_weight": rows,
            "A_log": [gate_heads],
            "dt_bias": [decays],
            f"decay{last}": [decays],
            f"gate{last}": [values],
            "erase": [value_heads],
        }
        if self.variant == "gdn2":
            outputs["erase"] = [channels(key_heads, layer.key_size)]
            outputs["write"] = [values]
        shard = HeadShard(key_heads, key_heads, value_heads, rows, ranks_per_head=1)
        attributes = {"gate_heads": len(gate_heads)}
        return Shards(outputs, inputs={"proj": values}, attributes=attributes, caches=[with_heads(layer, shard)])
