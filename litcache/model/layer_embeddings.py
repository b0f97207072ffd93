"""Per-layer embeddings: each block gets a small vector of its own for every token."""

from torch import Tensor, nn

from litcache import ops
from litcache.errors import LitCacheError
from litcache.model.config import Config
from litcache.model.layers import Embedding, Linear, Norm, scaled
from litcache.model.recordable import recordable


@recordable
class LayerEmbeddings(nn.Module):
    """Makes the vectors of all blocks, side by side, from a table and from the token's ordinary embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size = config.layer_embedding_size
        self.table = Embedding(config.vocab_size, config.n_layer * self.size)
        self.proj = Linear(config.n_embd, config.n_layer * self.size, bias=False)
        self.norm = Norm.of(config, self.size)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        looked_up = scaled(self.table(tokens), self.size**0.5)
        projected = scaled(self.proj(x), x.size(-1) ** -0.5)
        return scaled(ops.current().add(looked_up, self.norm(projected)), 0.5**0.5)


@recordable
class LayerInput(nn.Module):
    """What a block adds to the residual stream from its own vector: a gated MLP, whose gate reads the stream."""

    def __init__(self, config: Config, block_idx: int) -> None:
        super().__init__()
        size = config.layer_embedding_size
        self.own_features = slice(block_idx * size, (block_idx + 1) * size)
        self.activation = config.mlp_activation
        self.fc = Linear(config.n_embd, size, bias=False)
        self.proj = Linear(size, config.n_embd, bias=False)
        self.norm = Norm.of(config, config.n_embd)

    def forward(self, x: Tensor, embeddings: Tensor | None) -> Tensor:
        if embeddings is None:
            raise LitCacheError("A block with per-layer embeddings cannot run alone. Call the whole model.")
        hidden = ops.current().activate(self.fc(x), self.activation, times=embeddings[..., self.own_features])
        output: Tensor = self.norm(self.proj(hidden))
        return output
