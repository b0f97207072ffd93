"""What stands in a block that mixes no tokens."""

from torch import Tensor

from litcache.model.layers import scaled
from litcache.model.mixers.base import Mixer
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards
from litcache.model.step import Step


@recordable
class NoMixer(Mixer):
    """The `attn` of a block that is only an MLP. It has no weights and no cache."""

    always_pre_norm = True

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """The block skips this. Any other caller gets zeros, which add nothing to the residual stream."""
        return scaled(x, 0.0)

    def shards(self, rank: Rank) -> Shards:
        return Shards()
