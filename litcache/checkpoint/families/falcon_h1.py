"""Falcon-H1, in which every block has attention and Mamba-2 side by side."""

from litcache.checkpoint import recurrent_layouts
from litcache.checkpoint.families.common import (
    BIASED,
    MULTIPLIERS,
    context,
    positive_multiplier,
    scores_scalar,
    without,
)
from litcache.checkpoint.families.mamba import HYBRID_MAMBA, with_head_size
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import LitCacheError, check_choice, check_integer

_FALCON_MULTIPLIERS = {
    "embedding_multiplier": "embedding",
    "lm_head_multiplier": "logits",
    "attention_in_multiplier": "attention_in",
    "attention_out_multiplier": "attention_out",
    "ssm_in_multiplier": "mamba_in",
    "ssm_out_multiplier": "mamba_out",
}
_FALCON_LISTS = {
    "mlp_multipliers": ("mlp_gate", "mlp_out"),
    "ssm_multipliers": ("mamba_gate", "mamba_x", "mamba_b", "mamba_c", "mamba_dt"),
}


def _read_falcon(raw: ConfigJson) -> ConfigJson:
    """The multiplier of the keys becomes part of the scale of the scores."""
    multipliers = {ours: raw.get(key, 1.0) for key, ours in _FALCON_MULTIPLIERS.items()}
    for key, names in _FALCON_LISTS.items():
        values = raw.get(key) or [1.0] * len(names)
        if len(values) != len(names):
            raise LitCacheError(f"{key} must have {len(names)} numbers. Restore the original file.")
        multipliers |= zip(names, values, strict=True)
    head_size = raw.get("head_dim") or raw.get("hidden_size", 1) // raw.get("num_attention_heads", 1)
    check_integer("head_dim", head_size)
    check_choice("attn_layer_indices", raw.get("attn_layer_indices"), [None])
    check_choice("mamba_use_mlp", raw.get("mamba_use_mlp", True), [True])
    norm_place = "before_gate" if raw.get("mamba_norm_before_gate", True) else "after_gate"
    return {
        **without(with_head_size(raw, raw.get("mamba_d_ssm", 1024)), "layer_types"),
        "derived_multipliers": multipliers,
        "derived_scores_scalar": scores_scalar(positive_multiplier(raw, "key_multiplier") * head_size**-0.5),
        "derived_norm_place": norm_place if raw.get("mamba_rms_norm") else None,
    }


def _write_falcon(raw: ConfigJson) -> ConfigJson:
    multipliers = raw["derived_multipliers"] or {}
    return {
        **raw,
        **{key: multipliers.get(ours, 1.0) for key, ours in _FALCON_MULTIPLIERS.items()},
        **{key: [multipliers.get(name, 1.0) for name in names] for key, names in _FALCON_LISTS.items()},
        "key_multiplier": (raw["head_dim"] / (raw["derived_scores_scalar"] or raw["head_dim"])) ** 0.5,
        "mamba_d_ssm": raw["mamba_n_heads"] * raw["mamba_d_head"],
        "mamba_rms_norm": raw["derived_norm_place"] is not None,
        "mamba_norm_before_gate": raw["derived_norm_place"] == "before_gate",
    }


FALCON_H1 = Family(
    model_type="falcon_h1",
    architecture="FalconH1ForCausalLM",
    layout=recurrent_layouts.falcon_h1,
    settings=BIASED
    | MULTIPLIERS
    | HYBRID_MAMBA
    | context(8192)
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "mlp_bias": ("mlp_bias", False),
        "projectors_bias": ("mamba_proj_bias", False),
        "derived_norm_place": ("mamba_norm", None),
    },
    fixed={"mamba_norm": None},  # a null derived_norm_place would leave Config's default, which has a norm
    layer_types={"hybrid": "attention_and_mamba2"},
    default_layers=lambda raw, count: ["hybrid"],
    before_read=_read_falcon,
    before_write=_write_falcon,
    saves_other_models=False,
)

FAMILIES = (FALCON_H1,)
