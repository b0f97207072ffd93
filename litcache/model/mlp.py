"""A block's `mlp`: plain, gated, or a mixture of experts."""

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.model.config import Config
from litcache.model.layers import Linear, init_normal
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shardable, Shards, channels
from litcache.ops.packed import as_weight


@recordable
class GatedMLP(Shardable):
    """proj(activation(fc_1(x)) * fc_2(x)), as in Llama."""

    def __init__(self, config: Config, hidden: int) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.fc_1 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.fc_2 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.proj = Linear(hidden, config.n_embd, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = ops.current().activate(self.fc_1(x), self.activation, times=self.fc_2(x))
        output: Tensor = self.sum_over_ranks(self.proj(hidden))
        return output

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.proj.in_features)
        return Shards(outputs={"fc_1": [units], "fc_2": [units]}, inputs={"proj": units})


@recordable
class PlainMLP(Shardable):
    """proj(activation(fc(x))), as in GPT-2."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.fc = Linear(config.n_embd, config.intermediate_size, config.mlp_bias)
        self.proj = Linear(config.intermediate_size, config.n_embd, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = ops.current().activate(self.fc(x), self.activation)
        output: Tensor = self.sum_over_ranks(self.proj(hidden))
        return output

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.proj.in_features)
        return Shards(outputs={"fc": [units]}, inputs={"proj": units})


@recordable
class MixtureOfExperts(Shardable):
    """Sends each token through the few gated MLPs that a router chooses. Their weights are stacked by rows."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.n_embd
        self.activation = config.mlp_activation
        self.top_k = config.n_expert_per_token
        self.renormalize = config.moe_renormalize
        self.hidden = config.moe_intermediate_size
        self.gate = Linear(width, config.n_expert, bias=False)
        self.experts_fc_1 = nn.Parameter(torch.empty(config.n_expert * self.hidden, width))
        self.experts_fc_2 = nn.Parameter(torch.empty(config.n_expert * self.hidden, width))
        self.experts_proj = nn.Parameter(torch.empty(config.n_expert * width, self.hidden))
        for weight in self.parameters(recurse=False):
            init_normal(weight)
        self.shared_expert = GatedMLP(config, config.shared_expert_size) if config.shared_expert_size else None
        self.shared_expert_gate = Linear(width, 1, bias=False) if config.shared_expert_size else None

    def forward(self, x: Tensor) -> Tensor:
        operators = ops.current()
        width = x.size(-1)
        weights = [
            as_weight(self.experts_fc_1, self.hidden, width),
            as_weight(self.experts_fc_2, self.hidden, width),
            as_weight(self.experts_proj, width, self.hidden),
        ]
        y = operators.experts(x, self.gate(x), weights, self.activation, self.top_k, self.renormalize)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            shared = operators.activate(self.shared_expert_gate(x), "sigmoid", times=self.shared_expert(x))
            y = operators.add(y, shared)
        output: Tensor = self.sum_over_ranks(y)
        return output

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.hidden)
        rows = [channels(units, 1, start) for start in range(0, self.gate.out_features * self.hidden, self.hidden)]
        outputs = {"experts_fc_1": rows, "experts_fc_2": rows}
        inputs = {"experts_proj": units}
        if self.shared_expert is not None:
            shared = self.shared_expert.shards(rank)
            outputs |= {f"shared_expert.{name}": list(kept) for name, kept in shared.outputs.items()}
            inputs |= {f"shared_expert.{name}": kept for name, kept in shared.inputs.items()}
        return Shards(outputs, inputs, attributes={"hidden": len(units)})


def make_mlp(config: Config, block_idx: int) -> nn.Module:
    if config.n_expert and block_idx not in config.dense_mlp_layers:
        return MixtureOfExperts(config)
    return GatedMLP(config, config.intermediate_size) if config.mlp_gated else PlainMLP(config)
