"""What describes a mixture of experts to every backend, and its routing in PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from litcache.ops.packed import Weight


class Routing(NamedTuple):
    """How the router's scores choose each token's experts, and their shares.

    A softmax over only the chosen scores is the same as one over all that is renormalised.
    """

    top_k: int
    renormalize: bool = True  # divide the shares by their sum plus `eps`
    eps: float = 0.0
    sigmoid: bool = False  # of each score alone, in place of a softmax
    scale: float = 1.0  # multiplies all shares
    groups: int = 1  # of adjacent experts; each is ranked by the sum of its two best
    top_groups: int = 1  # a token's experts come from this many
    selection_bias: Tensor | None = None  # [experts]: counts in the choice, but not in the shares
    expert_scales: Tensor | None = None  # [experts]: multiplies the share of each


class Projection(NamedTuple):
    """One linear layer of every expert, stacked by rows."""

    weight: Weight
    bias: Tensor | None = None


class ClampedSwiGLU(NamedTuple):
    """gpt-oss's activation: the settings of `Operators.clamped_swiglu`."""

    limit: float
    alpha: float


class Experts(NamedTuple):
    """MLPs that compute down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))."""

    gate: Projection | None
    up: Projection
    down: Projection
    activation: str | ClampedSwiGLU


def route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """From [tokens, experts] to the float32 shares and the indices of the chosen experts, both [tokens, top_k]."""
    odds = scores.float().sigmoid() if routing.sigmoid else scores.float().softmax(-1)
    merits = odds.detach()
    if routing.selection_bias is not None:
        merits = merits + routing.selection_bias.detach()
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(-1, (routing.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(routing.top_groups).indices
        is_closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
        merits = grouped.masked_fill(is_closed.unsqueeze(-1), -torch.inf).flatten(-2)
    chosen = merits.topk(routing.top_k).indices

    shares = odds.gather(-1, chosen)
    if routing.renormalize:
        shares = shares / (shares.sum(-1, keepdim=True) + routing.eps)
    if routing.scale != 1:
        shares = shares * routing.scale
    if routing.expert_scales is not None:
        shares = shares * routing.expert_scales[chosen]
    if routing.selection_bias is not None and torch.is_grad_enabled():
        shares = shares + 0 * routing.selection_bias[chosen]  # it does not learn, but DDP waits for every gradient
    return shares, chosen
