"""A block's `mlp`: plain, gated, or a mixture of experts."""

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.model.config import Config
from litcache.model.fusing import SharesInput
from litcache.model.layers import Linear, Norm, init_normal, scaled
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shardable, Shards, channels
from litcache.ops.experts import ClampedSwiGLU, Experts, Projection, Routing
from litcache.ops.packed import as_weight


@recordable
class GatedMLP(Shardable, SharesInput):
    """proj(activation(fc_1(x)) * fc_2(x)), as in Llama."""

    def __init__(self, config: Config, hidden: int) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.gate_multiplier = config.multiplier("mlp_gate")
        self.output_multiplier = config.multiplier("mlp_out")
        self.fc_1 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.fc_2 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.proj = Linear(hidden, config.n_embd, config.mlp_bias)

    def input_layers(self) -> list[nn.Module]:
        return [self.fc_1, self.fc_2]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project_input(x)
        hidden = ops.current().activate(scaled(gate, self.gate_multiplier), self.activation, times=up)
        output: Tensor = self.sum_over_ranks(scaled(self.proj(hidden), self.output_multiplier))
        return output

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.proj.in_features)
        return Shards(outputs={"fc_1": [units], "fc_2": [units]}, inputs={"proj": units})


@recordable
class PlainMLP(Shardable):
    """proj(activation(fc(x))), as in GPT-2."""

    def __init__(self, config: Config, hidden: int) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.fc = Linear(config.n_embd, hidden, config.mlp_bias)
        self.proj = Linear(hidden, config.n_embd, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = ops.current().activate(self.fc(x), self.activation)
        output: Tensor = self.sum_over_ranks(self.proj(hidden))
        return output

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.proj.in_features)
        return Shards(outputs={"fc": [units]}, inputs={"proj": units})


@recordable
class MixtureOfExperts(Shardable):
    """Sends each token through the few MLPs that a router, `gate`, chooses. Their weights are stacked by rows.

    Gated experts have `experts_fc_1`, `experts_fc_2` and `experts_proj`, and others `experts_fc` and `experts_proj`.
    Each may have a bias, as in `experts_proj_bias`.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        count = config.n_expert
        self.width = config.moe_latent_size or config.n_embd
        self.hidden = config.moe_intermediate_size
        self.activation: str | ClampedSwiGLU = config.mlp_activation
        if config.moe_swiglu_limit is not None:
            self.activation = ClampedSwiGLU(config.moe_swiglu_limit, config.moe_swiglu_alpha)
        self.routing = Routing(
            top_k=config.n_expert_per_token,
            renormalize=config.moe_renormalize,
            eps=config.moe_renormalize_eps,
            sigmoid=config.moe_router == "sigmoid",
            scale=config.moe_scale,
            groups=config.moe_groups,
            top_groups=config.moe_groups_per_token,
        )
        self.gate = Linear(config.n_embd, count, config.moe_router_bias)
        self.selection_bias = (
            nn.Parameter(torch.zeros(count, dtype=torch.float32)) if config.moe_selection_bias else None
        )
        self.expert_scales = nn.Parameter(torch.ones(count)) if config.moe_expert_scales else None

        self.first_layers = ["experts_fc_1", "experts_fc_2"] if config.moe_gated else ["experts_fc"]
        for name in self.first_layers:
            self._add_stack(name, count * self.hidden, self.width, config.moe_bias)
        self._add_stack("experts_proj", count * self.width, self.hidden, config.moe_bias)
        self.adds_output_biases = True  # of several ranks only one does, so that their sum has each once

        self.to_latent = Linear(config.n_embd, self.width, config.mlp_bias) if config.moe_latent_size else None
        self.from_latent = Linear(self.width, config.n_embd, config.mlp_bias) if config.moe_latent_size else None
        shared_class = GatedMLP if config.moe_gated else PlainMLP
        self.shared_expert = shared_class(config, config.shared_expert_size) if config.shared_expert_size else None
        has_shared_gate = config.shared_expert_size and config.shared_expert_gate
        self.shared_expert_gate = Linear(config.n_embd, 1, bias=False) if has_shared_gate else None

    def _add_stack(self, name: str, rows: int, columns: int, has_bias: bool) -> None:
        weight = nn.Parameter(torch.empty(rows, columns))
        init_normal(weight)
        self.register_parameter(name, weight)
        self.register_parameter(f"{name}_bias", nn.Parameter(torch.zeros(rows)) if has_bias else None)

    def stacks(self) -> list[nn.Parameter]:
        """The experts' matrices."""
        return [self.get_parameter(name) for name in (*self.first_layers, "experts_proj")]

    def forward(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        """The router reads x too, unless it is given an input of its own."""
        operators = ops.current()
        scores = self.gate(x if router_input is None else router_input)
        routing = self.routing._replace(selection_bias=self.selection_bias, expert_scales=self.expert_scales)
        experts_input = x if self.to_latent is None else self.to_latent(x)
        y = operators.experts(experts_input, scores, self._experts(), routing)
        if self.from_latent is not None:
            y = self.from_latent(y)
        if self.shared_expert is not None:
            shared = self.shared_expert(x)
            if self.shared_expert_gate is not None:
                shared = operators.activate(self.shared_expert_gate(x), "sigmoid", times=shared)
            y = operators.add(y, shared)
        output: Tensor = self.sum_over_ranks(y)
        return output

    def _experts(self) -> Experts:
        def projection(name: str) -> Projection:
            return Projection(as_weight(self, name), getattr(self, f"{name}_bias"))

        if "experts_fc" in self.first_layers:
            gate = None
            up = projection("experts_fc")
        else:
            gate = projection("experts_fc_1")
            up = projection("experts_fc_2")
        down = projection("experts_proj")
        if not self.adds_output_biases:
            down = Projection(down.weight)
        return Experts(gate, up, down, self.activation)

    def shards(self, rank: Rank) -> Shards:
        units = rank.units(self.hidden)
        rows = [channels(units, 1, offset=expert * self.hidden) for expert in range(self.gate.out_features)]
        names = [name + ending for name in self.first_layers for ending in ("", "_bias")]
        outputs = {name: rows for name in names if getattr(self, name) is not None}
        inputs = {"experts_proj": units}
        if self.from_latent is not None:
            inputs["from_latent"] = range(self.width)  # all of them, but its output is one part of a sum
        if self.shared_expert is not None:
            shared = self.shared_expert.shards(rank)
            outputs |= {f"shared_expert.{name}": list(kept) for name, kept in shared.outputs.items()}
            inputs |= {f"shared_expert.{name}": kept for name, kept in shared.inputs.items()}
        return Shards(outputs, inputs, attributes={"hidden": len(units), "adds_output_biases": rank.number == 0})


@recordable
class NormedExperts(MixtureOfExperts):
    """Gemma 4's experts, beside a dense MLP. They take the residual stream itself, and so have their own norms."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.router_norm = Norm.of(config, config.n_embd)
        self.norm_before = Norm.of(config, config.n_embd)
        self.norm_after = Norm.of(config, config.n_embd)

    def forward(self, x: Tensor, router_input: Tensor | None = None) -> Tensor:
        normed_for_router = self.router_norm(x if router_input is None else router_input)
        normed_for_router = scaled(normed_for_router, x.size(-1) ** -0.5)
        output: Tensor = self.norm_after(super().forward(self.norm_before(x), normed_for_router))
        return output


def has_experts(config: Config, block_idx: int) -> bool:
    return config.n_expert > 0 and block_idx not in config.dense_mlp_layers


def make_mlp(config: Config, block_idx: int) -> nn.Module:
    """A block's `mlp`. With `Config.moe_beside_mlp` it is dense, and the block holds the experts itself."""
    if has_experts(config, block_idx) and not config.moe_beside_mlp:
        return MixtureOfExperts(config)
    mlp_class = GatedMLP if config.mlp_gated else PlainMLP
    is_double = config.kv_shared_double_mlp and block_idx in config.kv_sources
    return mlp_class(config, 2 * config.intermediate_size if is_double else config.intermediate_size)
