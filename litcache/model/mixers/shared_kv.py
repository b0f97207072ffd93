"""Attention over the cache of an earlier block, as in the last layers of Gemma 4."""

from dataclasses import replace

from torch import Tensor, nn

from litcache import ops
from litcache.caches.base import KVCache
from litcache.model.config import Config
from litcache.model.layers import Linear, Norm
from litcache.model.mixers.attention import attention_slot
from litcache.model.mixers.base import LoRARole, Mixer
from litcache.model.recordable import recordable
from litcache.model.sharding import Rank, Shards, channels
from litcache.model.step import Step


@recordable
class SharedKVAttention(Mixer):
    """Attention that has queries of its own, but no keys, values or cache slot.

    Attributes:
        source: The slot that it reads.
    """

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__(config, block_idx, kv_cache)
        self.source = attention_slot(config, config.kv_sources[block_idx])
        self.rope = "local" if self.source.window else "global"
        width = self.source.query_heads * self.source.key_size
        self.query = Linear(config.n_embd, width, config.attn_bias)
        self.norm_q = Norm.of(config, self.source.key_size) if config.norm_qk else nn.Identity()
        self.proj = Linear(width, config.n_embd, config.attn_proj_bias)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        size = self.source.key_size
        q = self.norm_q(self.query(x))
        if step.rotation is not None:
            q = ops.current().rope(q, step.rotation, size)
        y = step.attend_again(q.unflatten(-1, (-1, size)), self.source)
        output: Tensor = self.sum_over_ranks(self.proj(y.flatten(-2)))
        return output

    def shards(self, rank: Rank) -> Shards:
        query_heads = rank.heads(self.source.query_heads)
        kv_heads = len(rank.heads(self.source.key_heads, may_share=True))
        source = replace(self.source, query_heads=len(query_heads), key_heads=kv_heads, value_heads=kv_heads)
        queries = channels(query_heads, source.key_size)
        return Shards(outputs={"query": [queries]}, inputs={"proj": queries}, attributes={"source": source})

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        return super().lora_roles() | {"query": [LoRARole("query", range(self.query.out_features))]}
