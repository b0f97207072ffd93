"""The basis in which a layer's keys are quantised, if the Hadamard transform alone would lose too much."""

from typing import NamedTuple

import torch
from torch import Tensor

from litcache import ops


class KeyBasis(NamedTuple):
    """For each KV head, a centre to take from its keys, and a matrix for them and another for their queries.

    Each matrix is the other's inverse, transposed. So all of a query's scores move by one amount, its product with
    the centre, which a softmax ignores. Whatever reads a score for itself, as a soft cap would, cannot use a centre.
    """

    centres: Tensor  # [heads, size]
    for_keys: Tensor  # [heads, size, size]
    for_queries: Tensor  # [heads, size, size]

    @classmethod
    def of(cls, centres: Tensor, for_keys: Tensor, device: torch.device) -> "KeyBasis":
        """Completes a basis from what it does to keys."""
        for_queries = torch.linalg.inv(for_keys.cpu().double()).mT
        return cls(*(x.float().contiguous().to(device) for x in (centres, for_keys, for_queries)))

    @classmethod
    def plain(cls, heads: int, size: int, device: torch.device) -> "KeyBasis":
        """The Hadamard transform alone, which is what a layer with no basis of its own uses."""
        hadamard = ops.REFERENCE.hadamard(torch.eye(size, dtype=torch.float32, device=device)).repeat(heads, 1, 1)
        return cls(hadamard.new_zeros(heads, size), hadamard, hadamard)

    # All of these take and give [tokens, heads, size].

    def stored_keys(self, operators: ops.Operators, k: Tensor) -> Tensor:
        return operators.transform_heads(k, self.for_keys, self.centres)

    def stored_queries(self, operators: ops.Operators, q: Tensor) -> Tensor:
        return operators.transform_heads(q, self.for_queries)

    def given_keys(self, stored: Tensor) -> Tensor:
        return ops.REFERENCE.transform_heads(stored, self.for_queries.mT) + self.centres

    def given_queries(self, stored: Tensor) -> Tensor:
        return ops.REFERENCE.transform_heads(stored, self.for_keys.mT)
