"""The drafter's bounded view of one sequence: the latest context rows, and a ring of their keys and values."""

from collections.abc import Callable

import torch
from torch import Tensor

_MAX_CHUNKS = 64  # a window with more joins them into one

# From context rows and their positions to their keys and values, [layers, 2, heads, rows, size].
ProjectContext = Callable[[Tensor, Tensor], Tensor]


class ContextWindow:
    """The context rows of up to `size` positions before `end`. Its tensors never change, so copies share them.

    Attributes:
        rows: How many rows it holds.
        restarts: How often it has been written anywhere but at its end, which outdates a ring.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.end = 0
        self.rows = 0
        self.restarts = 0
        self._chunks: tuple[Tensor, ...] = ()

    def put(self, start: int, rows: Tensor) -> None:
        """Writes rows from position `start` on, in place of any that it has there. After a gap, it starts afresh."""
        if start != self.end:
            self._keep_before(start)
        self._chunks += (rows,)
        self.end = start + len(rows)
        self.rows = min(self.size, self.rows + len(rows))
        if len(self._chunks) > _MAX_CHUNKS:
            self._chunks = (self.latest(self.rows),)

    def latest(self, count: int) -> Tensor:
        """The last `count` rows, oldest first."""
        parts: list[Tensor] = []
        missing = count
        for chunk in reversed(self._chunks):
            parts.insert(0, chunk[-missing:])
            missing -= len(chunk)
            if missing <= 0:
                break
        return torch.cat(parts)

    def _keep_before(self, start: int) -> None:
        """Keeps only the rows that lead up to `start` without a gap."""
        oldest = self.end - self.rows
        kept = start - oldest if oldest < start < self.end else 0
        self._chunks = (self.latest(self.rows)[:kept].clone(),) if kept else ()
        self.rows = kept
        self.restarts += 1


class ContextRing:
    """The keys and values of a window's rows, in a ring buffer, so that each row is projected only once.

    It grows up to the window's size, and then overwrites its oldest rows.
    """

    def __init__(self) -> None:
        self._stored = torch.empty(0)
        self._positions = torch.empty(0)
        self._fill = 0  # how many rows it holds
        self._next_slot = 0
        # The window's `restarts` and `end` when it was last read.
        self._restarts: int | None = None
        self._end = 0

    def read(self, window: ContextWindow, project: ProjectContext) -> tuple[Tensor, Tensor]:
        """Catches up with the window. Returns [layers, 2, heads, rows, size], and the position of each row."""
        if self._restarts == window.restarts:
            missing = min(window.end - self._end, window.rows)
        else:
            missing = window.rows
            self._fill = 0
            self._next_slot = 0
        if missing:
            self._restarts = None  # if this fails half way, the next read rebuilds the ring
            rows = window.latest(missing)
            positions = torch.arange(window.end - missing, window.end, device=rows.device)
            self._write(project(rows, positions), positions, window.size)
            self._restarts = window.restarts
            self._end = window.end
        return self._stored[..., : self._fill, :], self._positions[: self._fill]

    def _write(self, new: Tensor, positions: Tensor, size: int) -> None:
        fill = min(size, self._fill + len(positions))
        if fill > len(self._positions):
            self._grow(min(size, 2 * fill), new, positions)
        slots = (self._next_slot + positions - positions[0]) % size
        self._stored[..., slots, :] = new
        self._positions[slots] = positions
        self._fill = fill
        self._next_slot = (self._next_slot + len(positions)) % size

    def _grow(self, capacity: int, new: Tensor, new_positions: Tensor) -> None:
        """Moves into buffers of `capacity` rows, whose type and device are those of the rows to come."""
        stored = new.new_empty(*new.shape[:-2], capacity, new.size(-1))
        positions = new_positions.new_empty(capacity)
        if self._fill:
            stored[..., : self._fill, :] = self._stored[..., : self._fill, :]
            positions[: self._fill] = self._positions[: self._fill]
        self._stored = stored
        self._positions = positions
