"""The recurrent layers on a CPU: the short convolution, the delta rule and the state space."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litcache import ops
from litcache.ops.convolution import split_like
from litcache.ops.delta_rule import Gates
from litcache.ops.native.base import KernelCaller, is_weight, require
from litcache.ops.state_space import StateSpaceGates


class NativeRecurrentOperators(KernelCaller):
    """The operators that update a sequence's state in place, and their decay gate."""

    def log_decay(self, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        fits = bias.shape == x.shape[-1:] and log_rate.ndim == 1 and x.size(-1) % log_rate.size(0) == 0
        require(fits, "log_decay", x, log_rate, bias)
        out = self.new(*x.shape)
        self.emit("log_decay", out, *map(self.activation, (x, log_rate, bias)))
        return out

    def cached_convolution(
        self,
        parts: Sequence[Tensor],
        weight: Tensor,
        table: Tensor,
        slot: int,
        bias: Tensor | None = None,
        activated: bool = True,
    ) -> list[Tensor]:
        inputs = list(map(self.heads_side_by_side, parts))
        tokens = len(inputs[0])
        channels = sum(x.size(1) for x in inputs)
        fits = len(inputs) <= 3 and all(len(x) == tokens for x in inputs) and is_weight(bias, channels)
        require(fits and is_weight(weight, channels, weight.size(1)), "convolution", *parts, weight)
        by_tap = ops.constant(weight, lambda: weight.detach().float().T.contiguous())  # [taps, channels]
        out = self.new(tokens, channels)
        absent = [None] * (3 - len(inputs))
        wide_bias = None if bias is None else self._widened(bias)
        self.emit("convolution", out, *inputs, *absent, by_tap, wide_bias, table, slot, activated)
        return split_like(out, parts)

    def cached_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, gates: Gates, table: Tensor, slot: int) -> Tensor:
        tokens, heads, value_size = v.shape
        key_size = k.size(2)
        fits = q.shape == k.shape and k.size(0) == tokens and heads % k.size(1) == 0
        require(fits and q.dtype == k.dtype == v.dtype == torch.float32, "delta_rule", q, k, v)
        gate_arguments: list[Tensor | int] = []
        for gate, channels in zip(gates.per_token, (key_size, key_size, value_size), strict=True):
            fits = gate.size(0) == tokens and heads % gate.size(1) == 0 and gate.size(2) in (1, channels)
            require(fits, "delta_rule", k, v, gate)
            gate_arguments += [self.heads_side_by_side(gate), gate.size(1)]
        inputs = [x.view(tokens, -1) for x in (q, k, v)]
        out = self.new(tokens, heads * value_size)
        self.emit("delta_rule", out, *inputs, *gate_arguments, table, slot, key_size, value_size)
        return out.view(tokens, heads, value_size)

    def cached_state_space(
        self, q: Tensor, k: Tensor, v: Tensor, gates: StateSpaceGates, table: Tensor, slot: int
    ) -> Tensor:
        tokens, heads, value_size = v.shape
        fits = q.shape == k.shape and k.size(0) == tokens and heads % k.size(1) == 0
        fits = fits and q.dtype == k.dtype == v.dtype == torch.float32 and gates.raw_dt.shape == (tokens, heads, 1)
        by_head = (gates.dt_bias, gates.A_log, gates.D)
        require(fits and all(is_weight(x, heads) for x in by_head), "state_space", q, k, v, gates.raw_dt, *by_head)
        inputs = [x.view(tokens, -1) for x in (q, k, v)]
        inputs += [self.heads_side_by_side(gates.raw_dt), *map(self._widened, by_head)]
        out = self.new(tokens, heads * value_size)
        self.emit("state_space", out, *inputs, table, slot, k.size(2), value_size)
        return out.view(tokens, heads, value_size)

    def _widened(self, weight: Tensor) -> Tensor:
        """A small weight as float32."""
        return ops.constant(weight, lambda: weight.detach().float())
