"""The drafter's bounded view of one sequence: the latest context rows, and a ring of their keys and values."""

import copy
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

_MAX_CHUNKS = 64  # a window with more joins them into one

# From context rows and their positions to their keys and values, [layers, 2, heads, rows, size].
ProjectContext = Callable[[Tensor, Tensor], Tensor]


class WindowUpdate(NamedTuple):
    """How a window has changed since the ring last read it."""

    version: int  # counts the window's changes
    rows: int  # that the window holds
    kept: int  # of those rows were there before
    appended: int  # of those rows are new
    replaced: bool  # whether earlier rows were taken back, or a gap came


class ContextWindow:
    """The context rows of up to `size` positions before `end`. Its tensors never change, so copies share them.

    Attributes:
        rows: How many rows it holds.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.end = 0
        self.rows = 0
        self._chunks: tuple[Tensor, ...] = ()
        self._version = 0
        self._appended = 0
        self._replaced = False

    def put(self, start: int, rows: Tensor) -> None:
        """Writes rows from position `start` on, in place of any that it has there. After a gap, it starts afresh."""
        if start != self.end:
            self._keep_before(start)
        self._chunks += (rows,)
        self.end = start + len(rows)
        self.rows = min(self.size, self.rows + len(rows))
        self._version += 1
        self._appended += len(rows)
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

    def take_update(self) -> WindowUpdate:
        """Reports what has changed since the last call."""
        appended = min(self._appended, self.rows)
        update = WindowUpdate(self._version, self.rows, self.rows - appended, appended, self._replaced)
        self._appended = 0
        self._replaced = False
        return update

    def copy(self) -> "ContextWindow":
        return copy.copy(self)

    def _keep_before(self, start: int) -> None:
        """Keeps only the rows that lead up to `start` without a gap."""
        oldest = self.end - self.rows
        kept = start - oldest if oldest < start < self.end else 0
        self._chunks = (self.latest(self.rows)[:kept].clone(),) if kept else ()
        self.rows = kept
        self._replaced = True


class ContextRing:
    """The keys and values of a window's rows, in a ring buffer, so that each row is projected only once.

    It grows up to the window's size, and then overwrites its oldest rows.

    Attributes:
        fill: How many rows it holds.
        index: Where the next row goes.
    """

    def __init__(self) -> None:
        self.fill = 0
        self.index = 0
        self._version: int | None = None  # of the window that it mirrors
        self._stored = torch.empty(0)
        self._positions = torch.empty(0)

    def plan(self, update: WindowUpdate, size: int) -> Literal["current", "rebuild", "append"]:
        """Decides how to catch up with a window of this size."""
        if self._version == update.version:
            return "current"
        if self._version is None or update.replaced or not update.appended:
            return "rebuild"
        survivors = min(self.fill, max(0, size - update.appended))
        return "append" if update.kept == survivors else "rebuild"

    def read(self, window: ContextWindow, project: ProjectContext) -> tuple[Tensor, Tensor]:
        """Brings itself up to date. Returns [layers, 2, heads, rows, size], and the position of each row."""
        update = window.take_update()
        plan = self.plan(update, window.size)
        if plan != "current":
            self._version = None  # until it is whole again
            rows = window.latest(update.appended if plan == "append" else update.rows)
            positions = torch.arange(window.end - len(rows), window.end, device=rows.device)
            if plan == "rebuild":
                self.fill = 0
                self.index = 0
            self._write(project(rows, positions), positions, window.size)
            self._version = update.version
        return self._stored[..., : self.fill, :], self._positions[: self.fill]

    def _write(self, new: Tensor, positions: Tensor, size: int) -> None:
        fill = min(size, self.fill + len(positions))
        if fill > len(self._positions):
            self._grow(min(size, 2 * fill), new, positions)
        slots = (self.index + positions - positions[0]) % size
        self._stored[..., slots, :] = new
        self._positions[slots] = positions
        self.fill = fill
        self.index = (self.index + len(positions)) % size

    def _grow(self, capacity: int, new: Tensor, new_positions: Tensor) -> None:
        """Moves into buffers of `capacity` rows, whose type and device are those of the rows to come."""
        stored = new.new_empty(*new.shape[:-2], capacity, new.size(-1))
        positions = new_positions.new_empty(capacity)
        if self.fill:
            stored[..., : self.fill, :] = self._stored[..., : self.fill, :]
            positions[: self.fill] = self._positions[: self.fill]
        self._stored = stored
        self._positions = positions
