"""Softmax attention in PyTorch. In a mask, True means that a query sees a key."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """All that decides attention's weights, beside the queries and keys. Every backend takes this one value."""

    scale: float  # multiplies the scores
    window: int | None = None  # a token sees this many, itself included


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """PyTorch's fused attention on [batch, heads, tokens, size], with fewer heads in k and v for grouped queries."""
    grouped = q.size(1) != k.size(1)
    k = k.to(q.dtype)
    v = v.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def attention_weights(
    q: Tensor, k: Tensor, options: AttentionOptions, mask: Tensor | None, biases: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weights themselves, which the fused operator does not give, and the log-sum-exp of each query's scores.

    q is [..., queries, size] and k is [..., keys, size]. A query that sees nothing gets zeros, and minus infinity.
    It works in place, and so is not differentiable.
    """
    scores = (q * options.scale) @ k.mT
    if biases is not None:
        scores.add_(biases)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if scores.size(-1) == 0:
        return scores, scores.logsumexp(-1, keepdim=True)
    peaks = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    exponentials = scores.sub_(peaks).exp_()
    sums = exponentials.sum(-1, keepdim=True)
    return exponentials.div_(sums.clamp(min=1)), peaks + sums.log()


def causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, when the queries belong to the last of the keys."""
    distance = torch.arange(keys - queries, keys, device=device)[:, None] - torch.arange(keys, device=device)
    if window is None:
        return distance >= 0
    return (distance >= 0) & (distance < window)
