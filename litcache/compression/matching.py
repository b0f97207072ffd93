"""Attention Matching: biases and values with which the entries that stay stand in for those that go.

Both are least-squares fits on reference queries. The biases keep the attention that the span draws as a whole, so that
it still competes fairly with later tokens. The values then keep its output.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.caches.entries import Entries
from litcache.compression.probes import in_span
from litcache.ops.attention import attention_scores

_MAX_BIAS = 3.0
_MASS_ITERATIONS = 30
_NEGLIGIBLE_WEIGHT = 1e-12  # products of smaller ones would be subnormal, which is very slow
_RIDGE = 1e-2  # pulls the values towards what they were, in proportion to the attention that an average entry gets


def match_attention(entries: Entries, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The values and biases of all entries, refitted for those that are `kept` within the span."""
    values = entries.values.clone()
    biases = entries.biases.clone()
    for head, whole_span in enumerate(in_span(entries)):
        staying = whole_span & kept[head]
        if not staying.any() or torch.equal(whole_span, staying):
            continue
        weights = _weights(entries, head, whole_span, biases)
        outputs = weights @ values[head, whole_span]

        gains = _fit_gains(weights[:, staying[whole_span]])
        biases[head, staying] += gains.log()
        # The softmax is taken again: beside the entries that go, the weights of those that stay may have rounded to 0.
        new_weights = _weights(entries, head, staying, biases)
        values[head, staying] = _fit_values(new_weights, outputs, values[head, staying])
    return values, biases


def _weights(entries: Entries, head: int, among: Tensor, biases: Tensor) -> Tensor:
    """[reference queries, entries], from a softmax over just these entries of one head."""
    queries = entries.queries[head].flatten(0, 1)
    options = entries.layer.attention_options
    weights = attention_scores(queries, entries.keys[head, among], options, None, biases[head, among]).softmax(-1)
    return F.threshold(weights, _NEGLIGIBLE_WEIGHT, 0, inplace=True)


def _fit_gains(weights: Tensor) -> Tensor:
    """Positive factors for the columns, with which each query's weights add up to 1 again, as nearly as they can.

    It is non-negative least squares, by multiplicative updates.
    """
    limit = math.exp(_MAX_BIAS)
    targets = weights.sum(0)
    gram = weights.T @ weights
    gains = torch.ones_like(targets)
    for _ in range(_MASS_ITERATIONS):
        reached = gram @ gains
        gains = torch.where(reached > 0, gains * targets / reached, gains).clamp(1 / limit, limit)
    return gains


def _fit_values(weights: Tensor, outputs: Tensor, values: Tensor) -> Tensor:
    """Values near the present ones with which these weights give those outputs."""
    gram = weights.T @ weights
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    change: Tensor = torch.linalg.solve(gram, weights.T @ (outputs - weights @ values))
    return values + change
