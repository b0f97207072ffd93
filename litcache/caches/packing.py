"""Whole sequences side by side in one row, for training: no work is spent on padding outside token mixing."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Packing:
    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        counts = torch.tensor(lengths)
        grid = torch.arange(max(lengths)).expand(len(lengths), -1)
        real = grid < counts[:, None]
        self.positions = grid[real].to(device)
        self._shape = grid.shape
        self._places = real.flatten().nonzero()[:, 0].to(device)

    def pad(self, x: Tensor) -> Tensor:
        """[1, tokens, ...] -> [sequences, longest, ...]. The zeros come last, where no real token sees them."""
        padded = x.new_zeros(self._shape.numel(), *x.shape[2:]).index_copy(0, self._places, x[0])
        return padded.view(*self._shape, *x.shape[2:])

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._places)[None]
