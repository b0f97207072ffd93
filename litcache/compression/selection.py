"""From scores to the entries that stay."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from litcache.errors import CacheError, LitCacheError, check_number

Keep = float | Sequence[float]  # the share of entries that stay: one for the model, or one for each layer

ACROSS = ("head", "heads", "layers")

_GUARANTEED = 0.2  # the part of its quota that a head gets before the heads of a layer compete, as in AdaKV


def checked_keep(keep: Keep, layers: int | None = None) -> Keep:
    """The `keep` option as a float or a list of them, for a model with so many `layers` that can be compressed."""
    if isinstance(keep, str) or not isinstance(keep, Sequence):
        return _checked_share(keep)
    shares = [_checked_share(share) for share in keep]
    if layers is not None and len(shares) != layers:
        raise CacheError(f"keep has {len(shares)} shares, but the model has {layers} layers of full attention.")
    return shares


def _checked_share(share: Any) -> float:
    try:
        check_number("keep", share, maximum=1, above=True)
    except LitCacheError as error:
        raise CacheError(f"{error} It is the share of entries that stay, such as 0.3.") from None
    return float(share)


def select_highest(scores: Sequence[Tensor], keep: Keep, across: str) -> list[Tensor]:
    """Masks of the highest scores. With a share for each layer, the layers have nothing left to compete for."""
    if across == "layers" and not isinstance(keep, Sequence):
        return _highest(scores, _quota(torch.cat([layer.flatten() for layer in scores]), keep))
    shares = keep if isinstance(keep, Sequence) else [keep] * len(scores)
    select = _in_each_head if across == "head" else _across_heads
    return [select(layer, share) for layer, share in zip(scores, shares, strict=True)]


def _in_each_head(scores: Tensor, share: float) -> Tensor:
    return torch.cat([_highest([head], _quota(head, share))[0] for head in scores.split(1)])


def _across_heads(scores: Tensor, share: float) -> Tensor:
    heads = scores.split(1)
    quotas = [_quota(head, share) for head in heads]
    minimums = [max(1, int(quota * _GUARANTEED)) for quota in quotas]
    guaranteed = torch.cat([_highest([head], count)[0] for head, count in zip(heads, minimums, strict=True)])
    (won,) = _highest([scores.masked_fill(guaranteed, -math.inf)], sum(quotas) - int(guaranteed.sum()))
    return guaranteed | won


def _quota(scores: Tensor, share: float) -> int:
    """That share of the entries, rounded down, and at least one."""
    entries = int((scores > -math.inf).sum())
    return max(1, math.floor(entries * share + 1e-6))  # 0.29 of 100 is 29, though the product is just below


def _highest(layers: Sequence[Tensor], count: int) -> list[Tensor]:
    """Masks of the highest scores among all these [heads, entries]. Of equal ones, those nearest their head's end."""
    scores = torch.cat([layer.flatten() for layer in layers])
    places = [torch.arange(-layer.size(1), 0, device=scores.device).repeat(len(layer)) for layer in layers]
    oldest_first = torch.cat(places).argsort(stable=True)
    lowest_first = oldest_first[scores[oldest_first].argsort(stable=True)]
    mask = torch.zeros_like(scores, dtype=torch.bool)
    mask[lowest_first[max(0, len(scores) - count) :]] = True
    mask &= scores > -math.inf
    parts = mask.split([layer.numel() for layer in layers])
    return [part.view(layer.shape) for part, layer in zip(parts, layers, strict=True)]
