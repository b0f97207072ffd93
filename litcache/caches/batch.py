"""One step as plain data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from litcache.caches.base import Inputs, LayerSpec, State


@dataclass(slots=True)
class Feed:
    """One sequence's share of a step."""

    tokens: list[int]
    past: int
    logits: int  # of how many of its last tokens
    long_rope: bool
    states: list["State"]
    addresses: int  # of the sequence's table of storage, one row for each layer


class Batch:
    """The tokens of several sequences, packed without padding. `Memory` builds it; layers only pass it on.

    Its tensors are views of one buffer, which `load` fills again for each replay of a recorded step.
    """

    def __init__(
        self, feeds: list[Feed], layers: Sequence["LayerSpec"], logged_layers: Collection[int], device: torch.device
    ) -> None:
        self.layers = layers
        self.logged_layers = logged_layers
        self.inputs: dict[int, Inputs] = {}  # of the logged layers, filled in as they run
        self.size, sequences, logits = self.shape_of(feeds)
        sizes = [self.size] * 3 + [logits, 4 * sequences]
        self._buffer = np.empty(sum(sizes), np.int64)
        self._fill(feeds)
        self._on_device = torch.from_numpy(self._buffer).to(device)
        self.tokens, self.positions, self.long_rope, self.logit_rows, table = self._on_device.split(sizes)
        self.table = table.view(sequences, 4)  # rows of `Span` in csrc/kernel.h

    @staticmethod
    def shape_of(feeds: list[Feed]) -> tuple[int, int, int]:
        return sum(len(feed.tokens) for feed in feeds), len(feeds), sum(feed.logits for feed in feeds)

    def load(self, feeds: list[Feed]) -> None:
        self._fill(feeds)
        if not self._on_device.is_cpu:
            self._on_device.copy_(torch.from_numpy(self._buffer))

    def _fill(self, feeds: list[Feed]) -> None:
        self.feeds = feeds
        tokens: list[int] = []
        positions: list[int] = []
        long_rope: list[int] = []
        logit_rows: list[int] = []
        table: list[int] = []
        for feed in feeds:
            count = len(feed.tokens)
            table += (len(tokens), count, feed.past, feed.addresses)
            tokens += feed.tokens
            positions += range(feed.past, feed.past + count)
            long_rope += [feed.long_rope] * count
            logit_rows += range(len(tokens) - feed.logits, len(tokens))
        self._buffer[:] = tokens + positions + long_rope + logit_rows + table
