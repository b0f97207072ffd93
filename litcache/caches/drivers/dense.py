"""The drivers of the exact attention caches."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import State
from litcache.caches.dense import DenseKVCache
from litcache.caches.drivers.base import Driver, Methods
from litcache.caches.inputs import Inputs
from litcache.caches.segment import STORED_NAMES
from litcache.caches.shard import Place
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.store import Store, oldest_visible
from litcache.caches.stored_basis import (
    in_stored_basis,
    queries_in_stored_basis,
)
from litcache.caches.tail import Tail
from litcache.ops.reference import SlotKind
from litcache.ops.table import SlotRows


class DenseDriver(Driver):
    """Runs a cache whose state is a `Store`. Files hold its tensors as [heads, entries, width], oldest first."""

    strategy_class: ClassVar[type] = DenseKVCache
    kernel_methods: ClassVar[Methods] = (DenseKVCache.allocate, DenseKVCache.attend)
    strategy: DenseKVCache

    def run_kernels(self, operators: ops.Operators, inputs: Inputs, table: Tensor, slot: int) -> Tensor:
        layer = self.layer

        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return operators.cached_attention(q, k, v, table, slot, layer.attention_options, layer.codecs)

        return in_stored_basis(operators, layer, inputs.q, inputs.k, inputs.v, attend_as_stored)

    def run_kernels_again(self, operators: ops.Operators, q: Tensor, table: Tensor, slot: int) -> Tensor:
        """Attends with a later block's queries, for the step that `run_kernels` has just stored."""
        return queries_in_stored_basis(
            operators, self.layer, q, lambda q: self.attend_to_stored(operators, q, table, slot)
        )

    def attend_to_stored(self, operators: ops.Operators, q: Tensor, table: Tensor, slot: int) -> Tensor:
        """Attends to what has been stored. The queries and the output are in the stored basis."""
        layer = self.layer
        return operators.stored_attention(q, layer.key_heads, table, slot, layer.attention_options, layer.codecs)

    def rows(self, state: State) -> SlotRows:
        return Store(state).rows()

    @property
    def shares_segments(self) -> bool:
        return self.has_kernels and self.ring is None and not self.evicts

    def positions(self, state: State, length: int) -> list[Tensor]:
        if self.layer.window:
            in_window = torch.arange(max(0, length - self.layer.window), length, device=self.layer.device)
            return list(in_window.repeat(self.layer.key_heads, 1))
        return [head[head >= 0].long() for head in Store(state).positions(length)]

    def entries_in_file(self, length: int, min_rewind_length: int) -> range:
        """Which entries of the store a copy at this length holds."""
        return range(oldest_visible(self.layer.window, min_rewind_length), length)

    def read(self, state: State, name: str, length: int, min_rewind_length: int) -> Tensor:
        if name not in STORED_NAMES:
            return super().read(state, name, length, min_rewind_length)
        entries = self.entries_in_file(length, min_rewind_length)
        store = Store(state)
        return store.read(name, max(entries.start, store.compressed_length), entries.stop)

    def token_dim(self, name: str) -> int:
        return 1 if name in STORED_NAMES else super().token_dim(name)

    def read_range(self, state: State, name: str, start: int, stop: int) -> Tensor:
        if name in STORED_NAMES:
            return Store(state).read(name, start, stop)
        return super().read_range(state, name, start, stop)

    def write(self, state: State, name: str, tensor: Tensor, length: int) -> None:
        if name in STORED_NAMES:
            self.write_entries(state, name, tensor, length)
        else:
            super().write(state, name, tensor, length)

    def write_entries(self, state: State, name: str, entries: Tensor, length: int) -> None:
        """Makes these the last entries of a sequence of this length."""
        store = Store(state)
        store.tail.write(name, store.tail_entries(length) - entries.size(1), entries)

    def shape_in_file(self, name: str, length: int, min_rewind_length: int, compressed: int) -> Sequence[int] | None:
        if name not in STORED_NAMES:
            return super().shape_in_file(name, length, min_rewind_length, compressed)
        heads, _, width, *_ = self.marks[name].tensor.shape
        entries = len(self.entries_in_file(length, min_rewind_length))
        if self.shares_segments:
            entries -= compressed  # those are stored apart
        return heads, entries, width

    def place(self, name: str, length: int) -> Place:
        if self.layer.shard is not None and name in STORED_NAMES:
            return {0: self.layer.shard.key_heads}
        return super().place(name, length)


class ShardedDriver(DenseDriver):
    """Runs the exact cache where it is split by position. Files hold it whole, as the dense cache."""

    strategy_class = ShardedKVCache
    kernel_methods = (ShardedKVCache.allocate, ShardedKVCache.attend)
    strategy: ShardedKVCache

    @property
    def kind(self) -> SlotKind:
        return "sharded_attention"

    @property
    def shares_segments(self) -> bool:
        return False

    def run_kernels(self, operators: ops.Operators, inputs: Inputs, table: Tensor, slot: int) -> Tensor:
        def attend_as_stored(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            operators.store_entries(q, k, v, table, slot, self.layer.codecs, self.strategy.peers)
            return self.attend_to_stored(operators, q, table, slot)

        return in_stored_basis(operators, self.layer, inputs.q, inputs.k, inputs.v, attend_as_stored)

    def attend_to_stored(self, operators: ops.Operators, q: Tensor, table: Tensor, slot: int) -> Tensor:
        """Each peer attends to its own entries with the queries of all, and then merges the results for its own."""
        layer = self.layer
        peers = self.strategy.peers
        all_queries = peers.stacked(q).transpose(0, 1).flatten(1, 2)
        share = operators.share_of_attention(all_queries, table, slot, layer.attention_options, layer.codecs, peers)
        own_shares = peers.stacked(share).unflatten(2, (peers.count, -1))[:, :, peers.index]
        return operators.merge_shares(own_shares, layer.sinks, q.dtype)

    @property
    def name(self) -> str:
        return DenseKVCache.__name__

    def positions(self, state: State, length: int) -> list[Tensor]:
        return [torch.tensor(self.strategy.own_positions(length), dtype=torch.int64, device=self.layer.device)]

    def entries_in_file(self, length: int, min_rewind_length: int) -> range:
        return range(len(self.strategy.own_positions(length)))

    def write_entries(self, state: State, name: str, entries: Tensor, length: int) -> None:
        Tail(state).write(name, 0, entries)

    def place(self, name: str, length: int) -> Place:
        return {**super().place(name, length), 1: self.strategy.own_positions(length)}
