"""Granite, which is Llama with multipliers, and its hybrid with Mamba-2 layers and experts."""

from dataclasses import replace
from typing import Any

from litcache.checkpoint import layouts, recurrent_layouts
from litcache.checkpoint.families.common import (
    BIASED,
    FULL,
    LINEAR,
    MULTIPLIERS,
    positive_multiplier,
    scores_scalar,
    without,
)
from litcache.checkpoint.families.mamba import HYBRID_MAMBA, expansion, with_head_size
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import check_choice, check_integer

# Files of transformers 4 have the second names, and version 5 reads those too, so they are the ones written.
_HYBRID_LAYERS = {FULL: "attention", LINEAR: "mamba2", "attention": "attention", "mamba": "mamba2"}

_GRANITE_MULTIPLIERS = {"embedding_multiplier": "embedding", "residual_multiplier": "residual"}


def _read_granite(raw: ConfigJson) -> ConfigJson:
    multipliers = {ours: raw.get(key, 1.0) for key, ours in _GRANITE_MULTIPLIERS.items()}
    multipliers["logits"] = 1 / positive_multiplier(raw, "logits_scaling")
    return {
        **raw,
        "derived_multipliers": multipliers,
        "derived_scores_scalar": scores_scalar(positive_multiplier(raw, "attention_multiplier")),
    }


def _write_granite(raw: ConfigJson) -> ConfigJson:
    multipliers = raw["derived_multipliers"] or {}
    written = {key: multipliers.get(ours, 1.0) for key, ours in _GRANITE_MULTIPLIERS.items()}
    written["logits_scaling"] = 1 / multipliers.get("logits", 1.0)
    written["attention_multiplier"] = (raw["derived_scores_scalar"] or raw["head_dim"]) ** -0.5
    return {**raw, **written}


def _read_granite_hybrid(raw: ConfigJson) -> ConfigJson:
    settings = dict(_read_granite(with_head_size(raw)))
    settings["derived_out_proj_bias"] = raw.get("mamba_proj_bias", False)  # one key serves both projections
    settings["layer_types"] = raw.get("layer_types") or raw.get("layers_block_type")
    check_choice("normalization_function", raw.get("normalization_function", "rmsnorm"), ["rmsnorm"])
    check_choice("position_embedding_type", raw.get("position_embedding_type"), (None, "nope", "rope"))
    if raw.get("position_embedding_type") != "rope":
        settings = without(settings, "rope_scaling") | {"rope_parameters": {"rope_theta": None}}
    return settings | _mlp_sizes(raw)


def _mlp_sizes(raw: ConfigJson) -> dict[str, Any]:
    """Granite's intermediate_size is an expert's width, and shared_intermediate_size is the shared MLP's.

    With no experts, the shared MLP is the block's only one. It is then our dense MLP, and intermediate_size is unused.
    """
    shared = raw.get("shared_intermediate_size", 1024)
    check_integer("shared_intermediate_size", shared)
    if raw.get("num_local_experts", 8):
        expert = raw.get("intermediate_size")
        return {"derived_expert_size": expert, "derived_shared_size": shared, "derived_dense_size": None}
    return {"num_experts_per_tok": 0, "derived_expert_size": 0, "derived_shared_size": 0, "derived_dense_size": shared}


def _write_granite_hybrid(raw: ConfigJson) -> ConfigJson:
    written = dict(_write_granite(raw))
    written["intermediate_size"] = raw["derived_expert_size"] or raw["derived_dense_size"]
    written["shared_intermediate_size"] = raw["derived_shared_size"] or raw["derived_dense_size"]
    written["mamba_expand"] = expansion(raw, "mamba_n_heads", "mamba_d_head")
    if raw["rope_theta"] is None:
        return without(written, "rope_parameters", "rope_theta") | {"position_embedding_type": "nope"}
    return written | {"position_embedding_type": "rope"}


GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    layout=layouts.llama,
    settings=BIASED | MULTIPLIERS | {"mlp_bias": ("mlp_bias", False)},
    before_read=_read_granite,
    before_write=_write_granite,
    saves_other_models=False,
)
GRANITE_HYBRID = replace(
    GRANITE,
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    layout=recurrent_layouts.granite_hybrid,
    settings=without(BIASED, "intermediate_size")
    | MULTIPLIERS
    | HYBRID_MAMBA
    | {
        "derived_out_proj_bias": ("mamba_proj_bias", False),
        "num_local_experts": ("n_expert", 8),
        "num_experts_per_tok": ("n_expert_per_token", 2),
        "derived_expert_size": ("moe_intermediate_size", None),
        "derived_shared_size": ("shared_expert_size", None),
        "derived_dense_size": ("intermediate_size", None),
    },
    fixed={"shared_expert_gate": False},
    layer_types=_HYBRID_LAYERS,
    default_layers=lambda raw, count: [LINEAR],
    before_read=_read_granite_hybrid,
    before_write=_write_granite_hybrid,
    renames=[
        (r"_moe\.experts\.gate_up_proj$", "_moe.input_linear.weight"),
        (r"_moe\.experts\.down_proj$", "_moe.output_linear.weight"),
        (r"_moe\.router\.weight$", "_moe.router.layer.weight"),
    ],
)

FAMILIES = (GRANITE, GRANITE_HYBRID)
