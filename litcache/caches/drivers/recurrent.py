"""The driver of a recurrent layer's cache."""

from collections.abc import Sequence

from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.drivers.base import Driver
from litcache.caches.inputs import Inputs
from litcache.caches.recurrent import RecurrentKVCache
from litcache.caches.shard import Place
from litcache.errors import CacheError
from litcache.ops.delta_rule import Gates, RawGates
from litcache.ops.recurrence import ConvolutionGates
from litcache.ops.table import SlotRows, StateRow


class RecurrentDriver(Driver):
    """Runs the convolution's kernel and then the rule's, each of which updates its state in place."""

    strategy_class = RecurrentKVCache
    kernel_methods = (RecurrentKVCache.allocate, RecurrentKVCache.attend)

    def run_kernels(self, operators: ops.Operators, inputs: Inputs, table: Tensor, slot: int) -> Tensor:
        gates = inputs.gates
        if gates is None or gates.conv_weight.size(1) != self.layer.conv_size:
            raise CacheError(f"Layer {self.layer.index} no longer has the convolution that its cache was made for.")
        parts = (inputs.q, inputs.k, inputs.v)
        if isinstance(gates, ConvolutionGates):
            return _gated_convolution(operators, parts, gates, table, slot)
        if isinstance(gates, Gates | RawGates):
            q, k, v = operators.cached_convolution(parts, gates.conv_weight, table, slot)
            if isinstance(gates, RawGates):
                return operators.cached_raw_delta_rule(q, k, v, gates, table, slot)
            return operators.cached_delta_rule(q, k, v, gates, table, slot)
        q, k, v = operators.cached_convolution(parts, gates.conv_weight, table, slot, gates.conv_bias)
        return operators.cached_state_space(q, k, v, gates, table, slot)

    def rows(self, state: State) -> SlotRows:
        matrix = state["state"].data_ptr() if "state" in state else 0
        return StateRow(first=state["conv"].data_ptr(), second=matrix), ()

    def place(self, name: str, length: int) -> Place:
        shard = self.layer.shard
        if shard is not None and name == "conv":
            return {1: [channel for channels in shard.channels for channel in channels]}
        if shard is not None and name == "state":
            return {0: shard.value_heads}
        return super().place(name, length)


def _gated_convolution(
    operators: ops.Operators, parts: Sequence[Tensor], gates: ConvolutionGates, table: Tensor, slot: int
) -> Tensor:
    """q * conv(k * v)."""
    shape = parts[0].shape
    q, k, v = (part.flatten(1) for part in parts)
    gated = operators.activate(k, "identity", times=v).view(shape)
    (mixed,) = operators.cached_convolution([gated], gates.conv_weight, table, slot, gates.conv_bias, activated=False)
    return operators.activate(q, "identity", times=mixed.flatten(1)).view(shape)
