"""What a mixer hands over for its tokens to be mixed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from litcache.ops.delta_rule import Gates


class Inputs(NamedTuple):
    """Queries, keys and values, each [..., tokens, heads, size], and the gates of a recurrent layer."""

    q: Tensor
    k: Tensor
    v: Tensor
    gates: Gates | None = None

    def per_token(self) -> list[Tensor]:
        """The tensors that have a row for each token."""
        if self.gates is None:
            return [self.q, self.k, self.v]
        return [self.q, self.k, self.v, *self.gates.per_token]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Inputs":
        """The same inputs with these in place of `per_token`."""
        q, k, v, *gates = tensors
        if self.gates is None:
            return Inputs(q, k, v)
        log_decay, erase, write = gates
        return Inputs(q, k, v, Gates(log_decay, erase, write, self.gates.conv_weight))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """The same inputs with the function applied to each of `per_token`."""
        return self.with_tensors([function(tensor) for tensor in self.per_token()])

    def rows(self, start: int, stop: int) -> "Inputs":
        return self.map(lambda tensor: tensor[start:stop])
