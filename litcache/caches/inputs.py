"""What a mixer hands over for its tokens to be mixed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.ops.recurrence import AnyGates, with_per_token


class Inputs(NamedTuple):
    """Queries, keys and values, each [..., tokens, heads, size], and the gates of a recurrent layer."""

    q: Tensor
    k: Tensor
    v: Tensor
    gates: AnyGates | None = None
    x: Tensor | None = None  # the mixer's own input, [..., tokens, width], if a policy or compressor reads it

    @classmethod
    def joined(cls, parts: Sequence["Inputs"]) -> "Inputs":
        """The tokens of all, one after another."""
        by_tensor = zip(*(part.per_token() for part in parts), strict=True)
        return parts[0].with_tensors([torch.cat(tensors) for tensors in by_tensor])

    def per_token(self) -> list[Tensor]:
        """The tensors that have a row for each token."""
        tensors = [self.q, self.k, self.v]
        if self.gates is not None:
            tensors += self.gates.per_token
        if self.x is not None:
            tensors.append(self.x)
        return tensors

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Inputs":
        """The same inputs with these in place of `per_token`."""
        q, k, v, *rest = tensors
        gates = None if self.gates is None else with_per_token(self.gates, rest[: len(self.gates.per_token)])
        return Inputs(q, k, v, gates, None if self.x is None else rest[-1])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """The same inputs with the function applied to each of `per_token`."""
        return self.with_tensors([function(tensor) for tensor in self.per_token()])

    def rows(self, start: int, stop: int) -> "Inputs":
        return self.with_tensors([tensor[start:stop] for tensor in self.per_token()])
