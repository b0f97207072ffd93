"""Quantised weights in memory: the bytes of their format, with the rows interleaved in panels of 16.

A panel has its rows' first blocks, then their second, and so on. Within those, each field comes a few bytes of every
row at a time. So each lane of a vector is a row, and a product needs no horizontal sums.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.ops.formats import FORMATS, Floats, Format
from litcache.ops.library import best_library
from litcache.ops.program import Immediate

# As in csrc/weight_formats.h.
PANEL = 16  # rows that are interleaved
GROUP = 32  # columns that the kernels take at a time
FORMAT_INDICES = {name: index for index, name in enumerate(FORMATS)}

_ALIGNMENT = 64  # bytes


class Field(NamedTuple):
    """A part of a block, in bytes. `unit` of them lie together in a panel, before the next row's."""

    offset: int
    size: int
    unit: int


@functools.cache
def fields_of(format: Format) -> list[Field]:
    """Codes lie as the kernels multiply them: a float, two 8-bit codes, or four bytes of narrower ones."""
    fields = []
    offset = 0
    for size in format.fields:
        unit = min(size, 4)
        if isinstance(format.codes, Floats) and offset == format.codes.offset:
            unit = format.codes.dtype.itemsize
        elif not isinstance(format.codes, Floats) and format.codes.signed and offset == format.codes.runs[0].offset:
            unit = 2
        fields.append(Field(offset, size, unit))
        offset += size
    return fields


class Panels(NamedTuple):
    """Rows that have one format: of one matrix, or of each in a stack of experts.

    Attributes:
        codes: uint8 [matrices, panels, bytes of a panel]. They pad each matrix to whole panels and blocks.
        order: For each stored column, the matrix's column that it is, or -1. Without it they are in their order.
    """

    format: Format
    rows: int
    codes: Tensor
    order: Tensor | None = None

    @property
    def stored_columns(self) -> int:
        return self.codes.size(2) // (PANEL * self.format.block_bytes) * self.format.columns

    def has_shape(self, stack: int, columns: int) -> bool:
        """Whether the kernels can read it as `stack` matrices with this many columns."""
        shape = (stack, _divide_up(self.rows, PANEL), PANEL * self.format.row_bytes(self.stored_columns))
        if self.order is None:
            has_columns = self.format.blocks(columns) * self.format.columns == self.stored_columns
        else:
            has_columns = self.order.shape == (self.stored_columns,) and self.order.dtype == torch.int64
        return has_columns and self.codes.shape == shape and self.codes.is_contiguous()

    def widen(self, start: int, stop: int, columns: int) -> Tensor:
        """Rows [start, stop) of the first matrix, as float32."""
        panels = self.codes[0, start // PANEL : _divide_up(stop, PANEL)]
        kernels = cpu_kernels() if panels.is_cpu else None
        if kernels is None:
            stored = self.format.decode(deinterleave(self.format, panels).flatten(0, 1))
        else:
            stored = kernels.new(len(panels) * PANEL, self.stored_columns)
            kernels.emit("widen", stored, panels, FORMAT_INDICES[self.format.name])
        skipped = start % PANEL
        return self._in_order(stored[skipped : skipped + stop - start], columns)

    def lookup(self, indices: Tensor, columns: int) -> Tensor:
        """The rows of the first matrix at a vector of indices, as float32."""
        panels = deinterleave(self.format, self.codes[0, indices // PANEL])
        rows = panels[torch.arange(len(indices), device=indices.device), indices % PANEL]
        return self._in_order(self.format.decode(rows), columns)

    def _in_order(self, stored: Tensor, columns: int) -> Tensor:
        if self.order is None:
            return stored[:, :columns]
        return stored[:, self.order.argsort()[-columns:]]  # the unused sort first


class Packed(NamedTuple):
    """A quantised matrix, or a stack of them for experts.

    It has several parts, one under the other, if it joins tensors of a file that differ in format.
    """

    parts: tuple[Panels, ...]
    columns: int
    dtype: torch.dtype = torch.float32  # of the activations that a lookup starts

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def placed_parts(self) -> Iterator[tuple[int, Panels]]:
        """Yields each part with the index of its first row."""
        first = 0
        for part in self.parts:
            yield first, part
            first += part.rows

    def matrix(self, index: int) -> "Packed":
        """One matrix of a stack."""
        return self._replace(parts=tuple(part._replace(codes=part.codes[index : index + 1]) for part in self.parts))

    def widen(self, start: int, stop: int) -> Tensor:
        """Rows [start, stop) of the first matrix, as float32."""
        pieces = [
            part.widen(max(start - first, 0), min(stop - first, part.rows), self.columns)
            for first, part in self.placed_parts()
            if first < stop and start < first + part.rows
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def lookup(self, indices: Tensor) -> Tensor:
        """The rows of the first matrix at these indices, as float32."""
        flat = indices.flatten()
        if len(self.parts) == 1:
            return self.parts[0].lookup(flat, self.columns).reshape(*indices.shape, self.columns)
        rows = torch.empty(len(flat), self.columns, dtype=torch.float32, device=flat.device)
        for first, part in self.placed_parts():
            inside = (first <= flat) & (flat < first + part.rows)
            rows[inside] = part.lookup(flat[inside] - first, self.columns)
        return rows.view(*indices.shape, self.columns)


Weight = Tensor | Packed


class PartShape(NamedTuple):
    """The sizes of one `Panels`."""

    format: Format
    rows: int
    blocks: int  # in each row
    has_order: bool = False


class Packing(NamedTuple):
    """How a parameter's flat bytes make a `Packed`. Each part has its order, if any, and then its codes."""

    parts: tuple[PartShape, ...]
    columns: int
    stack: int = 1

    @property
    def nbytes(self) -> int:
        return sum(_aligned(size) for part in self.parts for size in self._sizes(part))

    def view(self, data: Tensor, dtype: torch.dtype = torch.float32) -> Packed:
        parts = []
        offset = 0
        for part in self.parts:
            order_bytes, code_bytes = self._sizes(part)
            order = data[offset : offset + order_bytes].view(torch.int64) if part.has_order else None
            offset += _aligned(order_bytes)
            codes = data[offset : offset + code_bytes].view(self.stack, _divide_up(part.rows, PANEL), -1)
            offset += _aligned(code_bytes)
            parts.append(Panels(part.format, part.rows, codes, order))
        return Packed(tuple(parts), self.columns, dtype)

    def _sizes(self, part: PartShape) -> tuple[int, int]:
        order_bytes = part.blocks * part.format.columns * torch.int64.itemsize if part.has_order else 0
        padded_rows = _divide_up(part.rows, PANEL) * PANEL
        return order_bytes, self.stack * padded_rows * part.blocks * part.format.block_bytes


def as_weight(owner: torch.nn.Module, name: str = "weight", dtype: torch.dtype = torch.float32) -> Weight:
    """A module's parameter as the operators take it. Beside one of bytes, the module has its `Packing`."""
    weight: Tensor = getattr(owner, name)
    if weight.dtype != torch.uint8:
        return weight
    packing: Packing = getattr(owner, f"{name}_packing")
    return packing.view(weight, dtype)


def cpu_kernels() -> Immediate | None:
    library = best_library()
    return None if library is None else Immediate(library, torch.get_num_threads())


def interleave(format: Format, rows: Tensor, out: Tensor) -> None:
    """Writes [rows, bytes of a row] into [panels, bytes of a panel]. The last panel is filled up with zeros."""
    if len(rows) % PANEL:
        rows = F.pad(rows, (0, 0, 0, -len(rows) % PANEL))
    if out.shape != (len(rows) // PANEL, PANEL * rows.size(1)) or rows.size(1) % format.block_bytes:
        raise ValueError(f"Rows of {format} that are {list(rows.shape)} do not make panels of {list(out.shape)}.")
    kernels = cpu_kernels()
    if kernels is None:
        out.copy_(interleave_in_torch(format, rows))
        return
    panels = out if out.is_cpu else kernels.new(*out.shape, dtype=torch.uint8)
    fields = torch.tensor(fields_of(format), device="cpu")
    kernels.emit("interleave", panels, rows.contiguous(), fields, format.block_bytes)
    out.copy_(panels)


def interleave_in_torch(format: Format, rows: Tensor) -> Tensor:
    """The reference for `interleave`, given whole panels."""
    blocks = rows.reshape(len(rows) // PANEL, PANEL, -1, format.block_bytes)
    pieces = []
    for offset, size, unit in fields_of(format):
        units = blocks[..., offset : offset + size].unflatten(-1, (-1, unit))  # [panels, rows, blocks, units, bytes]
        pieces.append(units.permute(0, 2, 3, 1, 4).flatten(2))
    return torch.cat(pieces, dim=-1).flatten(1)


def deinterleave(format: Format, panels: Tensor) -> Tensor:
    """From [panels, bytes of a panel] back to [panels, 16, bytes of a row]."""
    blocks = panels.unflatten(1, (-1, PANEL * format.block_bytes))
    pieces = []
    for offset, size, unit in fields_of(format):
        units = blocks[..., offset * PANEL : (offset + size) * PANEL].unflatten(-1, (-1, PANEL, unit))
        pieces.append(units.permute(0, 3, 1, 2, 4).flatten(3))
    return torch.cat(pieces, dim=-1).flatten(2)


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


def _aligned(size: int) -> int:
    return _divide_up(size, _ALIGNMENT) * _ALIGNMENT
