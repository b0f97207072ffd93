"""Each rank holds a run of blocks, with their caches."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.gpt import GPT
from litcache.model.mixers import Mixer
from litcache.model.recordable import recordable
from litcache.parallel.world import World


class Pipeline(World):
    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.owners = [index * self.count // blocks for index in range(blocks)]

    def after_block(self, index: int, x: Tensor, wanted_by_all: bool) -> Tensor:
        owner = self.owners[index]
        if not wanted_by_all and self.owners[index + 1 : index + 2] == [owner]:
            return x
        return ops.current().call(lambda x: self.sent_to_all(x, owner), [x], x.shape)


@recordable
class Elsewhere(Mixer):
    """In place of another rank's block. Its cache is on the meta device: it takes no memory, but is counted alike."""

    def __init__(self, mixer: Mixer) -> None:
        nn.Module.__init__(self)
        self.layer, self.kv_cache = replace(mixer.layer, device=torch.device("meta")), mixer.kv_cache

    @property
    def attn(self) -> "Elsewhere":
        return self

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


def keep_own_blocks(model: GPT, pipeline: Pipeline) -> None:
    for index, (mixer, owner) in enumerate(zip(model.mixers(), pipeline.owners, strict=True)):
        if owner != pipeline.index:
            model.transformer.h[index] = Elsewhere(mixer).train(model.training)
