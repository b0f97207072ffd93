"""The driver of a recurrent layer's cache."""

from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.drivers.base import Driver
from litcache.caches.inputs import Inputs
from litcache.caches.recurrent import RecurrentKVCache
from litcache.caches.shard import Place
from litcache.errors import CacheError
from litcache.ops.table import SlotRows, StateRow


class RecurrentDriver(Driver):
    """Runs the convolution's kernel and then the delta rule's, each of which updates its state in place."""

    strategy_class = RecurrentKVCache
    kernel_methods = (RecurrentKVCache.allocate, RecurrentKVCache.attend)

    def run_kernels(self, operators: ops.Operators, inputs: Inputs, table: Tensor, slot: int) -> Tensor:
        gates = inputs.gates
        if gates is None or gates.conv_weight.size(1) != self.layer.conv_size:
            raise CacheError(f"Layer {self.layer.index} no longer has the convolution that its cache was made for.")
        q, k, v = operators.cached_convolution((inputs.q, inputs.k, inputs.v), gates.conv_weight, table, slot)
        return operators.cached_delta_rule(q, k, v, gates, table, slot)

    def rows(self, state: State) -> SlotRows:
        return StateRow(first=state["conv"].data_ptr(), second=state["state"].data_ptr()), ()

    def place(self, name: str, length: int) -> Place:
        shard = self.layer.shard
        if shard is not None and name == "conv":
            return {1: [channel for channels in shard.channels for channel in channels]}
        if shard is not None and name == "state":
            return {0: shard.value_heads}
        return super().place(name, length)
