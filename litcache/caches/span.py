"""One sequence's share of a step, and attending from Python where one call of the kernels will not do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.drivers import Driver
from litcache.caches.inputs import Inputs
from litcache.caches.storage import Storage
from litcache.ops.table import SpanRow


@dataclass(slots=True)
class Span:
    """One sequence's share of a step."""

    storage: Storage
    tokens: Sequence[int]
    past: int  # the tokens before these
    logit_count: int = 0  # logits are wanted for this many of its last tokens
    long_rope: bool = False
    adapter: str | None = None


class _Piece(NamedTuple):
    """Rows [start, stop) of a step: as much of a span as a slot has room for."""

    storage: Storage
    past: int
    start: int
    stop: int


def attend_in_pieces(driver: Driver, slot: int, spans: Sequence[Span], inputs: Inputs, positions: Tensor) -> Tensor:
    """Serves a slot that has no kernels, or that cannot take all of a span at once.

    Each round takes the next piece of every span, with evictions in between. The rest of the step is not cut.
    """
    operators = ops.current()
    uses_kernels = driver.uses_kernels(operators)

    @operators.recording  # most rounds have one shape
    def run_kernels(operators: ops.Operators, table: Tensor, *tensors: Tensor) -> Tensor:
        return driver.run_kernels(operators, inputs.with_tensors(tensors), table, slot)

    outputs: dict[int, Tensor] = {}  # by first row
    for number, row_of_pieces in enumerate(zip_longest(*_cut(driver, spans))):
        pieces = [piece for piece in row_of_pieces if piece is not None]
        if number > 0 and driver.evicts:  # the first round's evictions came before the step
            for piece in pieces:
                piece.storage.evict(slot, piece.past)
        if uses_kernels:
            results = _run_together(run_kernels, pieces, inputs)
        else:
            results = [_call_strategy(driver, slot, piece, inputs, positions) for piece in pieces]
        outputs |= zip([piece.start for piece in pieces], results, strict=True)
    return torch.cat([outputs[start] for start in sorted(outputs)])


def _cut(driver: Driver, spans: Sequence[Span]) -> list[list[_Piece]]:
    """The pieces of each span."""
    by_span = []
    row = 0
    for span in spans:
        pieces = []
        past = span.past
        end = past + len(span.tokens)
        while past < end:
            count = int(min(end - past, driver.room(past)))
            pieces.append(_Piece(span.storage, past, row, row + count))
            past += count
            row += count
        by_span.append(pieces)
    return by_span


def _call_strategy(driver: Driver, slot: int, piece: _Piece, inputs: Inputs, positions: Tensor) -> Tensor:
    state = piece.storage.states[slot]
    state.length = piece.past
    return driver.attend(inputs.rows(piece.start, piece.stop), state, positions[piece.start : piece.stop])


def _run_together(run_kernels: Callable[..., Tensor], pieces: Sequence[_Piece], inputs: Inputs) -> Sequence[Tensor]:
    """One call of the kernels for all the pieces, with a table of their own."""
    rows = []
    start = 0
    for piece in pieces:
        rows.append(SpanRow(start, piece.stop - piece.start, piece.past, piece.storage.address()))
        start += rows[-1].size
    table = torch.tensor(rows, dtype=torch.int64, device=inputs.q.device)
    parts = [[tensor[piece.start : piece.stop] for piece in pieces] for tensor in inputs.per_token()]
    if len(pieces) == 1:
        return [run_kernels(table, *[part for (part,) in parts])]
    return run_kernels(table, *map(torch.cat, parts)).split_with_sizes([row.size for row in rows])
