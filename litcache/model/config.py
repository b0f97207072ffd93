"""The shape and arithmetic of a model.

A new layer type puts its name in `LAYER_TYPES` and its mixer in `mixers.MIXERS`. Its sizes are a new group of fields in
`Config`, with defaults. Those that follow from other fields are filled in by `_derive_sizes`, and only for a model that
has such a layer: the fingerprint in saved caches covers every field that is off its default.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from litcache.errors import LitCacheError, check_choice, check_integer, check_number, suggestion
from litcache.files import as_path, read_yaml_mapping
from litcache.model.multipliers import checked_multipliers
from litcache.model.rope import check_scaling

ATTENTION_TYPES = ("attention", "sliding_attention", "latent_attention")
DELTA_TYPES = ("gdn", "kda", "gdn2")  # Gated DeltaNet, Kimi Delta Attention and Gated DeltaNet 2
MAMBA_TYPES = ("mamba2", "attention_and_mamba2")
LAYER_TYPES = (*ATTENTION_TYPES, *DELTA_TYPES, *MAMBA_TYPES, "conv", "mlp")  # "mlp" mixes no tokens

# Settings of ordinary attention, which latent attention would ignore.
_NOT_WITH_LATENTS = (
    "rotary_percentage",
    "norm_qk",
    "attn_output_gate",
    "query_growth",
    "attention_logit_softcapping",
    "attention_sinks",
    "global_head_size",
    "kv_shared_layers",
)

_MAX_LAYERS = 1024
_MAX_SIZE = 2**24
_MAX_EXPERTS = 4096

_PACKAGE = Path(__file__).parents[1]
_PRESET_FOLDERS = (_PACKAGE / "config_hub/models", _PACKAGE.parent / "config_hub/models")  # installed, or a checkout


@dataclass(kw_only=True)
class Config:
    """All that defines a model but its weights.

    Names follow LitGPT's where it has them. A size left at 0 is derived from the others.
    """

    name: str = ""
    block_size: int = 4096  # the longest context, in tokens
    vocab_size: int = 32000
    n_layer: int = 16
    n_embd: int = 1024  # the width of the residual stream
    layer_types: Sequence[str] = ("attention",)  # a pattern, repeated over the layers
    tie_embeddings: bool = False  # the head shares the embedding's weight
    scale_embeddings: bool = False  # by the square root of n_embd
    parallel_residual: bool = False  # the MLP reads the block's input, without the mixer's output
    single_part_blocks: bool = False  # only layers of the type "mlp" have an MLP
    multipliers: dict[str, float] | None = None  # constant factors, by the names in multipliers.py; 1 if left out

    # Norms
    norm_class_name: str = "RMSNorm"  # or "LayerNorm"
    norm_eps: float = 1e-5
    norm_unit_offset: bool = False  # multiply by 1 + weight
    norm_placement: str = "pre"  # or "post", or "both", in attention blocks; the others are always "pre"

    # Attention layers
    n_head: int = 16  # query heads
    n_query_groups: int = 0  # KV heads; n_head if 0
    head_size: int = 0  # n_embd // n_head if 0
    attn_bias: bool = False  # in the projections to queries, keys, values and the gate
    attn_proj_bias: bool = False  # in the output projection
    attn_output_gate: bool = False  # a sigmoid gate on the heads' outputs
    attention_scores_scalar: float | None = None  # scores are divided by its square root; head_size if None
    norm_qk: str | None = None  # normalise queries and keys over each "head", or over "all" heads
    sliding_window_size: int | None = None  # tokens that a sliding layer sees, the current one included

    # Latent attention layers, in which head_size is that of a query
    latent_size: int = 0  # of the vector from which all of a token's keys and values are made
    latent_rotary_size: int = 0  # of the end of each key, which all heads share; only that is rotated
    latent_value_size: int = 0  # of a head
    latent_query_rank: int = 0  # queries are made from a vector of this size; 0: from the input
    latent_rope_interleaved: bool = False  # RoPE's pairs are adjacent
    latent_norm_eps: float = 1e-6

    # Positions
    rope_base: float | None = 10000.0  # None: no RoPE
    rotary_percentage: float = 1.0  # the share of each head that is rotated, from 0 to 1
    rope_scaling: dict[str, Any] | None = None  # a "rope_type" and its settings, as in transformers
    rope_local_base: float | None = None  # if set, sliding layers use it and rope_local_scaling
    rope_local_scaling: dict[str, Any] | None = None
    nope_layers: Sequence[int] = ()  # the blocks that have no RoPE, in a model that has it
    query_growth: float = 0.0  # queries are multiplied by 1 + this * log(1 + position // query_growth_interval)
    query_growth_interval: int = 1
    learned_positions: bool = False  # add an embedding of each position to that of its token

    # Delta-rule layers
    delta_key_heads: int = 0  # for queries too; n_head if 0
    delta_value_heads: int = 0  # delta_key_heads if 0
    delta_key_size: int = 0  # of a head; head_size if 0
    delta_value_size: int = 0  # of a head; delta_key_size if 0
    delta_conv_size: int = 4  # taps of the short convolution
    delta_negative_eigenvalues: bool = False  # the erase gate goes up to 2 instead of 1
    delta_output_gate: str | None = None  # "silu" or "sigmoid"; if None, sigmoid for KDA and otherwise silu
    delta_gate_bias: bool = True  # in the low-rank output gate of KDA and GDN2
    delta_norm_eps: float | None = None  # of the output's norm; norm_eps if None

    # Mamba-2 layers
    mamba_heads: int = 0  # 2 * n_head if 0
    mamba_head_size: int = 0  # 2 * n_embd // mamba_heads if 0
    mamba_groups: int = 1  # of adjacent heads that share B, C and a norm
    mamba_state_size: int = 128
    mamba_conv_size: int = 4  # taps of the short convolution
    mamba_conv_bias: bool = True
    mamba_bias: bool = False  # in the input projection; Granite's and Falcon-H1's files call this mamba_proj_bias
    mamba_proj_bias: bool = False  # in the output projection only, unlike the key of that name in those files
    mamba_norm: str | None = "after_gate"  # or "before_gate", or None

    # Gated convolutions
    conv_size: int = 3  # taps
    conv_bias: bool = False  # in the convolution and in both projections

    # MLPs and mixtures of experts
    intermediate_size: int = 0  # the hidden width of a dense MLP; 4 * n_embd if 0
    mlp_gated: bool = True  # the activation multiplies a second projection, as in SwiGLU
    mlp_activation: str = "silu"  # or "gelu", "gelu_tanh" or "relu2"
    mlp_bias: bool = False
    n_expert: int = 0  # 0: every MLP is dense
    n_expert_per_token: int = 0
    moe_intermediate_size: int = 0  # the hidden width of each expert
    shared_expert_size: int = 0  # the hidden width of an expert that every token goes through; 0: none
    moe_renormalize: bool = True  # the shares of a token's chosen experts sum to 1
    dense_mlp_layers: Sequence[int] = ()  # the blocks that have a dense MLP, in a model with experts
    shared_expert_gate: bool = True  # a sigmoid gate on the shared expert's output
    moe_router: str = "softmax"  # or "sigmoid": what turns the router's scores into shares
    moe_router_bias: bool = False  # in the router's projection
    moe_selection_bias: bool = False  # a number for each expert that counts in the choice, but not in its share
    moe_groups: int = 1  # of adjacent experts
    moe_groups_per_token: int = 1  # a token's experts come from this many groups
    moe_renormalize_eps: float = 1e-20  # is added to the sum that divides the shares
    moe_scale: float = 1.0  # multiplies all shares
    moe_expert_scales: bool = False  # a learned factor on each expert's share
    moe_gated: bool = True  # as mlp_gated, for the experts and the shared one
    moe_bias: bool = False  # in the experts' projections
    moe_latent_size: int = 0  # the experts work at this width, between two projections; 0: at n_embd
    moe_swiglu_limit: float | None = None  # if set, the experts' activation is gpt-oss's clamped SwiGLU
    moe_swiglu_alpha: float = 1.702  # its slope

    # Soft caps, which turn x into cap * tanh(x / cap), and sinks
    attention_logit_softcapping: float | None = None  # of the scaled scores
    final_logit_softcapping: float | None = None
    attention_sinks: bool = False  # each head learns one more score, which takes attention but has no value

    # Layers that differ in size, or share caches
    global_head_size: int = 0  # of the layers of the type "attention"; head_size if 0, which also sets their scale
    global_query_groups: int = 0  # their KV heads; n_query_groups if 0
    global_values_from_keys: bool = False  # their values are their keys, before the norm and RoPE
    norm_v: bool = False  # normalise values over each head, with no weight
    kv_shared_layers: int = 0  # the last so many blocks read the cache of the last block of their type before those
    kv_shared_double_mlp: bool = False  # their dense MLP is twice as wide

    # Further parts of a block
    layer_embedding_size: int = 0  # each block also takes an embedding of the token, this wide
    block_scales: bool = False  # a learned number multiplies each block's output
    moe_beside_mlp: bool = False  # the experts are added to the dense MLP, each with norms of its own

    def __post_init__(self) -> None:
        for field in fields(self):
            setattr(self, field.name, _as_python(getattr(self, field.name)))
        self._check_numbers_and_flags()
        if isinstance(self.layer_types, str):
            self.layer_types = [name.strip() for name in self.layer_types.split(",")]
        self._check_lists_and_choices()

        pattern = self.layer_types
        self.layer_types = tuple(pattern[index % len(pattern)] for index in range(self.n_layer))
        self.dense_mlp_layers = tuple(self.dense_mlp_layers)
        self.nope_layers = tuple(self.nope_layers)
        self.multipliers = checked_multipliers(self.multipliers)
        self._derive_sizes()
        self._check_together()
        self._check_multipliers_apply()

    @classmethod
    def from_name(cls, name: str, **overrides: Any) -> "Config":
        """One of the models in config_hub/models."""
        known = presets()
        if name not in known:
            raise LitCacheError(f"There is no config named {name!r}. The names are: {', '.join(known)}.")
        return cls.from_file(known[name], **overrides)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> "Config":
        """A YAML file of this class's fields."""
        values = read_yaml_mapping(as_path(path)) | overrides
        if not values:
            raise LitCacheError(f"{path} has no settings. Check the path.")
        return cls.from_mapping({"name": as_path(path).stem} | values, str(path))

    @classmethod
    def from_mapping(cls, values: dict[str, Any], source: str) -> "Config":
        """A config from a dict of its fields. Errors name the `source` that the dict came from."""
        names = [field.name for field in fields(cls)]
        for key in values:
            if key not in names:
                raise LitCacheError(f"{source} has the unknown setting {key!r}.{suggestion(key, names)}")
        try:
            return cls(**values)
        except LitCacheError as error:
            raise LitCacheError(f"{source}: {error}") from error

    @property
    def rope_n_elem(self) -> int:
        """How many dimensions of each head are rotated."""
        if self.rope_base is None:
            return 0
        return self.latent_rotary_size or int(self.head_size * self.rotary_percentage)

    @property
    def attention_scale(self) -> float:
        """What the scores are multiplied by, until someone sets `mha.scale`."""
        return float((self.attention_scores_scalar or self.head_size) ** -0.5)

    def attention_sizes(self, block_idx: int) -> tuple[int, int]:
        """The KV heads of a block's attention, and the size of a head."""
        if self.layer_types[block_idx] != "attention":
            return self.n_query_groups, self.head_size
        return self.global_query_groups or self.n_query_groups, self.global_head_size or self.head_size

    def has_values_from_keys(self, block_idx: int) -> bool:
        """Whether a block's attention projects no values, and takes its keys for them."""
        return self.global_values_from_keys and self.layer_types[block_idx] == "attention"

    @property
    def global_rope_n_elem(self) -> int:
        """`rope_n_elem` for the layers that have `global_head_size`."""
        if self.rope_base is None or not self.global_head_size:
            return self.rope_n_elem
        return int(self.global_head_size * self.rotary_percentage)

    @property
    def kv_sources(self) -> dict[int, int]:
        """For each block that has no cache of its own, the block whose cache it reads."""
        if not self.kv_shared_layers:
            return {}
        first = self.n_layer - self.kv_shared_layers
        last_of_type = {layer_type: index for index, layer_type in enumerate(self.layer_types[:first])}
        return {index: last_of_type[self.layer_types[index]] for index in range(first, self.n_layer)}

    def multiplier(self, name: str) -> float:
        """One of `multipliers`, or 1."""
        return self.multipliers.get(name, 1.0) if self.multipliers else 1.0

    def _derive_sizes(self) -> None:
        """Fills in the sizes that were left at 0."""
        self.n_query_groups = self.n_query_groups or self.n_head
        self.head_size = self.head_size or self.n_embd // self.n_head
        self.intermediate_size = self.intermediate_size or 4 * self.n_embd
        if set(self.layer_types) & set(DELTA_TYPES):
            self.delta_key_heads = self.delta_key_heads or self.n_head
            self.delta_value_heads = self.delta_value_heads or self.delta_key_heads
            self.delta_key_size = self.delta_key_size or self.head_size
            self.delta_value_size = self.delta_value_size or self.delta_key_size
        if set(self.layer_types) & set(MAMBA_TYPES):
            self.mamba_heads = self.mamba_heads or 2 * self.n_head
            self.mamba_head_size = self.mamba_head_size or max(1, 2 * self.n_embd // self.mamba_heads)

    def _check_numbers_and_flags(self) -> None:
        """Checks each field by its annotation, which covers new fields too, and then those with narrower bounds."""
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                minimum = 0 if field.default == 0 else 1
                check_integer(field.name, value, minimum, maximum=_MAX_SIZE)
            elif field.type is bool and not isinstance(value, bool):
                raise LitCacheError(f"{field.name} must be true or false, not {value!r}.")
            elif field.type is float or (field.type == float | None and value is not None):
                check_number(field.name, value)
        check_integer("n_layer", self.n_layer, maximum=_MAX_LAYERS)
        check_integer("n_expert", self.n_expert, minimum=0, maximum=_MAX_EXPERTS)
        check_number("rotary_percentage", self.rotary_percentage, maximum=1)
        caps = ("attention_logit_softcapping", "final_logit_softcapping")
        for name in ("rope_base", "rope_local_base", "attention_scores_scalar", *caps):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), above=True)

    def _check_lists_and_choices(self) -> None:
        if not isinstance(self.layer_types, list | tuple) or not self.layer_types:
            raise LitCacheError(f"layer_types must be a list such as ['gdn', 'attention'], not {self.layer_types!r}.")
        for layer_type in self.layer_types:
            check_choice("Each of layer_types", layer_type, LAYER_TYPES)
        for name in ("dense_mlp_layers", "nope_layers"):
            if not isinstance(getattr(self, name), list | tuple):
                raise LitCacheError(f"{name} must be a list of block indices, not {getattr(self, name)!r}.")
        for index in self.nope_layers:
            check_integer("Each of nope_layers", index, minimum=0, maximum=self.n_layer - 1)
        for index in self.dense_mlp_layers:  # they may go past the last block, in a model that has been cut short
            check_integer("Each of dense_mlp_layers", index, minimum=0)
        check_choice("moe_router", self.moe_router, ("softmax", "sigmoid"))
        check_choice("norm_class_name", self.norm_class_name, ("RMSNorm", "LayerNorm"))
        check_choice("norm_placement", self.norm_placement, ("pre", "post", "both"))
        check_choice("norm_qk", self.norm_qk, (None, "head", "all"))
        check_choice("mlp_activation", self.mlp_activation, ("silu", "gelu", "gelu_tanh", "relu2"))
        check_choice("mamba_norm", self.mamba_norm, (None, "after_gate", "before_gate"))
        check_choice("delta_output_gate", self.delta_output_gate, (None, "silu", "sigmoid"))

    def _check_together(self) -> None:
        """Checks what depends on several fields, once the sizes have been derived."""
        check_integer("head_size", self.head_size)
        self._check_multiple("n_head", of="n_query_groups")
        self._check_multiple("delta_value_heads", of="delta_key_heads")
        self._check_multiple("mamba_heads", of="mamba_groups")
        self._check_multiple("n_head", of="global_query_groups")
        self._check_latent()
        self._check_rope()
        if self.kv_shared_layers:
            self._check_sharing()
        if "sliding_attention" in self.layer_types:
            check_integer("sliding_window_size", self.sliding_window_size)
        elif self.sliding_window_size is not None:
            raise LitCacheError(
                "sliding_window_size is set, but no layer uses it. Put 'sliding_attention' in layer_types."
            )
        if self.n_expert:
            self._check_experts()

    def _check_rope(self) -> None:
        for name, rotated in (("head_size", self.rope_n_elem), ("global_head_size", self.global_rope_n_elem)):
            if rotated % 2:
                raise LitCacheError(f"RoPE turns pairs, but {name} * rotary_percentage is {rotated}. Make it even.")
        if self.global_head_size and "attention_and_mamba2" in self.layer_types:  # they take the global layers' angles
            raise LitCacheError("global_head_size is not supported with 'attention_and_mamba2' layers. Leave it unset.")
        check_scaling(self.rope_scaling, self.global_rope_n_elem)
        for base, scaling in ((self.rope_base, self.rope_scaling), (self.rope_local_base, self.rope_local_scaling)):
            check_scaling(scaling, self.rope_n_elem)
            if base == 1 and scaling and scaling["rope_type"] == "yarn":
                raise LitCacheError("YaRN needs pairs that turn at different rates, but RoPE's base is 1. Raise it.")
        if self.rope_local_scaling and self.rope_local_scaling["rope_type"] == "longrope":
            raise LitCacheError("rope_local_scaling cannot be longrope. Set it in rope_scaling, for all layers.")

    def _check_latent(self) -> None:
        if "latent_attention" not in self.layer_types:
            if self.latent_size or self.latent_rotary_size:
                raise LitCacheError(
                    "A latent's size is set, but no layer uses it. Put 'latent_attention' in layer_types."
                )
            return
        check_integer("latent_size", self.latent_size)
        check_integer("latent_value_size", self.latent_value_size)
        check_integer("latent_rotary_size", self.latent_rotary_size, maximum=self.head_size - 1)
        if self.latent_rotary_size % 2:
            raise LitCacheError(f"RoPE turns pairs, but latent_rotary_size is {self.latent_rotary_size}. Make it even.")
        for name in _NOT_WITH_LATENTS:
            if getattr(self, name) != getattr(Config, name):
                raise LitCacheError(f"{name} is not supported with latent attention. Leave it unset.")

    def _check_experts(self) -> None:
        check_integer("moe_intermediate_size", self.moe_intermediate_size)
        self._check_multiple("n_expert", of="moe_groups")
        check_integer("moe_groups_per_token", self.moe_groups_per_token, maximum=self.moe_groups)
        group_size = self.n_expert // self.moe_groups
        if self.moe_groups > 1 and group_size < 2:
            raise LitCacheError("A group is ranked by its two best experts, but each has one. Lower moe_groups.")
        check_integer("n_expert_per_token", self.n_expert_per_token, maximum=self.moe_groups_per_token * group_size)
        if self.moe_swiglu_limit is not None and not self.moe_gated:
            raise LitCacheError("moe_swiglu_limit is for gated experts. Unset it, or set moe_gated.")

    def _check_sharing(self) -> None:
        check_integer("kv_shared_layers", self.kv_shared_layers, maximum=self.n_layer - 1)
        first = self.n_layer - self.kv_shared_layers
        if orphans := set(self.layer_types[first:]) - (set(self.layer_types[:first]) & set(ATTENTION_TYPES)):
            raise LitCacheError(
                f"kv_shared_layers={self.kv_shared_layers} takes in a layer of the type {min(orphans)!r}, but no "
                "earlier layer of that type has keys and values. Lower it."
            )
        for name in ("attention_sinks", "attn_output_gate", "nope_layers", "query_growth"):
            if getattr(self, name):
                raise LitCacheError(f"kv_shared_layers cannot go with {name}. Unset one of them.")
        if self.norm_qk == "all":
            raise LitCacheError("kv_shared_layers cannot go with norm_qk='all'. Use 'head'.")

    def _check_multipliers_apply(self) -> None:
        """Refuses a multiplier that some layer of the kind that it names would ignore."""
        attending = {layer_type for layer_type in self.layer_types if "attention" in layer_type}
        for name in self.multipliers or ():
            if name.startswith("attention_") and attending != {"attention_and_mamba2"}:
                raise LitCacheError(f"The multiplier {name} is only for 'attention_and_mamba2' layers. Leave it out.")
            if name.startswith("mlp_") and (self.n_expert or not self.mlp_gated):
                raise LitCacheError(f"The multiplier {name} is only for dense, gated MLPs. Leave it out.")

    def _check_multiple(self, name: str, of: str) -> None:
        value = getattr(self, name)
        divisor = getattr(self, of)
        if divisor and value % divisor:
            raise LitCacheError(f"{name} ({value}) must be a multiple of {of} ({divisor}).")


def _as_python(value: Any) -> Any:
    """The value with Python's numbers in place of NumPy's, which neither JSON nor YAML can write."""

    def plain(item: Any) -> Any:
        return item.item() if isinstance(item, np.generic) else item

    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return plain(value)


def presets() -> dict[str, Path]:
    """The file of each config that comes with the package, by its name."""
    folder = next((folder for folder in _PRESET_FOLDERS if folder.is_dir()), _PRESET_FOLDERS[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
