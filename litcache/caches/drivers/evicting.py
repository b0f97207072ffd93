"""The drivers of the bounded caches, which carry out what a policy decides."""

from typing import ClassVar

from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.drivers.base import Methods
from litcache.caches.drivers.dense import DenseDriver
from litcache.caches.entries import Entries, Observation
from litcache.caches.evicting import EvictingKVCache
from litcache.caches.inputs import Inputs
from litcache.caches.policies import WindowKVCache
from litcache.caches.shard import Place
from litcache.caches.stored_basis import (
    given_queries,
    stored_keys,
)
from litcache.caches.tail import Side, Tail, moved_keys
from litcache.errors import CacheError
from litcache.ops.table import SlotRows


class EvictingDriver(DenseDriver):
    """Moves the entries that stay to the front of the tail, so the dense kernels run unchanged between evictions."""

    strategy_class: ClassVar[type] = EvictingKVCache
    kernel_methods: ClassVar[Methods] = (EvictingKVCache.allocate, EvictingKVCache.attend)
    evicts = True
    strategy: EvictingKVCache

    def rows(self, state: State) -> SlotRows:
        row, segments = super().rows(state)
        if "queries" in state:
            row = row._replace(query_count=len(state["queries"]), queries=state["queries"].data_ptr())
        return row, segments

    @property
    def reads_mixer_input(self) -> bool:
        return self.strategy.uses_inputs

    def uses_kernels(self, operators: ops.Operators) -> bool:
        """As for the dense cache, unless the policy reads the mixer's input, which the kernels do not keep."""
        return super().uses_kernels(operators) and not self.reads_mixer_input

    def attend(self, inputs: Inputs, state: State, positions: Tensor) -> Tensor:
        if self.reads_mixer_input:
            if inputs.x is None:
                raise CacheError(f"Block {self.layer.index} does not hand over its input. Do without uses_inputs.")
            latest = slice(-self.strategy.interval, None)
            state["inputs"][positions[latest] % self.strategy.interval] = inputs.x[latest].float()
        return super().attend(inputs, state, positions)

    def room(self, past: int) -> float:
        return self._next_stop(past) - past

    def evict(self, state: State, past: int) -> None:
        if past == 0 or self._next_stop(past - 1) != past:
            return
        entries = Entries(state, past, self._observation(state, past))
        count = entries.positions.size(1)
        if count <= self.strategy.budget:
            state["received"][:, :count] = entries.received
            return
        scores = self.strategy.score(entries)
        if not isinstance(scores, Tensor) or scores.shape != entries.positions.shape:
            raise CacheError(f"{self.name}.score must return a tensor of {list(entries.positions.shape)}.")
        highest = scores.argsort(dim=1, stable=True)[:, -self.strategy.budget :]
        self.keep(state, entries, highest.sort().values)

    def keep(self, state: State, entries: Entries, kept: Tensor) -> None:
        """Drops all but the entries `kept`, [heads, budget]."""
        if "received" in state:
            state["received"] = entries.received.gather(1, kept)
        state["positions"] = entries.positions.gather(1, kept)
        Tail(state).compact(kept)
        state.tail_offset = entries.length - kept.size(1)

    def _observation(self, state: State, past: int) -> Observation:
        """What the latest interval gave the layer. At its end, the rings of its queries and inputs are in order."""
        queries = given_queries(self.layer, state["queries"]) if "queries" in state else None
        inputs = state["inputs"] if self.reads_mixer_input else None
        return Observation(past - self.strategy.interval, queries, inputs)

    def _next_stop(self, past: int) -> int:
        """The next multiple of the interval at which there is something to evict, or weights to add up."""
        first = 0 if self.strategy.uses_received else self.strategy.budget
        return (max(past, first) // self.strategy.interval + 1) * self.strategy.interval

    def entries_in_file(self, length: int, min_rewind_length: int) -> range:
        """The entries held at this length. An eviction waits for the next token, so one due now has not happened."""
        last_eviction = (length - 1) // self.strategy.interval * self.strategy.interval
        return range(length - max(0, last_eviction - self.strategy.budget))

    def write_entries(self, state: State, name: str, entries: Tensor, length: int) -> None:
        state.tail_offset = length - entries.size(1)
        Tail(state).write(name, 0, entries)

    def place(self, name: str, length: int) -> Place:
        shard = self.layer.shard
        if shard is not None and name == "queries":
            return {1: shard.query_heads}
        if name == "inputs":  # every rank has all of it
            return {}
        if shard is not None and name in ("positions", "received", "sinks"):
            return {0: shard.key_heads}
        return super().place(name, length)


class WindowDriver(EvictingDriver):
    """Also moves the pinned tokens, or sinks, up to just before the latest, so no distance outgrows the budget."""

    strategy_class = WindowKVCache
    kernel_methods = (WindowKVCache.allocate, WindowKVCache.attend)
    strategy: WindowKVCache

    def keep(self, state: State, entries: Entries, kept: Tensor) -> None:
        if state.tail_offset == 0:  # the first eviction: later ones turn these again, so rounding does not add up
            state["sinks"] = entries.keys[:, : self.strategy.pinned]
        super().keep(state, entries, kept)
        if self.layer.movable_keys and self.layer.rope is not None:
            moved = moved_keys(self.layer, state["sinks"], state.tail_offset)
            stored = stored_keys(ops.REFERENCE, self.layer, moved.transpose(0, 1))
            Tail(state).encode(Side.KEYS, 0, stored.transpose(0, 1))
