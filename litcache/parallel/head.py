"""The head under tensor parallelism: each rank computes the logits of a run of the vocabulary, and all get all."""

import math

import torch.nn.functional as F
from torch import Tensor

from litcache import ops
from litcache.collectives import Ranks
from litcache.model.layers import Linear
from litcache.model.recordable import is_foreign, needs_python, recordable


@recordable
class ShardedHead(Linear):
    """A head that has only this rank's rows. Its output is whole, also for a hook or a caller."""

    ranks: Ranks
    vocab_size: int

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().call(self._joined, [super().forward(x)], (*x.shape[:-1], self.vocab_size))

    def _joined(self, own: Tensor) -> Tensor:
        missing = math.ceil(self.vocab_size / self.ranks.count) - self.out_features
        if missing:  # the last rank may have fewer rows, but all must send as many
            own = F.pad(own, (0, missing))
        return self.ranks.concatenated(own)[..., : self.vocab_size]


def own_rows(head: Linear, ranks: Ranks) -> range | None:
    """This rank's rows. None if the head stays whole, since it has a user's code in it or too few rows."""
    if is_foreign(head) or type(head) is not Linear or any(map(needs_python, head.children())):
        return None
    rows = range(head.out_features)
    size = math.ceil(len(rows) / ranks.count)
    last_start = size * (ranks.count - 1)
    return rows[size * ranks.index :][:size] if last_start < len(rows) else None
