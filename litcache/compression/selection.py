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
        return _across_layers(scores, keep)
    shares = keep if isinstance(keep, Sequence) else [keep] * len(scores)
    select = _in_each_head if across == "head" else _across_heads
    return [select(layer, share) for layer, share in zip(scores, shares, strict=True)]


def _in_each_head(scores: Tensor, share: float) -> Tensor:
    return torch.stack([_highest(head, _quota(head, share)) for head in scores])


def _across_heads(scores: Tensor, share: float) -> Tensor:
    quotas = [_quota(head, share) for head in scores]
    guaranteed = [_highest(head, max(1, int(quota * _GUARANTEED))) for head, quota in zip(scores, quotas, strict=True)]
    raised = scores.masked_fill(torch.stack(guaranteed), math.inf)
    return _highest(raised.flatten(), sum(quotas)).view(scores.shape)


def _across_layers(scores: Sequence[Tensor], share: float) -> list[Tensor]:
    everything = torch.cat([layer.flatten() for layer in scores])
    masks = _highest(everything, _quota(everything, share)).split([layer.numel() for layer in scores])
    return [mask.view(layer.shape) for mask, layer in zip(masks, scores, strict=True)]


def _quota(scores: Tensor, share: float) -> int:
    """That share of the entries, rounded down, and at least one."""
    entries = int((scores > -math.inf).sum())
    return max(1, math.floor(entries * share + 1e-6))  # 0.29 of 100 is 29, though the product is just below


def _highest(scores: Tensor, count: int) -> Tensor:
    """A mask of the highest of a vector's scores; of equal ones, the later."""
    mask = torch.zeros_like(scores, dtype=torch.bool)
    mask[scores.argsort(stable=True)[-count:]] = True
    return mask & (scores > -math.inf)
