"""The drafter's bounded view of one sequence: the latest context rows, and a ring of their keys and values."""

import copy
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Update(NamedTuple):
    """How a window has changed since the ring last read it."""

    version: int
    rows: int
    keep: int
    append: int
    replace: bool


class Window:
    """The rows of up to `size` positions before `end`. Its tensors never change, so copies share them."""

    def __init__(self, size: int) -> None:
        self.size, self.end, self.rows = size, 0, 0
        self._chunks: list[Tensor] = []
        self._version, self._appended, self._replaced = 0, 0, False

    def put(self, start: int, rows: Tensor) -> None:
        """Drops whatever it has from `start` on. After a gap, it starts afresh."""
        if start != self.end:
            kept = self.rows - (self.end - start) if start < self.end else 0
            self._chunks = [self.latest(self.rows)[:kept].clone()] if kept > 0 else []
            self.rows, self._replaced = max(kept, 0), True
        self._chunks.append(rows)
        self.end, self.rows = start + len(rows), min(self.size, self.rows + len(rows))
        self._version, self._appended = self._version + 1, self._appended + len(rows)
        if len(self._chunks) > 64:
            self._chunks = [self.latest(self.rows)]

    def latest(self, count: int) -> Tensor:
        parts: list[Tensor] = []
        for chunk in reversed(self._chunks):
            parts.insert(0, chunk[-count:])
            if (count := count - len(chunk)) <= 0:
                break
        return torch.cat(parts)

    def take_update(self) -> Update:
        append = min(self._appended, self.rows)
        update = Update(self._version, self.rows, self.rows - append, append, self._replaced)
        self._appended, self._replaced = 0, False
        return update

    def copy(self) -> "Window":
        other = copy.copy(self)
        other._chunks = list(self._chunks)
        return other


class Ring:
    """It grows up to the window's size, and then overwrites its oldest rows."""

    def __init__(self) -> None:
        self.fill = self.index = 0
        self._version: int | None = None
        self._stored, self._positions = torch.empty(0), torch.empty(0)

    def plan(self, update: Update, size: int) -> Literal["current", "rebuild", "append"]:
        if self._version == update.version:
            return "current"
        continues = update.append and update.keep == min(self.fill, max(0, size - update.append))
        return "append" if self._version is not None and continues and not update.replace else "rebuild"

    def read(self, window: Window, project: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Brings itself up to date. Returns [layers, 2, heads, rows, size], and the position of each row."""
        update = window.take_update()
        if (plan := self.plan(update, window.size)) != "current":
            self._version = None  # until it is whole again
            rows = window.latest(update.append if plan == "append" else update.rows)
            positions = torch.arange(window.end - len(rows), window.end, device=rows.device)
            if plan == "rebuild":
                self.fill = self.index = 0
            self._write(project(rows, positions), positions, window.size)
            self._version = update.version
        return self._stored[..., : self.fill, :], self._positions[: self.fill]

    def _write(self, new: Tensor, positions: Tensor, size: int) -> None:
        fill = min(size, self.fill + len(positions))
        if fill > len(self._positions):
            capacity = min(size, 2 * fill)
            stored, places = new.new_empty(*new.shape[:-2], capacity, new.size(-1)), positions.new_empty(capacity)
            if self.fill:
                stored[..., : self.fill, :], places[: self.fill] = (
                    self._stored[..., : self.fill, :],
                    self._positions[: self.fill],
                )
            self._stored, self._positions = stored, places
        slots = (self.index + positions - positions[0]) % size
        self._stored[..., slots, :], self._positions[slots] = new, positions
        self.fill, self.index = fill, (self.index + len(positions)) % size
