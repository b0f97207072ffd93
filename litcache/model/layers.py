"""The small modules. Their weights stay at the checkpoint's width, whatever the type of the activations."""

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.model.config import Config
from litcache.model.recordable import recordable
from litcache.ops.packed import Weight, as_weight

_NARROW = 24  # outputs, such as one for each head: too few for quantising to save anything


def init_normal(weight: Tensor) -> None:
    if not weight.is_meta:  # which would import PyTorch's compiler, and take seconds
        nn.init.normal_(weight, std=0.02)


@recordable
class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.is_narrow = outputs < _NARROW
        self.adapter: nn.Module | None
        self.register_module("adapter", None)

    def reset_parameters(self) -> None:
        init_normal(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def matrix(self) -> Weight:
        return as_weight(self.weight, self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.current().linear(x, self.matrix, self.bias)
        return y if self.adapter is None else self.adapter(x, y)


@recordable
class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        init_normal(self.weight)

    def remember_type(self) -> None:
        """For when the weight becomes codes. An empty buffer follows casts."""
        self.register_buffer("_floats", torch.empty(0, dtype=self.dtype, device="cpu"), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return (self.weight if self.weight.is_floating_point() else self.get_buffer("_floats")).dtype

    def forward(self, indices: Tensor) -> Tensor:
        return ops.current().lookup(
            as_weight(self.weight, self.num_embeddings, self.embedding_dim, self.dtype), indices
        )


@recordable
class Norm(nn.Module):
    """RMSNorm or LayerNorm over each group of `size` features."""

    def __init__(self, size: int, eps: float, layer_norm: bool = False, unit_offset: bool = False) -> None:
        super().__init__()
        self.eps, self.layer_norm, self.offset = eps, layer_norm, float(unit_offset)
        self.weight = nn.Parameter(torch.full((size,), 1 - self.offset))
        self.bias = nn.Parameter(torch.zeros(size)) if layer_norm else None

    @classmethod
    def of(cls, config: Config, size: int) -> "Norm":
        return cls(size, config.norm_eps, config.norm_class_name == "LayerNorm", config.norm_unit_offset)

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().norm(x, self.weight, self.bias, self.eps, self.layer_norm, self.offset)


@recordable
class GatedMLP(nn.Module):
    def __init__(self, config: Config, hidden: int) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.fc_1 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.fc_2 = Linear(config.n_embd, hidden, config.mlp_bias)
        self.proj = Linear(hidden, config.n_embd, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.proj(ops.current().activate(self.fc_1(x), self.activation, times=self.fc_2(x)))
        return y


@recordable
class PlainMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.mlp_activation
        self.fc = Linear(config.n_embd, config.intermediate_size, config.mlp_bias)
        self.proj = Linear(config.intermediate_size, config.n_embd, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.proj(ops.current().activate(self.fc(x), self.activation))
        return y


@recordable
class MixtureOfExperts(nn.Module):
    """The experts are gated MLPs, whose weights are stacked by rows."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, hidden, experts = config.n_embd, config.moe_intermediate_size, config.n_expert
        self.activation, self.top_k = config.mlp_activation, config.n_expert_per_token
        self.renormalize, self.hidden = config.moe_renormalize, hidden
        self.gate = Linear(width, experts, bias=False)
        self.experts_fc_1 = nn.Parameter(torch.empty(experts * hidden, width))
        self.experts_fc_2 = nn.Parameter(torch.empty(experts * hidden, width))
        self.experts_proj = nn.Parameter(torch.empty(experts * width, hidden))
        for weight in self.parameters(recurse=False):
            init_normal(weight)
        self.shared_expert = GatedMLP(config, config.shared_expert_size) if config.shared_expert_size else None
        self.shared_expert_gate = Linear(width, 1, bias=False) if config.shared_expert_size else None

    def forward(self, x: Tensor) -> Tensor:
        operators = ops.current()
        weights = [as_weight(weight, self.hidden, x.size(-1)) for weight in (self.experts_fc_1, self.experts_fc_2)]
        weights.append(as_weight(self.experts_proj, x.size(-1), self.hidden))
        y = operators.experts(x, self.gate(x), weights, self.activation, self.top_k, self.renormalize)
        if self.shared_expert is None or self.shared_expert_gate is None:
            return y
        return operators.add(y, operators.activate(self.shared_expert_gate(x), "sigmoid", times=self.shared_expert(x)))


def make_mlp(config: Config, block_idx: int) -> nn.Module:
    if config.n_expert and block_idx not in config.dense_mlp_layers:
        return MixtureOfExperts(config)
    return GatedMLP(config, config.intermediate_size) if config.mlp_gated else PlainMLP(config)
