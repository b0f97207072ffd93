"""The weight table: which rows of our tensors each tensor of a checkpoint holds. Loading and saving both read it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class RowRun(NamedTuple):
    """A run of rows in one of our tensors, or in the weight and bias of one of our modules."""

    target: str
    start: int
    size: int


class TableEntry(NamedTuple):
    runs: Sequence[RowRun]  # in the order of the checkpoint's rows
    shape: Shape  # in the checkpoint
    transposed: bool = False

    @property
    def rows(self) -> int:
        return sum(run.size for run in self.runs)


class WeightTable:
    """`ours` has the shapes of our parameters; `found`, those of a file being read, for layouts that vary."""

    def __init__(self, ours: Mapping[str, Shape], found: Mapping[str, Shape]) -> None:
        self.ours, self.found = ours, found
        self.entries: dict[str, TableEntry] = {}

    def tensor(
        self, source: str, target: str | Sequence[RowRun], shape: Shape | None = None, transposed: bool = False
    ) -> None:
        runs = [RowRun(target, 0, self.ours[target][0])] if isinstance(target, str) else target
        natural = (sum(run.size for run in runs), *self.ours[runs[0].target][1:])
        self.entries[source] = TableEntry(runs, shape or (natural[::-1] if transposed else natural), transposed)

    def module(self, source: str, target: str | Sequence[RowRun], transposed: bool = False) -> None:
        """The weight and the bias, as far as our model has them."""
        for kind in ("weight", "bias"):
            name = f"{target if isinstance(target, str) else target[0].target}.{kind}"
            if name in self.ours:
                runs = (
                    name if isinstance(target, str) else [run._replace(target=f"{run.target}.{kind}") for run in target]
                )
                self.tensor(f"{source}.{kind}", runs, transposed=transposed and kind == "weight")

    def modules(self, source: str, target: str, names: Mapping[str, str], transposed: bool = False) -> None:
        for theirs, ours in names.items():
            self.module(source + theirs, target + ours, transposed)

    def stacked(self, sources: Sequence[str], target: str, sizes: Sequence[int]) -> None:
        """Several modules of the checkpoint, one under the other in one of ours."""
        for source, run in zip(sources, consecutive(target, sizes), strict=True):
            self.module(source, [run])


def consecutive(target: str, sizes: Sequence[int]) -> list[RowRun]:
    return [RowRun(target, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def interleaved(parts: Sequence[RowRun], groups: int) -> list[RowRun]:
    """The first group's share of each part, then the second's, and so on."""
    return [
        RowRun(target, start + i * size // groups, size // groups)
        for i in range(groups)
        for target, start, size in parts
    ]
