"""The families with Mamba-2 layers, and Granite, whose multipliers its hybrid shares."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from litcache.checkpoint import layouts, recurrent_layouts
from litcache.checkpoint.families.common import BIASED, FULL, LINEAR, SIZES, context, silu_only, without
from litcache.checkpoint.family import NEEDED, ConfigJson, Family
from litcache.errors import LitCacheError, check_choice, check_integer, check_number

_MULTIPLIERS = {"multipliers": ("multipliers", None), "scores_scalar": ("attention_scores_scalar", None)}
_MAMBA = {
    "mamba_n_heads": ("mamba_heads", 128),
    "mamba_d_head": ("mamba_head_size", NEEDED),
    "mamba_n_groups": ("mamba_groups", 1),
    "mamba_d_state": ("mamba_state_size", 256),
    "mamba_d_conv": ("mamba_conv_size", 4),
    "mamba_conv_bias": ("mamba_conv_bias", True),
    "mamba_proj_bias": ("mamba_bias", False),
}
# Files of transformers 4 have the second names, and version 5 reads those too, so they are the ones written.
_HYBRID_LAYERS = {FULL: "attention", LINEAR: "mamba2", "attention": "attention", "mamba": "mamba2"}

_GRANITE_MULTIPLIERS = {"embedding_multiplier": "embedding", "residual_multiplier": "residual"}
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


def _without_any(raw: Mapping[str, Any], *unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if key not in unwanted}


def _positive(raw: ConfigJson, key: str) -> float:
    value: float = raw.get(key, 1.0)
    check_number(key, value, minimum=1e-30, maximum=1e30)
    return value


def _scores_scalar(scale: float) -> float:
    """The `attention_scores_scalar` that gives this scale, rounded so that it survives being written and read."""
    return float(f"{scale**-2:.12g}")


def refuse_step_limits(raw: ConfigJson) -> None:
    """transformers clamps dt to these in a prompt but not in decoding, so no one result would agree with it."""
    for key in ("time_step_limit", "mamba_dt_limit"):
        if raw.get(key) not in (None, [0, math.inf], [0, {"__float__": "Infinity"}]):
            raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported: only 0 to infinity is.")


def _with_head_size(raw: ConfigJson, inner_width: int | None = None) -> ConfigJson:
    """Checks what Granite's and Falcon's Mamba-2 settings have in common, and works out a head size of "auto"."""
    refuse_step_limits(silu_only(raw))
    if raw.get("mamba_d_head", "auto") != "auto":
        return raw
    inner_width = inner_width or raw.get("mamba_expand", 2) * raw.get("hidden_size", 0)
    return {**raw, "mamba_d_head": inner_width // raw.get("mamba_n_heads", 128)}


def _expansion(raw: ConfigJson, heads: str, head_size: str) -> int:
    """The inner width as a multiple of the model's, which transformers wants too."""
    return int(raw[heads] * raw[head_size] // raw["hidden_size"])


def _mamba2_settings(raw: ConfigJson) -> ConfigJson:
    refuse_step_limits(silu_only(raw))
    check_choice("rms_norm", raw.get("rms_norm", True), [True])
    return {**without(raw, "layer_types"), "use_output_bias": raw.get("use_bias", False)}


def _mamba2_file(raw: ConfigJson) -> ConfigJson:
    return {**without(raw, "use_output_bias"), "expand": _expansion(raw, "num_heads", "head_dim")}


def _granite_settings(raw: ConfigJson) -> ConfigJson:
    multipliers = {ours: raw.get(key, 1.0) for key, ours in _GRANITE_MULTIPLIERS.items()}
    multipliers["logits"] = 1 / _positive(raw, "logits_scaling")
    return {**raw, "multipliers": multipliers, "scores_scalar": _scores_scalar(_positive(raw, "attention_multiplier"))}


def _granite_file(raw: ConfigJson) -> ConfigJson:
    multipliers = raw["multipliers"] or {}
    written = {key: multipliers.get(ours, 1.0) for key, ours in _GRANITE_MULTIPLIERS.items()}
    written["logits_scaling"] = 1 / multipliers.get("logits", 1.0)
    written["attention_multiplier"] = (raw["scores_scalar"] or raw["head_dim"]) ** -0.5
    return _without_any(raw, *_MULTIPLIERS) | written


def _granite_hybrid_settings(raw: ConfigJson) -> ConfigJson:
    """With no experts, the shared MLP is the block's only one."""
    settings = dict(_granite_settings(_with_head_size(raw)))
    settings["use_output_bias"] = raw.get("mamba_proj_bias", False)
    settings["layer_types"] = raw.get("layer_types") or raw.get("layers_block_type")
    check_choice("normalization_function", raw.get("normalization_function", "rmsnorm"), ["rmsnorm"])
    check_choice("position_embedding_type", raw.get("position_embedding_type"), (None, "nope", "rope"))
    if raw.get("position_embedding_type") != "rope":
        settings = _without_any(settings, "rope_scaling") | {"rope_parameters": {"rope_theta": None}}
    shared = raw.get("shared_intermediate_size", 1024)
    check_integer("shared_intermediate_size", shared)
    if raw.get("num_local_experts", 8):
        return settings | {"expert_size": raw.get("intermediate_size"), "shared_size": shared, "dense_size": None}
    return settings | {"num_experts_per_tok": 0, "expert_size": 0, "shared_size": 0, "dense_size": shared}


def _granite_hybrid_file(raw: ConfigJson) -> ConfigJson:
    written = _without_any(_granite_file(raw), "use_output_bias", "expert_size", "shared_size", "dense_size")
    written["intermediate_size"] = raw["expert_size"] or raw["dense_size"]
    written["shared_intermediate_size"] = raw["shared_size"] or raw["dense_size"]
    written["mamba_expand"] = _expansion(raw, "mamba_n_heads", "mamba_d_head")
    if raw["rope_theta"] is None:
        return _without_any(written, "rope_parameters", "rope_theta") | {"position_embedding_type": "nope"}
    return written | {"position_embedding_type": "rope"}


def _falcon_settings(raw: ConfigJson) -> ConfigJson:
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
        **without(_with_head_size(raw, raw.get("mamba_d_ssm", 1024)), "layer_types"),
        "multipliers": multipliers,
        "scores_scalar": _scores_scalar(_positive(raw, "key_multiplier") * head_size**-0.5),
        "norm_place": norm_place if raw.get("mamba_rms_norm") else None,
    }


def _falcon_file(raw: ConfigJson) -> ConfigJson:
    multipliers = raw["multipliers"] or {}
    return {
        **_without_any(raw, *_MULTIPLIERS, "norm_place"),
        **{key: multipliers.get(ours, 1.0) for key, ours in _FALCON_MULTIPLIERS.items()},
        **{key: [multipliers.get(name, 1.0) for name in names] for key, names in _FALCON_LISTS.items()},
        "key_multiplier": (raw["head_dim"] / (raw["scores_scalar"] or raw["head_dim"])) ** 0.5,
        "mamba_d_ssm": raw["mamba_n_heads"] * raw["mamba_d_head"],
        "mamba_rms_norm": raw["norm_place"] is not None,
        "mamba_norm_before_gate": raw["norm_place"] == "before_gate",
    }


MAMBA2 = Family(
    model_type="mamba2",
    architecture="Mamba2ForCausalLM",
    layout=recurrent_layouts.mamba2,
    settings=_without_any(SIZES, "num_attention_heads", "intermediate_size")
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
        "use_output_bias": ("mamba_proj_bias", False),
    },
    fixed={"single_part_blocks": True, "rope_base": None},
    layer_types={LINEAR: "mamba2"},
    default_layers=lambda raw, count: [LINEAR],
    rope_defaults=None,
    prepare=_mamba2_settings,
    finish=_mamba2_file,
    renames=[(r"^backbone\.embedding\.", "backbone.embeddings.")],
    saves_other_models=False,
)
GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    layout=layouts.llama,
    settings=BIASED | _MULTIPLIERS | {"mlp_bias": ("mlp_bias", False)},
    prepare=_granite_settings,
    finish=_granite_file,
    saves_other_models=False,
)
GRANITE_HYBRID = replace(
    GRANITE,
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    layout=recurrent_layouts.granite_hybrid,
    settings=without(BIASED, "intermediate_size")
    | _MULTIPLIERS
    | _MAMBA
    | {
        "use_output_bias": ("mamba_proj_bias", False),
        "num_local_experts": ("n_expert", 8),
        "num_experts_per_tok": ("n_expert_per_token", 2),
        "expert_size": ("moe_intermediate_size", None),
        "shared_size": ("shared_expert_size", None),
        "dense_size": ("intermediate_size", None),
    },
    fixed={"shared_expert_gate": False},
    layer_types=_HYBRID_LAYERS,
    default_layers=lambda raw, count: [LINEAR],
    prepare=_granite_hybrid_settings,
    finish=_granite_hybrid_file,
    renames=[
        (r"_moe\.experts\.gate_up_proj$", "_moe.input_linear.weight"),
        (r"_moe\.experts\.down_proj$", "_moe.output_linear.weight"),
        (r"_moe\.router\.weight$", "_moe.router.layer.weight"),
    ],
)
FALCON_H1 = Family(
    model_type="falcon_h1",
    architecture="FalconH1ForCausalLM",
    layout=recurrent_layouts.falcon_h1,
    settings=BIASED
    | _MULTIPLIERS
    | _MAMBA
    | context(8192)
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "mlp_bias": ("mlp_bias", False),
        "projectors_bias": ("mamba_proj_bias", False),
        "norm_place": ("mamba_norm", None),
    },
    fixed={"mamba_norm": None},  # unless norm_place is set
    layer_types={"hybrid": "attention_and_mamba2"},
    default_layers=lambda raw, count: ["hybrid"],
    prepare=_falcon_settings,
    finish=_falcon_file,
    saves_other_models=False,
)

FAMILIES = (MAMBA2, GRANITE, GRANITE_HYBRID, FALCON_H1)
