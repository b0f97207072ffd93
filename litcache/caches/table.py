"""The sequences of one cached step, and the way from a mixer's inputs to their caches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litcache import ops
from litcache.caches.base import LayerSpec
from litcache.caches.drivers.dense import DenseDriver
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.span import Span, attend_in_pieces
from litcache.errors import CacheError
from litcache.ops.table import SPAN_WIDTH, SpanRow


class Logging(NamedTuple):
    """Which slots' inputs a step notes: to take back tentative tokens, or for a compressor to read."""

    slots: frozenset[int] = frozenset()
    with_mixer_input: bool = False


NO_LOGGING = Logging()


class StepShape(NamedTuple):
    """The sizes of a step. Steps of one shape can share a recording."""

    tokens: int
    sequences: int
    logit_rows: int


def shape_of(spans: Sequence[Span]) -> StepShape:
    tokens = logit_rows = 0
    for span in spans:
        tokens += len(span.tokens)
        logit_rows += span.logit_count
    return StepShape(tokens, len(spans), logit_rows)


def overflowing_slots(spans: Sequence[Span], layout: Layout) -> frozenset[int]:
    """The slots of sliding windows and bounded caches that cannot take all of some span at once."""
    slots = set()
    for span in spans:
        count = len(span.tokens)
        if count > 1:
            slots |= {slot for slot in layout.limited_slots if count > layout.drivers[slot].room(span.past)}
    return frozenset(slots)


class SequenceTable:
    """The tokens of several sequences, packed one after another, and where each sequence's state is.

    Its tensors are views of one buffer, which `refill` fills again for each replay of a recorded step. For a GPU's
    graphs it can be padded at the end to a larger `shape`: with empty spans, and with tokens that are in none.

    Attributes:
        rows: A `SpanRow` for each sequence, which is all that the kernels need.
        log: The inputs of the slots in `logging`, noted as they run.
    """

    def __init__(
        self, spans: Sequence[Span], layout: Layout, logging: Logging = NO_LOGGING, shape: StepShape | None = None
    ) -> None:
        self._layout = layout
        self._logging = logging
        self.log: dict[int, Inputs] = {}
        self.overflowing_slots = overflowing_slots(spans, layout)
        self.shape = shape or shape_of(spans)
        self.size, sequences, logits = self.shape
        sizes = [SPAN_WIDTH * sequences, self.size, self.size, self.size, logits]
        self._buffer = np.empty(sum(sizes), np.int64)
        self._fill(spans)
        self._on_device = torch.from_numpy(self._buffer).to(layout.device, non_blocking=layout.device.type == "cuda")
        rows, self.tokens, self.positions, self.long_rope, self.logit_rows = self._on_device.split(sizes)
        self.rows = rows.view(sequences, SPAN_WIDTH)

    def refill(self, spans: Sequence[Span]) -> None:
        """Takes other spans of the same shape. CUDA has read the buffer when `copy_` returns, without waiting."""
        self._fill(spans)
        if not self._on_device.is_cpu:
            self._on_device.copy_(torch.from_numpy(self._buffer), non_blocking=True)

    def wants_mixer_input(self, layer: LayerSpec) -> bool:
        return self._logging.with_mixer_input or self._layout.drivers[self._layout.slot_of(layer)].reads_mixer_input

    def attend(self, inputs: Inputs, layer: LayerSpec) -> Tensor:
        """Mixes each sequence's tokens through its state in this layer's slot. All are [tokens, heads, size]."""
        slot = self._layout.slot_of(layer)
        driver = self._layout.drivers[slot]
        _check_shapes(inputs, driver.layer, self.size)
        if slot in self._logging.slots:
            self.log[slot] = inputs
        operators = ops.current()
        if slot not in self.overflowing_slots and driver.uses_kernels(operators):
            return driver.run_kernels(operators, inputs, self.rows, slot)

        # A recording keeps this function. With the real tensors in it, their buffers could not be reused.
        hollow = inputs.map(lambda _: torch.empty(0))

        def in_python(*tensors: Tensor) -> Tensor:
            return attend_in_pieces(driver, slot, self.spans, hollow.with_tensors(tensors), self.positions)

        return operators.call(in_python, inputs.per_token(), (self.size, *driver.output_shape))

    def attend_again(self, q: Tensor, layer: LayerSpec) -> Tensor:
        """Attends with a later block's queries to a shared slot, which `attend` has given this step in one piece."""
        slot = self._layout.slot_of(layer)
        driver = self._layout.drivers[slot]
        assert isinstance(driver, DenseDriver) and slot not in self.overflowing_slots
        if q.shape != (self.size, driver.layer.query_heads, driver.layer.key_size):
            raise CacheError(f"These queries, {list(q.shape)}, do not fit the cache of block {layer.index}.")
        operators = ops.current()
        if driver.uses_kernels(operators):
            return driver.run_kernels_again(operators, q, self.rows, slot)

        def in_python(q: Tensor) -> Tensor:
            counts = [len(span.tokens) for span in self.spans]
            outputs = []
            for span, own, positions in zip(self.spans, q.split(counts), self.positions.split(counts), strict=True):
                state = span.storage.states[slot]
                state.length = span.past
                outputs.append(driver.strategy.attend_again(own, state, positions))
            return torch.cat(outputs)

        return operators.call(in_python, [q], (self.size, *driver.output_shape))

    def _fill(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        tokens: list[int] = []
        positions: list[int] = []
        long_rope: list[int] = []
        logit_rows: list[int] = []
        rows: list[int] = []
        for span in spans:
            count = len(span.tokens)
            rows += SpanRow(len(tokens), count, span.past, span.storage.address())
            tokens += span.tokens
            positions += range(span.past, span.past + count)
            long_rope += [span.long_rope] * count
            logit_rows += range(len(tokens) - span.logit_count, len(tokens))
        rows += SpanRow(len(tokens), 0, 0, 0) * (self.shape.sequences - len(spans))
        logit_rows += [0] * (self.shape.logit_rows - len(logit_rows))
        padding = [0] * (self.size - len(tokens))
        self._buffer[:] = [*rows, *tokens, *padding, *positions, *padding, *long_rope, *padding, *logit_rows]


def _check_shapes(inputs: Inputs, layer: LayerSpec, tokens: int) -> None:
    expected = (
        (tokens, layer.query_heads, layer.key_size),
        (tokens, layer.key_heads, layer.key_size),
        (tokens, layer.value_heads, layer.value_size),
    )
    if (inputs.q.shape, inputs.k.shape, inputs.v.shape) != expected:
        raise CacheError(
            f"Layer {layer.index} no longer has the shape that its cache was made for. Set the caches again."
        )
