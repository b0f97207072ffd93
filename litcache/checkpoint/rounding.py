"""Rounding floats to GGUF's types: a search for each group's scale, and then the nearest codes.

A group is 16 or 32 adjacent weights of a row, whose values are `scale * code - minimum`. In the K types, the groups of
a block of 256 have small integers for their scales and minimums, which multiply two float16 numbers of the block's.

This is for exports, and for the types of a file that have no kernel. `quantize="int8"` and `"int4"` have a simpler
search, in `ops/rounding.py`, which runs at every load and whose results must not change.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.ops.formats import Format

_K_BLOCK = 256
_TOP_MULTIPLE = 63  # in Q4_K and Q5_K, a group's scale and its minimum have 6 bits each
_VALUES_IN_CACHE = 2**18  # the search goes over its values dozens of times
_LARGEST_HALF = torch.finfo(torch.float16).max


class CodeRange(NamedTuple):
    """The codes that a type has, and how many weights share a scale."""

    lowest: int
    highest: int
    group: int = 32

    def nearest(self, values: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
        """The nearest codes, as floats."""
        shifted = values if minimums is None else values + minimums
        return (shifted * _inverse(scales)).round_().clamp_(self.lowest, self.highest)


CODE_RANGES = {
    "Q8_0": CodeRange(-127, 127),
    "Q5_0": CodeRange(-16, 15),
    "Q4_0": CodeRange(-8, 7),
    "Q6_K": CodeRange(-32, 31, group=16),
    "Q5_K": CodeRange(0, 31),
    "Q4_K": CodeRange(0, 15),
}


class Grid(NamedTuple):
    """The values that the weights of some rows can take, in the terms of `Format`. All are stored without loss."""

    scale: Tensor  # [rows, blocks]; outside the K types, a block is a group
    group_scales: Tensor | None = None  # [rows, groups]
    minimum: Tensor | None = None
    group_minimums: Tensor | None = None

    def per_group(self) -> tuple[Tensor, Tensor]:
        """The scale and the minimum of each group, as [rows, groups]."""
        scales = self.scale if self.group_scales is None else _times(self.scale, self.group_scales)
        if self.minimum is None or self.group_minimums is None:
            return scales, torch.zeros_like(scales)
        return scales, _times(self.minimum, self.group_minimums)

    def terms(self) -> dict[str, Tensor]:
        """The fields that it has, as arguments of `Format.encode`."""
        return {name: term for name, term in self._asdict().items() if term is not None}

    def encode(self, codes: Tensor, format: Format) -> Tensor:
        return format.encode(codes.to(torch.int8), **self.terms())


def round_rows(rows: Tensor, format: Format, *, dither: bool = False) -> Tensor:
    """Rounds finite floats [..., columns of whole blocks] to uint8 [..., bytes of a row], in one of `CODE_RANGES`."""
    code_range = CODE_RANGES[format.name]
    encoded = []
    for part in _cache_sized(rows.reshape(-1, rows.size(-1))):
        grid = find_grid(part, format)
        scales, minimums = grid.per_group()
        groups = part.float().unflatten(1, (-1, code_range.group))
        if dither:
            groups = groups + dither_steps(groups) * scales.unsqueeze(-1)
        codes = code_range.nearest(groups, scales.unsqueeze(-1), minimums.unsqueeze(-1))
        encoded.append(grid.encode(codes.flatten(1), format))
    return torch.cat(encoded).view(*rows.shape[:-1], -1)


def dither_steps(like: Tensor) -> Tensor:
    """Seeded noise of up to half a step. Added before rounding, it makes each code right on average."""
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(0)) - 0.5


def find_grid(rows: Tensor, format: Format, importance: Tensor | None = None) -> Grid:
    """Searches for the scales that leave the least squared error. `importance` weights that of each column."""
    code_range = CODE_RANGES[format.name]
    parts = []
    for part in _cache_sized(rows):
        search = _Search(part.float(), code_range, importance)
        if format.name == "Q8_0":
            grid = search.by_largest()
        elif format.minimum:
            grid = search.with_minimums()
        elif format.group_scales:
            grid = search.with_integer_scales()
        else:
            grid = search.with_float_scales()
        parts.append({name: term.view(len(part), -1) for name, term in grid.terms().items()})
    return Grid(**{name: torch.cat([terms[name] for terms in parts]) for name in parts[0]})


class _ScaleTrial(NamedTuple):
    """For each group, a choice of its scale and its minimum, and the error that it leaves.

    Errors are only compared within a group, so they may leave out a term that all its trials have.
    """

    error: Tensor
    scale: Tensor
    minimum: Tensor


class _Search:
    """Finds the scales of many groups at once. Its values are [place in a group, groups], so that sums are fast."""

    def __init__(self, rows: Tensor, code_range: CodeRange, importance: Tensor | None) -> None:
        self.code_range = code_range
        self.values = self._by_group(rows)
        if importance is None:  # large weights tend to meet large inputs
            sizes = self.values.abs()
            weights = sizes + sizes.mean(0)
        else:
            weights = self._by_group(importance.expand_as(rows))
        self.weights = weights * _inverse(weights.sum(0))
        self.least = self.values.amin(0)
        self.most = self.values.amax(0)
        self.extreme = torch.where(self.most > -self.least, self.most, self.least)  # the farthest from 0
        self.no_minimum = torch.zeros_like(self.extreme)

    def _by_group(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.code_range.group).T.contiguous()

    def by_largest(self) -> Grid:
        """Scales each group by its largest value. With 8 bits, a search gains little."""
        return Grid(_as_half(self.extreme.abs() / self.code_range.highest))

    def with_float_scales(self) -> Grid:
        """Fits a scale to each group, for the types that store one as a float.

        The extreme value goes near the lowest code, whatever its sign, since that side has one code more.
        """
        weighted = self.weights * self.values

        def fitted(scale: Tensor) -> _ScaleTrial:
            codes = self.code_range.nearest(self.values, scale)
            products = (weighted * codes).sum(0)
            scale = products * _inverse(codes.square_().mul_(self.weights).sum(0))
            return _ScaleTrial(-scale * products, scale, self.no_minimum)

        shifts = (0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1, 1, 1.4)
        best = _best(fitted(self.extreme / (self.code_range.lowest + shift)) for shift in shifts)
        return Grid(_as_half(best.scale))

    def with_integer_scales(self) -> Grid:
        """Tries the multiples of the block's scale that are near each group's own."""
        wanted = self.extreme / self.code_range.lowest
        # A multiple is a signed byte. The largest group gets 122 rather than 127, so that it too can try larger ones.
        block_scales = _as_half(self._largest_in_block(wanted.abs()) / 122)
        units = self._spread(block_scales)
        nearest = (wanted * _inverse(units)).round()

        def tried(step: int) -> _ScaleTrial:
            multiples = (nearest + step * wanted.sign()).clamp(-128, 127)
            return _ScaleTrial(self._error(units * multiples), multiples, self.no_minimum)

        return Grid(block_scales, _best(map(tried, range(-2, 8))).scale)

    def with_minimums(self) -> Grid:
        """Fits floats to each group, and then tries the integers on both sides of those."""
        wanted = self._fit_scale_and_minimum()
        block_scales = _as_half(self._largest_in_block(wanted.scale) / _TOP_MULTIPLE)
        block_minimums = _as_half(self._largest_in_block(wanted.minimum) / _TOP_MULTIPLE)
        scale_units = self._spread(block_scales)
        minimum_units = self._spread(block_minimums)
        scale_below = (wanted.scale * _inverse(scale_units)).floor()
        minimum_below = (wanted.minimum * _inverse(minimum_units)).floor()

        def tried(scale_step: int, minimum_step: int) -> _ScaleTrial:
            scale = (scale_below + scale_step).clamp(0, _TOP_MULTIPLE)
            minimum = (minimum_below + minimum_step).clamp(0, _TOP_MULTIPLE)
            return _ScaleTrial(self._error(scale_units * scale, minimum_units * minimum), scale, minimum)

        best = _best(tried(scale_step, minimum_step) for scale_step in (0, 1) for minimum_step in (0, 1))
        return Grid(block_scales, best.scale, block_minimums, best.minimum)

    def _fit_scale_and_minimum(self) -> _ScaleTrial:
        """Each trial rounds on a grid that about spans the group, and fits a line from its codes to the values."""
        least = self.least.clamp(max=0)  # a stored minimum can only lower the values
        mean = (self.weights * self.values).sum(0)
        weighted = self.weights * (self.values - mean)

        def fitted(steps: float, margin: float) -> _ScaleTrial:
            """The group spans so many steps of the grid, and its least value lies `margin` steps above code 0."""
            scale = (self.most - least) / steps
            codes = self.code_range.nearest(self.values, scale, margin * scale - least)
            covariance = (weighted * codes).sum(0)
            weighted_codes = self.weights * codes
            mean_code = weighted_codes.sum(0)
            variance = weighted_codes.mul_(codes).sum(0) - mean_code.square()
            scale = torch.where(variance > 1e-3, covariance / variance, scale)
            minimum = (scale * mean_code - mean).clamp(min=0)
            bias = scale * mean_code - minimum - mean
            error = scale * (scale * variance - 2 * covariance) + bias.square()
            return _ScaleTrial(error, scale, minimum)

        spans = [self.code_range.highest + more for more in (0, -0.35, 0.35, -0.7, 0.7)]
        return _best(fitted(steps, margin) for steps in spans for margin in (0, -0.3, 0.3))

    def _error(self, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
        errors = self.code_range.nearest(self.values, scales, minimums).mul_(scales).sub_(self.values)
        if minimums is not None:
            errors -= minimums
        return errors.square_().mul_(self.weights).sum(0)

    def _largest_in_block(self, of_groups: Tensor) -> Tensor:
        return of_groups.view(-1, _K_BLOCK // self.code_range.group).amax(1)

    def _spread(self, of_blocks: Tensor) -> Tensor:
        return of_blocks.repeat_interleave(_K_BLOCK // self.code_range.group)


def _cache_sized(rows: Tensor) -> Sequence[Tensor]:
    """Splits the rows into parts that fit in the processor's cache."""
    parts: Sequence[Tensor] = rows.split(max(1, _VALUES_IN_CACHE // rows.size(1)))
    return parts


def _best(trials: Iterable[_ScaleTrial]) -> _ScaleTrial:
    """For each group, the first of the trials that have the least error."""
    errors, scales, minimums = map(torch.stack, zip(*trials, strict=True))
    error, chosen = errors.min(0, keepdim=True)
    return _ScaleTrial(error[0], scales.gather(0, chosen)[0], minimums.gather(0, chosen)[0])


def _times(of_blocks: Tensor, of_groups: Tensor) -> Tensor:
    return (of_groups.view(*of_blocks.shape, -1) * of_blocks.unsqueeze(-1)).flatten(1)


def _inverse(values: Tensor) -> Tensor:
    """1 / values, but 0 where that is not finite."""
    return values.reciprocal().nan_to_num_(0, 0, 0)


def _as_half(values: Tensor) -> Tensor:
    """The nearest values that float16 can store, as float32."""
    return values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()
