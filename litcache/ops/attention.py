"""Softmax attention in PyTorch. In a mask, True means that a query sees a key."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

_SCORES_AT_ONCE = 2**24


@dataclass(frozen=True)
class AttentionOptions:
    """All that decides attention's weights, beside the queries and keys. Every backend takes this one value."""

    scale: float  # multiplies the scores
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None  # scaled scores go through `soft_cap`, before any bias is added
    sinks: Tensor | None = field(default=None, compare=False)  # for each query head, one more score, with no value

    @property
    def is_plain(self) -> bool:
        """Whether the weights are just the softmax of the scaled scores, which is all that fused operators compute."""
        return self.softcap is None and self.sinks is None


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Bends x smoothly, so that it stays within the cap on either side."""
    return torch.tanh(x / cap) * cap


def share_beside_sinks(log_sums: Tensor, sinks: Tensor) -> Tensor:
    """The share of a query's attention that a sink leaves to the keys, given the log-sum-exp of their scores."""
    return torch.sigmoid(log_sums - sinks)


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """PyTorch's fused attention on [batch, heads, tokens, size], with fewer heads in k and v for grouped queries."""
    grouped = q.size(1) != k.size(1)
    k = k.to(q.dtype)
    v = v.to(q.dtype)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, biases: Tensor | None = None
) -> Tensor:
    """Attention with all the options, on [batch, heads, tokens, size]. The queries belong to the last of the keys.

    A single query sees every key, so those before its window must be left out. `biases` is [query heads, keys].
    """
    if not options.is_plain:
        return _attention_in_blocks(q, k, v, options, biases)
    if q.size(2) == 1 and biases is None:
        return attention(q, k, v, options.scale)
    mask = causal_mask(q.size(2), k.size(2), options.window, q.device)
    if biases is not None:
        mask = torch.where(mask, biases[:, None], -torch.inf).to(q.dtype)
    return attention(q, k, v, options.scale, mask)


def _attention_in_blocks(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, biases: Tensor | None) -> Tensor:
    """Spells attention out, differentiably, for as many queries at a time as keep the scores small."""
    batch, heads, queries, _ = q.shape
    past = k.size(2) - queries
    block = max(1, _SCORES_AT_ONCE // (batch * heads * k.size(2)))
    by_group = (k.size(1), -1)
    outputs = []
    for start in range(0, queries, block):
        count = min(block, queries - start)
        oldest = max(0, past + start + 1 - options.window) if options.window else 0
        seen = slice(oldest, past + start + count)
        grouped = q[:, :, start : start + count].float().unflatten(1, by_group)
        scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped * options.scale, k[:, :, seen].float()).float()
        if options.softcap is not None:
            scores = soft_cap(scores, options.softcap)
        if biases is not None:
            scores = scores + biases[:, None, seen].unflatten(0, by_group)
        scores = scores.masked_fill(~causal_mask(count, scores.size(-1), options.window, q.device), -torch.inf)
        output = torch.einsum("bhgqk,bhkd->bhgqd", scores.softmax(-1), v[:, :, seen].float())
        if options.sinks is not None:
            sinks = options.sinks.view(*by_group, 1, 1)
            output = output * share_beside_sinks(scores.logsumexp(-1, keepdim=True), sinks)
        outputs.append(output.flatten(1, 2))
    return torch.cat(outputs, dim=2).to(q.dtype)


def attention_scores(
    q: Tensor, k: Tensor, options: AttentionOptions, mask: Tensor | None, biases: Tensor | None = None
) -> Tensor:
    """What the softmax is taken of. q is [..., queries, size] and k is [..., keys, size]. It is not differentiable."""
    scores = (q * options.scale) @ k.mT
    if options.softcap is not None:
        scores.div_(options.softcap).tanh_().mul_(options.softcap)
    if biases is not None:
        scores.add_(biases)
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    return scores


def attention_weights(
    q: Tensor, k: Tensor, options: AttentionOptions, mask: Tensor | None, biases: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weights themselves, which the fused operator does not give, and the log-sum-exp of each query's scores.

    A query that sees nothing gets zeros, and minus infinity. Sinks are left out, since callers arrange heads in their
    own ways: see `share_beside_sinks`.
    """
    scores = attention_scores(q, k, options, mask, biases)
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
