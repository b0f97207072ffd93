"""Where a backend that `fuses` does the work of several modules in one kernel. Any other calls each module.

On a GPU a short step's time goes on the number of kernels. Fusing passes over a module's `forward`, so it is only for
a network that has no hooks and no modules of a user's.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.model.layers import Linear, Norm
from litcache.ops.packed import PANEL, Packed, Weight
from litcache.ops.reference import Normalisation


class ResidualStream:
    """The residual stream. Its latest addition is put off, so that the next norm's kernel can do it."""

    def __init__(self, x: Tensor) -> None:
        self.replace(x)

    def replace(self, x: Tensor) -> None:
        self._x = x
        self._update: Tensor | None = None

    def add(self, update: Tensor) -> None:
        self.value()  # which carries out the earlier addition
        self._update = update

    def value(self) -> Tensor:
        if self._update is not None:
            self.replace(ops.current().add(self._x, self._update))
        return self._x

    def normed(self, norm: nn.Module) -> Tensor:
        """The stream through this norm."""
        operators = ops.current()
        normed: Tensor
        if operators.fuses and self._update is not None and isinstance(norm, Norm):
            summed, normed = operators.add_and_norm(self._x, self._update, norm.settings)
            self.replace(summed)
        else:
            normed = norm(self.value())
        return normed


def gated_norm(x: Tensor, norm: nn.Module, gate: Tensor, function: str) -> Tensor:
    """function(gate) * norm(x), computed in float32."""
    operators = ops.current()
    if operators.fuses and isinstance(norm, Norm):
        return operators.gated_norm(x, norm.settings, gate, function)
    return operators.activate(gate.float(), function, times=norm(x))


def norm_and_rope(
    q: Tensor, k: Tensor, norm_q: nn.Module, norm_k: nn.Module, rotation: Tensor | None, head_size: int
) -> tuple[Tensor, Tensor]:
    """Queries and keys through their norms, and then through RoPE if there is a rotation."""
    operators = ops.current()
    if operators.fuses and rotation is not None:
        of_q = _head_norm(norm_q, head_size)
        of_k = _head_norm(norm_k, head_size)
        if of_q is not None and of_k is not None:
            return operators.norm_and_rope(q, k, (of_q, of_k), rotation, head_size)
    q = norm_q(q)
    k = norm_k(k)
    return (q, k) if rotation is None else operators.norm_and_rope(q, k, None, rotation, head_size)


def _head_norm(norm: nn.Module, head_size: int) -> Normalisation | None:
    """The norm's settings if it is an RMSNorm over each head, which is the only kind that RoPE's kernel applies."""
    if isinstance(norm, Norm) and not norm.layer_norm and len(norm.weight) == head_size:
        return norm.settings
    return None


class _JoinedLayers(NamedTuple):
    """Linear layers whose weights lie one under the other in memory, as one."""

    layers: Sequence[Linear]
    weight: Weight
    bias: Tensor | None


class SharesInput(nn.Module, ABC):
    """A module that gives its input to several layers. After `join_weights`, those can be one product."""

    @abstractmethod
    def input_layers(self) -> list[nn.Module]:
        """The layers, of which the widest come first, so that their outputs stay aligned."""

    def project_input(self, x: Tensor) -> list[Tensor]:
        """The output of each of its `input_layers`."""
        operators = ops.current()
        if not operators.fuses:
            return [layer(x) for layer in self.input_layers()]
        outputs: dict[nn.Module, Tensor] = {}
        for joined in ops.constant((self, "joined"), self._joined_layers):
            widths = [layer.out_features for layer in joined.layers]
            parts = operators.linear(x, joined.weight, joined.bias).split(widths, dim=-1)
            for layer, y in zip(joined.layers, parts, strict=True):
                outputs[layer] = layer.adapted(x, y, layer.in_features)
        return [outputs[layer] if layer in outputs else layer(x) for layer in self.input_layers()]

    def _joined_layers(self) -> list[_JoinedLayers]:
        return [_join(layers) for layers in _joinable_groups(self) if _are_adjacent(layers)]


@torch.no_grad()
def join_weights(network: nn.Module) -> None:
    """Moves the weights of the layers that share an input next to each other. They stay the same parameters."""
    for module in network.modules():
        if isinstance(module, SharesInput):
            for layers in _joinable_groups(module):
                _make_adjacent(layers)


def _make_adjacent(layers: Sequence[Linear]) -> None:
    if _are_adjacent(layers):
        return
    weights = [layer.weight for layer in layers]
    with torch.inference_mode(False):
        parts = torch.cat([weight.data for weight in weights]).split(list(map(len, weights)))
    for weight, part in zip(weights, parts, strict=True):
        weight.data = part


def _joinable_groups(module: SharesInput) -> list[list[Linear]]:
    """The module's input layers, in groups of two or more whose weights are stored alike."""
    groups: defaultdict[Hashable, list[Linear]] = defaultdict(list)
    for layer in module.input_layers():
        if isinstance(layer, Linear) and (form := _stored_form(layer)) is not None:
            groups[form, layer.weight.device].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _stored_form(layer: Linear) -> Hashable:
    """The weight's float type or its format. None for codes that another weight's rows cannot simply follow."""
    matrix = layer.matrix
    if isinstance(matrix, Tensor):
        return matrix.dtype
    first = matrix.parts[0]
    is_only_part = first.codes.numel() == layer.weight.numel()
    return first.format if is_only_part and first.rows % PANEL == 0 else None


def _are_adjacent(layers: Sequence[Linear]) -> bool:
    """Whether each weight begins in memory where the one before it ends."""
    weights = [layer.weight for layer in layers]
    return all(weight.is_contiguous() for weight in weights) and all(
        upper.untyped_storage() is lower.untyped_storage()
        and lower.storage_offset() == upper.storage_offset() + upper.numel()
        for upper, lower in pairwise(weights)
    )


def _join(layers: Sequence[Linear]) -> _JoinedLayers:
    """A view of adjacent weights as one, with a copy of their biases. A layer with no bias gets zeros."""
    rows = sum(layer.out_features for layer in layers)
    elements = layers[0].weight.detach().as_strided((sum(layer.weight.numel() for layer in layers),), (1,))
    weight = layers[0].matrix
    if isinstance(weight, Packed):
        panels = weight.parts[0]._replace(rows=rows, codes=elements.view(1, rows // PANEL, -1))
        weight = weight._replace(parts=(panels,))
    else:
        weight = elements.view(rows, -1)
    some_bias = next((layer.bias for layer in layers if layer.bias is not None), None)
    if some_bias is None:
        return _JoinedLayers(layers, weight, None)
    biases: list[Tensor] = [
        some_bias.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
    ]
    return _JoinedLayers(layers, weight, torch.cat(biases))
