"""Cache slots that gradients flow through. Each mixes a chunk of one example, and hands its state to the next chunk.

A real cache overwrites its tensors, which autograd cannot follow. These make new ones, and hold what it would hold.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from litcache import ops
from litcache.attention import MultiHeadSelfAttention
from litcache.caches.base import State
from litcache.caches.drivers import Driver
from litcache.caches.drivers.evicting import EvictingDriver
from litcache.caches.inputs import Inputs
from litcache.caches.policies import WindowKVCache
from litcache.caches.store import Store
from litcache.caches.tail import moved_keys
from litcache.ops.recurrence import recurrence

SlotState = dict[str, Tensor]


class CarriedSlot(ABC):
    """One cache slot, for one example. Inputs and outputs are [1, tokens, heads, size]."""

    def __init__(self, driver: Driver) -> None:
        self.layer = driver.layer

    @abstractmethod
    def empty(self) -> SlotState:
        """The state before the first token."""

    @abstractmethod
    def mix(self, inputs: Inputs, state: SlotState, past: int) -> tuple[Tensor, SlotState]:
        """The output for the tokens that follow `past`, and the state after them.

        The backward pass computes a chunk again, so the same arguments must give the same result.
        """


def carried_slot(driver: Driver, length: int, mha: MultiHeadSelfAttention) -> CarriedSlot:
    """The counterpart of a built-in cache, for an example of this length."""
    if isinstance(driver, EvictingDriver):
        return _BoundedSlot(driver, length)
    if driver.layer.kind == "recurrent":
        return _RecurrentSlot(driver, mha.chunk_size)
    return _ExactSlot(driver)


class _RecurrentSlot(CarriedSlot):
    """Carries the convolution's last inputs, and the matrix if there is one."""

    def __init__(self, driver: Driver, chunk_size: int) -> None:
        super().__init__(driver)
        self._driver = driver
        self._chunk_size = chunk_size

    def empty(self) -> SlotState:
        return {name: mark.tensor[None] for name, mark in self._driver.allocate(1).items()}

    def mix(self, inputs: Inputs, state: SlotState, past: int) -> tuple[Tensor, SlotState]:
        gates = inputs.gates
        assert gates is not None
        output, after = recurrence((inputs.q, inputs.k, inputs.v), gates, state, self._chunk_size)
        return output, after | {"conv": after["conv"].clone()}  # a view would keep the whole chunk alive


class _ExactSlot(CarriedSlot):
    """Carries every key and value that the layer can still see, as [heads, entries, size]."""

    def empty(self) -> SlotState:
        layer = self.layer
        return {
            "keys": torch.zeros(layer.key_heads, 0, layer.key_size, device=layer.device),
            "values": torch.zeros(layer.value_heads, 0, layer.value_size, device=layer.device),
        }

    def mix(self, inputs: Inputs, state: SlotState, past: int) -> tuple[Tensor, SlotState]:
        state = _appended(state, inputs)
        output = self._attend(inputs.q, state["keys"], state["values"])
        if self.layer.window:
            state = {name: entries[:, -self.layer.window :].clone() for name, entries in state.items()}
        return output, state

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        options = self.layer.attention_options
        return ops.REFERENCE.causal_attention(q.transpose(1, 2), keys[None], values[None], options).transpose(1, 2)


def _appended(state: SlotState, inputs: Inputs) -> SlotState:
    return {
        "keys": torch.cat([state["keys"], inputs.k[0].transpose(0, 1)], dim=1),
        "values": torch.cat([state["values"], inputs.v[0].transpose(0, 1)], dim=1),
    }


class _BoundedSlot(_ExactSlot):
    """Carries the entries that a bounded cache holds, with their positions."""

    def __init__(self, driver: EvictingDriver, length: int) -> None:
        super().__init__(driver)
        self._strategy = driver.strategy
        self._record = _EvictionRecord(driver, length)

    def empty(self) -> SlotState:
        positions = torch.zeros(self.layer.key_heads, 0, dtype=torch.int64, device=self.layer.device)
        return super().empty() | {"positions": positions}

    def mix(self, inputs: Inputs, state: SlotState, past: int) -> tuple[Tensor, SlotState]:
        self._record.extend(inputs, past)
        outputs = []
        for piece, tokens in self._record.pieces(inputs, past):
            new = torch.arange(tokens.start, tokens.stop, device=self.layer.device).expand(self.layer.key_heads, -1)
            state = _appended(state, piece) | {"positions": torch.cat([state["positions"], new], dim=1)}
            outputs.append(self._attend(piece.q, self._as_stored(state["keys"], tokens.stop), state["values"]))
            kept = self._record.kept(state["positions"], tokens.stop)
            if kept is not None:
                heads = torch.arange(len(kept), device=kept.device)[:, None]
                state = {name: entries[heads, kept] for name, entries in state.items()}
        return torch.cat(outputs, dim=1), state

    def _as_stored(self, keys: Tensor, length: int) -> Tensor:
        """The keys as the cache holds them. A window moves its pinned keys up by the number of evicted tokens."""
        evicted = length - keys.size(1)
        if not (isinstance(self._strategy, WindowKVCache) and self.layer.movable_keys and evicted):
            return keys
        pinned = self._strategy.pinned
        return torch.cat([moved_keys(self.layer, keys[:, :pinned], evicted), keys[:, pinned:]], dim=1)


class _EvictionRecord:
    """Feeds the real cache each token once, without gradients, and notes how long it held each entry.

    So any policy decides just as it does in generation, and a chunk that is computed again sees the same entries.
    """

    def __init__(self, driver: EvictingDriver, length: int) -> None:
        self._driver = driver
        self._state = State(driver.layer, driver.allocate(length))
        # For each head and position, the greatest length at which the cache was seen to hold the entry.
        self._held_at = torch.zeros(driver.layer.key_heads, length, dtype=torch.int32, device=driver.layer.device)
        self._evicted_at: set[int] = set()

    def pieces(self, inputs: Inputs, past: int) -> Iterator[tuple[Inputs, range]]:
        """Cuts a chunk wherever the cache may evict, and gives each piece with its positions."""
        end = past + inputs.q.size(1)
        spans = []
        start = past
        while start < end:
            stop = int(min(end, start + self._driver.room(start)))
            spans.append(range(start, stop))
            start = stop
        sizes = [len(span) for span in spans]
        by_piece = zip(*(tensor.split(sizes, dim=1) for tensor in inputs.per_token()), strict=True)
        return zip(map(inputs.with_tensors, by_piece), spans, strict=True)

    @torch.no_grad()
    def extend(self, inputs: Inputs, past: int) -> None:
        """Feeds the cache a chunk, unless it has had it."""
        if past < self._state.length:
            return
        device = self._held_at.device
        # A policy that draws random numbers must not change the dropout, which has to be the same without it.
        own_randomness = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
        with own_randomness, torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
            for piece, tokens in self.pieces(inputs, past):
                self._feed(piece.map(lambda tensor: tensor[0].float()), tokens)

    def kept(self, positions: Tensor, length: int) -> Tensor | None:
        """The indices of the `positions` that stayed at this length, [heads, budget], or None if none was evicted."""
        if length not in self._evicted_at:
            return None
        is_gone = self._held_at.gather(1, positions) < length
        staying_first = is_gone.to(torch.uint8).argsort(dim=1, stable=True)
        return staying_first[:, : self._driver.strategy.budget]

    def _feed(self, inputs: Inputs, tokens: range) -> None:
        state = self._state
        self._driver.attend(inputs, state, torch.arange(tokens.start, tokens.stop, device=self._held_at.device))
        state.length = tokens.stop
        evicted_before = state.tail_offset
        self._driver.evict(state, tokens.stop)
        if state.tail_offset > evicted_before:
            self._evicted_at.add(tokens.stop)
            self._held_at.scatter_(1, Store(state).positions(tokens.stop).long(), tokens.stop)
