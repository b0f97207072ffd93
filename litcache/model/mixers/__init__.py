"""A block's `attn`, which mixes tokens. Each layer type has a mixer, and each kind of mixer a file."""

from litcache.model.mixers.absent import NoMixer
from litcache.model.mixers.attention import CausalSelfAttention
from litcache.model.mixers.base import Mixer
from litcache.model.mixers.convolution import GatedConvolution
from litcache.model.mixers.delta import GatedDeltaNet
from litcache.model.mixers.latent import LatentAttention
from litcache.model.mixers.mamba import AttentionAndMamba2, Mamba2

__all__ = ["MIXERS", "CausalSelfAttention", "GatedDeltaNet", "Mixer"]

# By the names in `Config.layer_types`.
# `SharedKVAttention` has no layer type: block.py chooses it for the blocks in `Config.kv_sources`.
MIXERS: dict[str, type[Mixer]] = {
    "attention": CausalSelfAttention,
    "sliding_attention": CausalSelfAttention,
    "latent_attention": LatentAttention,
    "gdn": GatedDeltaNet,
    "kda": GatedDeltaNet,
    "gdn2": GatedDeltaNet,
    "mamba2": Mamba2,
    "attention_and_mamba2": AttentionAndMamba2,
    "conv": GatedConvolution,
    "mlp": NoMixer,
}
