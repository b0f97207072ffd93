"""The small modules. Their weights stay at the checkpoint's width, whatever the type of the activations."""

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.model.adapting import Adaptable
from litcache.model.config import Config
from litcache.model.recordable import recordable
from litcache.ops.packed import Weight, as_weight
from litcache.ops.reference import Normalisation

_NARROW = 24  # a layer with fewer outputs, such as one for each head, is too small for quantising to save anything


def init_normal(weight: Tensor) -> None:
    """Gives a matrix its random values. On the meta device that would only import PyTorch's compiler, slowly."""
    if not weight.is_meta:
        nn.init.normal_(weight, std=0.02)


def scaled(x: Tensor, factor: float) -> Tensor:
    """x times a constant. Most models have 1, which costs nothing."""
    return x if factor == 1 else ops.current().activate(x, "identity", factor=factor)


@recordable
class Linear(nn.Linear, Adaptable):
    """A linear layer whose weight may be floats or codes. An `adapter`, if it has one, changes its output.

    Attributes:
        is_folded: Whether its owner folds the weight into other products. It must then stay floats, and cannot have
            a different adapter for each row of a step.
        is_narrow: Whether it has too few outputs to be worth quantising.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.is_folded = False
        self.is_narrow = outputs < _NARROW
        self.start_without_adapters()

    def reset_parameters(self) -> None:
        init_normal(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def matrix(self) -> Weight:
        return as_weight(self)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.current().linear(x, self.matrix, self.bias)
        return self.adapted(x, y, self.in_features)


@recordable
class Embedding(nn.Embedding, Adaptable):
    """A table of rows that may be floats or codes. Like a `Linear`, it may have an `adapter`."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.start_without_adapters()

    def reset_parameters(self) -> None:
        init_normal(self.weight)

    def remember_type(self) -> None:
        """Notes the float type before the weight becomes codes. An empty buffer holds it, so that it follows casts."""
        self.register_buffer("_floats", torch.empty(0, dtype=self.dtype, device="cpu"), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return (self.weight if self.weight.is_floating_point() else self.get_buffer("_floats")).dtype

    def forward(self, indices: Tensor) -> Tensor:
        table = as_weight(self, dtype=self.dtype)
        y = ops.current().lookup(table, indices)
        return self.adapted(indices, y, self.num_embeddings)


@recordable
class WeightlessNorm(nn.Module):
    """RMSNorm over each group of `size` features, with nothing learned."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.size = size
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        ones = ops.constant(self, lambda: torch.ones(self.size, dtype=torch.float32, device=x.device))
        return ops.current().norm(x, ones, None, self.eps)


@recordable
class Norm(nn.Module):
    """RMSNorm or LayerNorm over each group of `size` features."""

    def __init__(self, size: int, eps: float, layer_norm: bool = False, unit_offset: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.layer_norm = layer_norm
        self.offset = 1.0 if unit_offset else 0.0  # is added to the weight
        self.weight = nn.Parameter(torch.full((size,), 1 - self.offset))
        self.bias = nn.Parameter(torch.zeros(size)) if layer_norm else None

    @classmethod
    def of(cls, config: Config, size: int) -> "Norm":
        """The kind of norm that the config asks for."""
        layer_norm = config.norm_class_name == "LayerNorm"
        return cls(size, config.norm_eps, layer_norm=layer_norm, unit_offset=config.norm_unit_offset)

    @property
    def settings(self) -> Normalisation:
        return Normalisation(self.weight, self.bias, self.eps, centered=self.layer_norm, offset=self.offset)

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().norm(x, *self.settings)


@recordable
class GroupedNorm(nn.Module):
    """RMSNorm over each of several groups of features, with a weight for every feature of every group."""

    def __init__(self, width: int, groups: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.group_size = width // groups
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        operators = ops.current()
        ones, gains = ops.constant(self, lambda: (self.weight.new_ones(self.group_size), self.weight.float()))
        return operators.affine(operators.norm(x, ones, None, self.eps), gains)
