"""From rows of our parameters to bytes in the tensors of a GGUF file."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.checkpoint.gguf.arrangement import GgufTensor
from litcache.checkpoint.rounding import CODE_RANGES, round_rows
from litcache.checkpoint.sources import pieces
from litcache.errors import LitCacheError
from litcache.export.feedback import InputMoments, round_with_feedback
from litcache.export.merged import MergedWeights
from litcache.export.updates import Rounding, round_keeping
from litcache.export.writer import TensorWriter
from litcache.ops.formats import FORMATS


class _Share(NamedTuple):
    """The rows that one tensor of the file takes from one of our parameters.

    Attributes:
        tensor: The name of the file's tensor.
        rows: The index of each row in our parameter.
        places: The index of each row in the file's tensor.
        factors: What each row is multiplied by, as [rows, 1].
    """

    tensor: str
    rows: Tensor
    places: Tensor
    factors: Tensor


class TensorGroup:
    """Writes some of a file's tensors, such as those of one block. One parameter may fill several, of several types."""

    def __init__(
        self, tensors: Mapping[str, GgufTensor], types: Mapping[str, str], weights: MergedWeights, writer: TensorWriter
    ) -> None:
        self._tensors = tensors
        self._types = types
        self._weights = weights
        self._writer = writer
        self._calibrated: set[str] = set()
        self._shares: defaultdict[str, list[_Share]] = defaultdict(list)
        for name, tensor in tensors.items():
            if not tensor.transposed:
                self._find_shares(name, tensor)

    def quantized_parameters(self) -> list[str]:
        """The names of our parameters of which some rows become codes."""
        return [name for name, shares in self._shares.items() if any(map(self._is_quantized, shares))]

    def write_calibrated(self, parameter: str, first_row: int, rows: Tensor, moments: InputMoments) -> Tensor:
        """Writes these rows of a parameter, and returns the values that the file gives them."""
        self._calibrated.add(parameter)
        values = rows.clone()
        update = self._weights.update(parameter, first_row, first_row + len(rows))
        for share in self._shares_of(parameter, first_row, len(rows)):
            name, chosen, places, factors = share
            if not self._is_quantized(share) or not factors.all():  # a factor of 0 could not be undone below
                self._write_nearest(share, rows, update)
                continue
            format = FORMATS[self._types[name]]
            columns = self._tensors[name].column_order()
            rounding = partial(round_with_feedback, rows[chosen] * factors, format, moments, columns)
            encoded = self._round(share, rows, update, rounding)
            self._writer.write(name, places, encoded)
            decoded = format.decode(encoded) / factors
            values[chosen] = decoded if columns is None else decoded[:, columns.argsort()]
        return values

    def write_the_rest(self) -> None:
        """Writes whatever has not been calibrated, with the nearest codes."""
        for parameter in self._shares:
            if parameter not in self._calibrated:
                for start, stop in pieces(self._weights.model.get_parameter(parameter).shape):
                    rows = self._weights.rows(parameter, start, stop)
                    update = self._weights.update(parameter, start, stop)
                    for share in self._shares_of(parameter, start, len(rows)):
                        self._write_nearest(share, rows, update)
        for name, tensor in self._tensors.items():
            if tensor.transposed:
                rows = torch.cat([self._weights.rows(run.target, run.start, run.stop) for run in tensor.runs])
                write_whole(self._writer, name, rows.unflatten(0, (tensor.shape[0], -1)).mT, self._types[name])

    def _is_quantized(self, share: _Share) -> bool:
        return self._types[share.tensor] in CODE_RANGES

    def _write_nearest(self, share: _Share, rows: Tensor, update: Tensor | None) -> None:
        name = share.tensor
        values = self._tensors[name].change.apply(self._arranged(share, rows))
        if self._is_quantized(share):
            encoded = self._round(share, rows, update, partial(round_rows, values, FORMATS[self._types[name]]))
        else:
            encoded = _encode(name, values, self._types[name])
        self._writer.write(name, share.places, encoded)

    def _round(self, share: _Share, rows: Tensor, update: Tensor | None, rounding: Rounding) -> Tensor:
        if update is None:
            return rounding(dither=False)
        format = FORMATS[self._types[share.tensor]]
        return round_keeping(self._arranged(share, update), self._arranged(share, rows), format, rounding)

    def _arranged(self, share: _Share, rows: Tensor) -> Tensor:
        """The share's part of these rows, with its factors, and with its columns in the file's order."""
        rows = rows[share.rows] * share.factors
        columns = self._tensors[share.tensor].column_order()
        return rows if columns is None else rows[:, columns]

    def _find_shares(self, name: str, tensor: GgufTensor) -> None:
        """Notes where in a tensor each row of our parameters goes, so that a piece of a parameter can be written."""
        sizes = torch.tensor([run.size for run in tensor.runs])
        rows = torch.cat([torch.arange(run.start, run.stop) for run in tensor.runs])
        order = tensor.row_order()
        places = torch.arange(tensor.rows) if order is None else order.argsort()
        factors = torch.tensor(tensor.factors or [1.0] * len(sizes)).repeat_interleave(sizes)
        for parameter in dict.fromkeys(run.target for run in tensor.runs):
            is_own = torch.tensor([run.target == parameter for run in tensor.runs]).repeat_interleave(sizes)
            self._shares[parameter].append(_Share(name, rows[is_own], places[is_own], factors[is_own, None]))

    def _shares_of(self, parameter: str, first_row: int, count: int) -> list[_Share]:
        """The shares of one piece of a parameter. Their `rows` count from the piece's first."""
        shares = []
        for name, rows, places, factors in self._shares[parameter]:
            inside = (first_row <= rows) & (rows < first_row + count)
            if inside.any():
                shares.append(_Share(name, rows[inside] - first_row, places[inside], factors[inside]))
        return shares


def write_whole(writer: TensorWriter, name: str, values: Tensor, type_name: str) -> None:
    """Writes a tensor that is already as the file has it, with the nearest codes."""
    rows = values.reshape(-1, values.size(-1))
    for start, stop in pieces(rows.shape):
        writer.write(name, torch.arange(start, stop), _encode(name, rows[start:stop].float(), type_name))


def _encode(name: str, rows: Tensor, type_name: str) -> Tensor:
    """Turns float32 [rows, columns] into uint8 [rows, bytes]."""
    if type_name in CODE_RANGES:
        return round_rows(rows, FORMATS[type_name])
    values = rows.to(torch.float16 if type_name == "F16" else torch.float32)
    if not values.isfinite().all():
        raise LitCacheError(f"{name} has values that are too large for {type_name}. Check the model's weights.")
    return values.flatten().view(torch.uint8).view(len(rows), -1)
