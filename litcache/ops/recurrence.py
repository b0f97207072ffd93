"""All that a recurrent slot computes, in PyTorch. The type of its gates says which of three rules it follows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from litcache.ops.convolution import convolution
from litcache.ops.delta_rule import CHUNK_SIZE, Gates, RawGates, delta_rule
from litcache.ops.state_space import StateSpaceGates, state_space

Rule = Literal["delta", "state_space", "convolution"]
DeltaRule = Callable[[Tensor, Tensor, Tensor, Gates, Tensor | None], tuple[Tensor, Tensor]]


class ConvolutionGates(NamedTuple):
    """What a gated convolution needs beside q, k and v. Its output is q * conv(k * v), with no activation."""

    conv_weight: Tensor  # [channels of v, taps]
    conv_bias: Tensor | None

    @property
    def per_token(self) -> tuple[()]:
        return ()


# Each has its `per_token` tensors as its first fields. Only a backend that `fuses` is given raw ones.
AnyGates = Gates | RawGates | StateSpaceGates | ConvolutionGates


def with_per_token(gates: AnyGates, tensors: Sequence[Tensor]) -> AnyGates:
    """The same gates with these in place of `per_token`."""
    fields: list[Any] = [*tensors, *gates[len(tensors) :]]
    return type(gates)(*fields)


def recurrence(
    parts: Sequence[Tensor],
    gates: AnyGates,
    state: Mapping[str, Tensor],
    chunk_size: int = CHUNK_SIZE,
    own_delta_rule: DeltaRule | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The convolution and then the rule. Returns the float32 output and the new state.

    Args:
        parts: q, k and v, each [batch, tokens, heads, size].
        state: The convolution's last inputs as "conv", and any matrix as "state". It is empty before the first token.
        own_delta_rule: A backend's faster delta rule.
    """
    assert not isinstance(gates, RawGates)
    if isinstance(gates, ConvolutionGates):
        q, k, v = parts
        (mixed,), conv = convolution([k * v], gates.conv_weight, state.get("conv"), gates.conv_bias, activated=False)
        return q * mixed, {"conv": conv}

    bias = gates.conv_bias if isinstance(gates, StateSpaceGates) else None
    (q, k, v), conv = convolution(parts, gates.conv_weight, state.get("conv"), bias)
    matrix = state.get("state")
    if isinstance(gates, StateSpaceGates):
        output, matrix = state_space(q, k, v, gates, matrix, chunk_size)
    elif own_delta_rule is not None:
        output, matrix = own_delta_rule(q, k, v, gates, matrix)
    else:
        output, matrix = delta_rule(q, k, v, *gates.per_token, matrix, chunk_size)
    return output, {"conv": conv, "state": matrix}
