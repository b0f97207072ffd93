"""What llama.cpp's converter does to a tensor: it reorders rows and columns, and changes some values."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from litcache.checkpoint.table import RowRun, Shape, interleaved


class ValueChange(Enum):
    """What llama.cpp's converter does to the values of a vector, so as not to do it at every step."""

    NONE = 0
    PLUS_ONE = 1  # for norms that multiply by 1 + weight
    MINUS_EXP = 2  # from A_log to A

    def apply(self, values: Tensor) -> Tensor:
        if self is ValueChange.NONE:
            return values
        return values.float() + 1 if self is ValueChange.PLUS_ONE else -values.float().exp()

    def undo(self, values: Tensor) -> Tensor:
        if self is ValueChange.NONE:
            return values
        return values.float() - 1 if self is ValueChange.PLUS_ONE else (-values.float()).log()


@dataclass(frozen=True)
class GgufTensor:
    """What one tensor of a file holds of our parameters.

    Attributes:
        runs: Our rows, end to end. A vector has a row for each value.
        shape: Its shape in the file, in PyTorch's order.
        paired_heads: If it begins with heads that have RoPE's pairs in adjacent rows: their number, and the rows of
            each. In our heads the two rows of a pair are half a head apart.
        tiled_columns: If its columns are in the order of `tiled`: the number of key heads, and of value heads.
        transposed: Whether it is a stack in which each matrix is transposed.
        factors: What each run is multiplied by, if any is. Only a file that is being written has them.
    """

    runs: Sequence[RowRun]
    shape: Shape
    change: ValueChange = ValueChange.NONE
    paired_heads: tuple[int, int] | None = None
    tiled_columns: tuple[int, int] | None = None
    transposed: bool = False
    factors: Sequence[float] | None = None

    @property
    def rows(self) -> int:
        return sum(run.size for run in self.runs)

    def row_order(self) -> Tensor | None:
        """For each stored row, which of the runs' rows it is. None if they are in order."""
        if self.paired_heads is None:
            return None
        heads, size = self.paired_heads
        order = torch.arange(self.rows, device="cpu")
        paired = order[: heads * size].view(heads, 2, size // 2).mT.flatten()
        return torch.cat([paired, order[heads * size :]])

    def column_order(self) -> Tensor | None:
        """For each stored column, which of ours it is. None if they are in order."""
        if self.tiled_columns is None:
            return None
        runs = tiled(RowRun("", 0, self.shape[-1]), *self.tiled_columns)
        return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in runs])


def tiled(run: RowRun, key_heads: int, value_heads: int) -> list[RowRun]:
    """Orders value heads as llama.cpp does: the first of each key head, then the second, and so on.

    In our tensors, the value heads of one key head lie together.
    """
    group = run.size // key_heads
    groups = [RowRun(run.target, run.start + head * group, group) for head in range(key_heads)]
    return interleaved(groups, value_heads // key_heads)
