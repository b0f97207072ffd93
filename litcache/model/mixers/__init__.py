"""A block's `attn`, which mixes tokens. Each layer type has a mixer, and each kind of mixer a file."""

from litcache.model.mixers.attention import CausalSelfAttention
from litcache.model.mixers.base import Mixer
from litcache.model.mixers.delta import GatedDeltaNet

__all__ = ["MIXERS", "CausalSelfAttention", "GatedDeltaNet", "Mixer"]

# By the names in `Config.layer_types`.
MIXERS: dict[str, type[Mixer]] = {
    "attention": CausalSelfAttention,
    "sliding_attention": CausalSelfAttention,
    "gdn": GatedDeltaNet,
    "kda": GatedDeltaNet,
    "gdn2": GatedDeltaNet,
}
