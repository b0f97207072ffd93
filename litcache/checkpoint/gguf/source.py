"""A GGUF file's tensors as plain matrices and vectors, with what llama.cpp's converter did to them undone."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.checkpoint.gguf.arrangement import GgufTensor, ValueChange
from litcache.checkpoint.gguf.files import GgufFiles
from litcache.checkpoint.gguf.header import damaged
from litcache.checkpoint.rounding import round_rows
from litcache.checkpoint.sources import FLOAT_TYPES, TensorSource
from litcache.checkpoint.table import Shape
from litcache.ops.formats import FORMATS

# For the types that have no kernel: the narrowest format whose error is small beside the type's own.
WIDER_FORMATS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"), "Q4_K"),
    **dict.fromkeys(("IQ3_XXS", "IQ3_S"), "Q5_K"),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), "Q4_0"),
}
_WIDEST = "Q8_0"


class TensorView(NamedTuple):
    """A matrix or vector that is all of a file's tensor, or its rows from `first_row` on.

    Attributes:
        arrangement: Says what the converter did to it.
    """

    name: str
    shape: Shape
    arrangement: GgufTensor
    first_row: int = 0


class GgufSource(TensorSource):
    """Views of a file's tensors, by name. A quantised one keeps its codes, since only whole rows are moved.

    Attributes:
        widened: From each type in the file that has no kernel, to the format that it is rounded to.
    """

    def __init__(self, files: GgufFiles, views: Mapping[str, TensorView]) -> None:
        super().__init__(files.path)
        self._files = files
        self._views = views
        self.widened: dict[str, str] = {}
        for name, view in views.items():
            kind = files.tensors[view.name].kind
            self.shapes[name] = view.shape
            is_changed = view.arrangement.change is not ValueChange.NONE
            self.dtypes[name] = torch.float32 if is_changed else FLOAT_TYPES.get(kind, torch.float32)
            if kind in FLOAT_TYPES:
                continue
            if kind not in FORMATS:
                files.decode(view.name, files.row_bytes(view.name, 0, 1))  # refuses what cannot be decoded
            if not self._has_stored_rows(view):
                continue
            if kind not in FORMATS:
                self.widened[kind] = WIDER_FORMATS.get(kind, _WIDEST)
            self.formats[name] = FORMATS[self.widened.get(kind, kind)]
            if (order := view.arrangement.column_order()) is not None:
                self.column_orders[name] = order

    def read(self, name: str, start: int, stop: int) -> Tensor:
        view = self._views[name]
        if self._has_stored_rows(view):
            values = self._files.decode(view.name, self._stored_rows(view, start, stop))
            order = view.arrangement.column_order()
            return values if order is None else values[:, order.argsort()]
        return self._whole(view)[view.first_row + start : view.first_row + stop]

    def read_codes(self, name: str, start: int, stop: int) -> Tensor:
        view = self._views[name]
        rows = self._stored_rows(view, start, stop)
        if self._files.tensors[view.name].kind in self.widened:
            return round_rows(self._files.decode(view.name, rows), self.formats[name])
        return rows

    def close(self) -> None:
        """No file stays open."""

    def _has_stored_rows(self, view: TensorView) -> bool:
        """Whether each of the view's rows is one of the file's."""
        stored = self._files.tensors[view.name].shape
        return len(view.shape) == 2 and view.shape[1] == stored[-1] and not view.arrangement.transposed

    def _stored_rows(self, view: TensorView, start: int, stop: int) -> Tensor:
        """The bytes of some of the view's rows, in our order."""
        start += view.first_row
        stop += view.first_row
        order = view.arrangement.row_order()
        if order is None or start == stop:
            return self._files.row_bytes(view.name, start, stop)
        places = order.argsort()[start:stop]
        first = int(places.min())
        return self._files.row_bytes(view.name, first, int(places.max()) + 1)[places - first]

    def _whole(self, view: TensorView) -> Tensor:
        """Reads all of a tensor and undoes its arrangement. Only vectors and transposed matrices need that."""
        arrangement = view.arrangement
        values = self._files.values(view.name)
        if arrangement.transposed:
            values = values.reshape(arrangement.shape).mT
        values = values.reshape(values.numel() // math.prod(view.shape[1:]), *view.shape[1:])
        if (order := arrangement.row_order()) is not None:
            values = values[order.argsort()]
        if arrangement.change is ValueChange.MINUS_EXP and not (values <= 0).all():
            raise damaged(self.path, f"{view.name} has a value that is not negative")
        return arrangement.change.undo(values)
