"""What attention and the recurrent layers have in common."""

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
        return qkv_widths(self.layer)

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[..., channels] -> [..., heads, size]."""
        key_shape = (-1, self.layer.key_size)
        value_shape = (-1, self.layer.value_size)
        return q.unflatten(-1, key_shape), k.unflatten(-1, key_shape), v.unflatten(-1, value_shape)

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        return super().lora_roles() | {"qkv": qkv_roles(self.layer)}


def qkv_widths(layer: LayerSpec) -> list[int]:
    """The channels of q, of k and of v."""
    return [layer.query_heads * layer.key_size, layer.key_heads * layer.key_size, layer.value_heads * layer.value_size]


def qkv_rows(layer: LayerSpec, query_heads: range, key_heads: range, value_heads: range) -> list[range]:
    """The rows of `qkv` that give these heads."""
    query_width, key_width, _ = qkv_widths(layer)
    return [
        channels(query_heads, layer.key_size),
        channels(key_heads, layer.key_size, offset=query_width),
        channels(value_heads, layer.value_size, offset=query_width + key_width),
    ]


def qkv_roles(layer: LayerSpec) -> list[LoRARole]:
    """Which rows of `qkv` LoRA counts as queries, as keys and as values."""
    queries, keys, values = qkv_rows(layer, range(layer.query_heads), range(layer.key_heads), range(layer.value_heads))
    return [LoRARole("query", queries), LoRARole("key", keys), LoRARole("value", values)]


def with_heads(layer: LayerSpec, shard: HeadShard) -> LayerSpec:
    """The cache slot of a rank that has these heads."""
    return replace(
        layer,
        query_heads=len(shard.query_heads),
        key_heads=len(shard.key_heads),
        value_heads=len(shard.value_heads),
        shard=shard,
    )
