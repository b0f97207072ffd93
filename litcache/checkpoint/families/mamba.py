"""Mamba-2, and what the hybrids with its layers share."""

import math

from litcache.checkpoint import recurrent_layouts
from litcache.checkpoint.families.common import LINEAR, SIZES, context, silu_only, without
from litcache.checkpoint.family import NEEDED, ConfigJson, Family
from litcache.errors import LitCacheError, check_choice

# The Mamba-2 settings as Granite's and Falcon-H1's files spell them.
HYBRID_MAMBA = {
    "mamba_n_heads": ("mamba_heads", 128),
    "mamba_d_head": ("mamba_head_size", NEEDED),
    "mamba_n_groups": ("mamba_groups", 1),
    "mamba_d_state": ("mamba_state_size", 256),
    "mamba_d_conv": ("mamba_conv_size", 4),
    "mamba_conv_bias": ("mamba_conv_bias", True),
    "mamba_proj_bias": ("mamba_bias", False),  # the input projection's; our mamba_proj_bias is the output's
}


def refuse_step_limits(raw: ConfigJson) -> None:
    """transformers clamps dt to these in a prompt but not in decoding, so no one result would agree with it."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        if raw.get(key) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported: only 0 to infinity is.")


def with_head_size(raw: ConfigJson, inner_width: int | None = None) -> ConfigJson:
    """Checks what Granite's and Falcon's Mamba-2 settings have in common, and works out a head size of "auto"."""
    refuse_step_limits(silu_only(raw))
    if raw.get("mamba_d_head", "auto") != "auto":
        return raw
    inner_width = inner_width or raw.get("mamba_expand", 2) * raw.get("hidden_size", 0)
    return {**raw, "mamba_d_head": inner_width // raw.get("mamba_n_heads", 128)}


def expansion(raw: ConfigJson, heads: str, head_size: str) -> int:
    """The inner width as a multiple of the model's, which transformers wants too."""
    return int(raw[heads] * raw[head_size] // raw["hidden_size"])


def _read_mamba2(raw: ConfigJson) -> ConfigJson:
    refuse_step_limits(silu_only(raw))
    check_choice("rms_norm", raw.get("rms_norm", True), [True])
    return {**without(raw, "layer_types"), "derived_out_proj_bias": raw.get("use_bias", False)}


def _write_mamba2(raw: ConfigJson) -> ConfigJson:
    return {**raw, "expand": expansion(raw, "num_heads", "head_dim")}


MAMBA2 = Family(
    model_type="mamba2",
    architecture="Mamba2ForCausalLM",
    layout=recurrent_layouts.mamba2,
    settings=without(SIZES, "num_attention_heads", "intermediate_size")
    | context(2**20)  # it has no positions, and so no limit of its own
    | {
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "num_heads": ("mamba_heads", 128),
        "head_dim": ("mamba_head_size", 64),
        "n_groups": ("mamba_groups", 8),
        "state_size": ("mamba_state_size", 128),
        "conv_kernel": ("mamba_conv_size", 4),
        "use_conv_bias": ("mamba_conv_bias", True),
        "use_bias": ("mamba_bias", False),
        "derived_out_proj_bias": ("mamba_proj_bias", False),
    },
    fixed={"single_part_blocks": True, "rope_base": None},
    layer_types={LINEAR: "mamba2"},
    default_layers=lambda raw, count: [LINEAR],
    rope_defaults=None,
    before_read=_read_mamba2,
    before_write=_write_mamba2,
    renames=[(r"^backbone\.embedding\.", "backbone.embeddings.")],
    saves_other_models=False,
)

FAMILIES = (MAMBA2,)
