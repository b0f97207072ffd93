"""The weight table: which rows of our tensors each tensor of a checkpoint holds. Loading and saving both read it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


class RowRun(NamedTuple):
    """Consecutive rows of one of our tensors, or of both the weight and the bias of one of our modules."""

    target: str
    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class TableEntry(NamedTuple):
    """Where the rows of one tensor of a checkpoint go.

    Attributes:
        runs: Our rows, in the order in which the checkpoint has them.
        shape: The tensor's shape in the checkpoint.
        transposed: Whether the checkpoint has the matrix transposed, or each matrix of a stack of experts.
        alternating: Whether each item of a stack takes its rows from two runs in turn.
    """

    runs: Sequence[RowRun]
    shape: Shape
    transposed: bool = False
    alternating: bool = False

    @property
    def rows(self) -> int:
        return sum(run.size for run in self.runs)

    def gather(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Puts the checkpoint's tensor together from our weights."""
        parts = [weights[run.target][run.start : run.stop].detach().cpu() for run in self.runs]
        rows = torch.cat(parts)  # a copy even of one part, since safetensors refuses tensors that share memory
        if self.alternating:
            rows = rows.unflatten(0, (self.shape[0], 2, -1)).transpose(1, 2)
        if self.transposed:
            return rows.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT.contiguous()
        return rows.reshape(self.shape).contiguous()

    def scatter(self, tensor: Tensor, weights: Mapping[str, Tensor]) -> None:
        """Copies the checkpoint's tensor into our weights."""
        rows = (tensor.mT if self.transposed else tensor).reshape(self.rows, -1)
        if self.alternating:
            rows = rows.unflatten(0, (self.shape[0], -1, 2)).transpose(1, 2).flatten(0, 2)
        for run, part in zip(self.runs, rows.split([run.size for run in self.runs]), strict=True):
            destination = weights[run.target].detach()[run.start : run.stop]
            destination.copy_(part.reshape(destination.shape))


class WeightTable:
    """Collects the entries that a layout declares. A `source` is a name in the checkpoint, and a `target` is ours.

    Args:
        ours: The shapes of our parameters.
        found: The shapes in the file that is being read, for layouts that vary. Empty when writing.
    """

    def __init__(self, ours: Mapping[str, Shape], found: Mapping[str, Shape]) -> None:
        self.ours = ours
        self.found = found
        self.entries: dict[str, TableEntry] = {}

    def tensor(
        self,
        source: str,
        target: str | Sequence[RowRun],
        shape: Shape | None = None,
        *,
        transposed: bool = False,
        alternating: bool = False,
    ) -> None:
        """Declares one tensor. Give its `shape` in the checkpoint if that is not simply rows of ours."""
        runs = [RowRun(target, 0, self.ours[target][0])] if isinstance(target, str) else target
        if shape is None:
            shape = (sum(run.size for run in runs), *self.ours[runs[0].target][1:])
            if transposed:
                shape = shape[::-1]
        self.entries[source] = TableEntry(runs, shape, transposed, alternating)

    def module(self, source: str, target: str | Sequence[RowRun], *, transposed: bool = False) -> None:
        """Declares a module's weight and bias, as far as our model has them."""
        first_module = target if isinstance(target, str) else target[0].target
        for kind in ("weight", "bias"):
            if f"{first_module}.{kind}" not in self.ours:
                continue
            runs: str | list[RowRun]
            if isinstance(target, str):
                runs = f"{target}.{kind}"
            else:
                runs = [run._replace(target=f"{run.target}.{kind}") for run in target]
            self.tensor(f"{source}.{kind}", runs, transposed=transposed and kind == "weight")

    def modules(self, source: str, target: str, names: Mapping[str, str], *, transposed: bool = False) -> None:
        """Declares modules under two prefixes. `names` maps the checkpoint's to ours."""
        for theirs, ours in names.items():
            self.module(source + theirs, target + ours, transposed=transposed)

    def stacked(self, sources: Sequence[str], target: str, sizes: Sequence[int]) -> None:
        """Declares several modules of the checkpoint that lie one under the other in one of ours."""
        for source, run in zip(sources, consecutive(target, sizes), strict=True):
            self.module(source, [run])


def consecutive(target: str, sizes: Sequence[int]) -> list[RowRun]:
    """Cuts `target` into runs of these sizes."""
    return [RowRun(target, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def interleaved(parts: Sequence[RowRun], groups: int) -> list[RowRun]:
    """The first group's share of each part, then the second's, and so on."""
    runs = []
    for group in range(groups):
        for part in parts:
            size = part.size // groups
            runs.append(RowRun(part.target, part.start + group * size, size))
    return runs
