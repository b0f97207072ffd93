"""Rounding a layer by error feedback, so that its outputs stay near the float model's on the calibration text.

It is GPTQ with the columns in order of activation and with static groups, which needs nothing new in the file. As in
GPTAQ, the layer also makes up for the errors of those before it.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.checkpoint.rounding import CODE_RANGES, CodeRange, Grid, dither_steps, find_grid
from litcache.errors import LitCacheError
from litcache.ops.formats import Format

_COLUMNS_AT_ONCE = 64  # the errors of so many reach the remaining columns in one product

# These keep the result from fitting only the calibration text. They were chosen on SmolLM2-135M with Q4_0.
_DAMPING = 0.35
_CORRECTED_SHARE = 0.5  # how much of the drift is made up for


class _Factors(NamedTuple):
    """The damped Gram matrix as L @ L.T, with its inputs in `order`: the largest last, since that is rounded first."""

    order: Tensor
    lower: Tensor


class InputMoments:
    """Sums over the inputs that a layer gets in the float model, x, and in the model as rounded so far, z.

    Attributes:
        gram: z.T @ z.
        drift: (x - z).T @ z.
    """

    def __init__(self, width: int) -> None:
        self.gram = torch.zeros(width, width)
        self.drift = torch.zeros(width, width)
        self.tokens = 0

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        """Adds the inputs of some tokens in the two models, each as [tokens, width]."""
        self.gram.addmm_(rounded.T, rounded)
        self.drift.addmm_((exact - rounded).T, rounded)
        self.tokens += len(rounded)

    @cached_property
    def factors(self) -> _Factors:
        """The Cholesky factor of the damped Gram matrix.

        Damping makes the inputs look less related than they were, and more so the fewer tokens there have been.
        """
        energies = self.gram.diagonal()
        if not (energies.isfinite().all() and self.drift.isfinite().all()):
            raise LitCacheError("The model's activations on the calibration text are not finite. Check its weights.")
        # A share of the mean, as is usual, would let one huge feature drown all the others.
        typical = float(energies.median()) + 1e-4 * float(energies.mean())
        if typical == 0:  # as for an expert that got no token
            typical = 1.0
        share = _DAMPING + len(energies) / max(self.tokens, 1)
        order = energies.argsort()
        damped = self.gram[order[:, None], order]
        damped.diagonal().add_(share * (energies[order] + typical) / 2)
        return _Factors(order, torch.linalg.cholesky(damped))


def round_with_feedback(
    rows: Tensor, format: Format, moments: InputMoments, columns: Tensor | None = None, *, dither: bool = False
) -> Tensor:
    """Rounds floats [rows, columns] to uint8 [rows, bytes of a row], which has our `columns[i]` in place i."""
    order, lower = moments.factors
    code_range = CODE_RANGES[format.name]
    places = order if columns is None else columns.argsort()[order]  # in the file, of each input in `order`
    to_file = places.argsort()

    # From here on, matrices are [input, output], with the inputs in `order`.
    # The correction is the change of the weights that, by least squares, gives from z what the float layer makes of x.
    correction = torch.cholesky_solve((rows @ moments.drift).T[order], lower)
    target = rows.T[order] + _CORRECTED_SHARE * correction
    importance = lower.diagonal().square()  # what an error costs once the remaining columns have made up for it
    grid = find_grid(target[to_file].T, format, importance[to_file])
    feedback = lower / lower.diagonal()
    groups = places // code_range.group
    codes = _feed_back(target, feedback, grid, groups, code_range, dither)
    return grid.encode(codes[to_file].T, format)


def _feed_back(
    target: Tensor, feedback: Tensor, grid: Grid, groups: Tensor, code_range: CodeRange, dither: bool
) -> Tensor:
    """Rounds the inputs from last to first. The error of input j moves an earlier one, k, by feedback[j, k].

    `groups` has, for each input, the index of the grid's group that it lies in.
    """
    all_scales, all_minimums = (term.T.contiguous() for term in grid.per_group())
    codes = torch.empty_like(target)
    errors = torch.zeros_like(target)
    noise = dither_steps(target) if dither else None
    for stop in range(len(target), 0, -_COLUMNS_AT_ONCE):
        start = max(0, stop - _COLUMNS_AT_ONCE)
        moved = torch.addmm(target[start:stop], feedback[stop:, start:stop].T, errors[stop:])
        scales = all_scales[groups[start:stop]]
        minimums = all_minimums[groups[start:stop]]
        if noise is not None:
            moved += noise[start:stop] * scales
        for i in reversed(range(stop - start)):
            k = start + i
            wanted = torch.addmv(moved[i], errors[k + 1 : stop].T, feedback[k + 1 : stop, k])
            codes[k] = code_range.nearest(wanted, scales[i], minimums[i])
            errors[k] = target[k] - codes[k] * scales[i] + minimums[i]
    return codes
