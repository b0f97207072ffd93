"""What attention and the delta rule have in common."""

from dataclasses import replace

from torch import Tensor

from litcache.caches.base import LayerSpec
from litcache.caches.shard import HeadShard
from litcache.model.layers import Linear
from litcache.model.mixers.base import LoRARole, Mixer
from litcache.model.sharding import channels


class QKVMixer(Mixer):
    """A mixer with one cache slot, and one projection `qkv` to all queries, then all keys, then all values."""

    qkv: Linear

    @property
    def layer(self) -> LayerSpec:
        return self.caches[0]

    @property
    def widths(self) -> list[int]:
        """The channels of q, of k and of v."""
        layer = self.layer
        return [
            layer.query_heads * layer.key_size,
            layer.key_heads * layer.key_size,
            layer.value_heads * layer.value_size,
        ]

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[..., channels] -> [..., heads, size]."""
        key_shape = (-1, self.layer.key_size)
        value_shape = (-1, self.layer.value_size)
        return q.unflatten(-1, key_shape), k.unflatten(-1, key_shape), v.unflatten(-1, value_shape)

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        layer = self.layer
        queries, keys, values = self.qkv_rows(*map(range, (layer.query_heads, layer.key_heads, layer.value_heads)))
        roles = [LoRARole("query", queries), LoRARole("key", keys), LoRARole("value", values)]
        return super().lora_roles() | {"qkv": roles}

    def qkv_rows(self, query_heads: range, key_heads: range, value_heads: range) -> list[range]:
        """The rows of `qkv` that give these heads."""
        query_width, key_width, _ = self.widths
        return [
            channels(query_heads, self.layer.key_size),
            channels(key_heads, self.layer.key_size, offset=query_width),
            channels(value_heads, self.layer.value_size, offset=query_width + key_width),
        ]

    def layer_of(self, shard: HeadShard) -> LayerSpec:
        """The cache slot of a rank that has these heads."""
        return replace(
            self.layer,
            query_heads=len(shard.query_heads),
            key_heads=len(shard.key_heads),
            value_heads=len(shard.value_heads),
            shard=shard,
        )
