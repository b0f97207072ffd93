"""Gemma 4, whose last layers may read the caches of earlier ones, and whose layers differ in their sizes."""

from dataclasses import replace
from typing import Any

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import FULL, SLIDING, without
from litcache.checkpoint.families.dense import GEMMA3
from litcache.checkpoint.family import ConfigJson, check_layer_count
from litcache.checkpoint.table import WeightTable
from litcache.errors import LitCacheError
from litcache.model.config import Config

_FULL_ATTENTION_INTERVAL = 6
_DEFAULT_ROPE = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_EXPERTS = {
    "num_experts": ("n_expert", None),
    "top_k_experts": ("n_expert_per_token", None),
    "moe_intermediate_size": ("moe_intermediate_size", None),
}
_BLOCK_PARTS = {
    "per_layer_input_gate": "layer_input.fc",
    "per_layer_projection": "layer_input.proj",
    "post_per_layer_input_norm": "layer_input.norm",
    "router.proj": "experts.gate",
    "pre_feedforward_layernorm_2": "experts.norm_before",
    "post_feedforward_layernorm_2": "experts.norm_after",
    "post_feedforward_layernorm_1": "dense_mlp_norm",
}
_LAYER_EMBEDDINGS = {
    "embed_tokens_per_layer": "table",
    "per_layer_model_projection": "proj",
    "per_layer_projection_norm": "norm",
}


def _read_gemma4(raw: ConfigJson) -> ConfigJson:
    count = raw.get("num_hidden_layers", 1)
    check_layer_count(count)
    layer_types = _layer_types(raw, count)
    settings: dict[str, Any] = {**raw, "layer_types": layer_types, "per_layer_config": None}
    settings |= _global_sizes(raw, layer_types)

    settings["rope_parameters"] = raw.get("rope_parameters") or _DEFAULT_ROPE
    if raw.get("rope_scaling") or not settings["rope_parameters"].keys() <= {FULL, SLIDING}:
        raise LitCacheError(f"RoPE must be given in rope_parameters, with an entry for {FULL} and one for {SLIDING}.")
    if raw.get("use_bidirectional_attention") == "vision":  # text stays causal
        settings["use_bidirectional_attention"] = False
    if not raw.get("enable_moe_block"):
        settings |= dict.fromkeys(_EXPERTS)
    elif not raw.get("num_experts"):
        raise LitCacheError("enable_moe_block is set, but num_experts is missing. Restore the original file.")
    has_table = raw.get("hidden_size_per_layer_input", 256)
    if has_table and raw.get("vocab_size_per_layer_input", 262144) != raw.get("vocab_size"):
        raise LitCacheError("a vocab_size_per_layer_input other than vocab_size is not supported.")
    return settings


def _layer_types(raw: ConfigJson, count: int) -> list[str]:
    """transformers gives the last layer full attention, whatever the file says."""
    default = [FULL if number % _FULL_ATTENTION_INTERVAL == 0 else SLIDING for number in range(1, count + 1)]
    listed = list(raw.get("layer_types") or default)
    return [*listed[:-1], FULL]


def _global_sizes(raw: ConfigJson, layer_types: list[str]) -> dict[str, Any]:
    """The sizes of full attention. Files have either two settings for them, or an entry for each such layer."""
    if "per_layer_config" not in raw:
        heads = raw.get("num_global_key_value_heads") if raw.get("attention_k_eq_v") else None
        return {"global_head_dim": raw.get("global_head_dim", 512), "num_global_key_value_heads": heads}
    entries = raw["per_layer_config"] or {}
    by_layer = {_without_leading_zeros(index): entry for index, entry in entries.items() if entry}
    sizes: ConfigJson = next(iter(by_layer.values()), {})
    full_layers = [str(index) for index, layer_type in enumerate(layer_types) if layer_type == FULL]
    expected = dict.fromkeys(full_layers, sizes) if sizes else {}
    other_settings = sizes.keys() - {"head_dim", "num_key_value_heads"}
    if by_layer != expected or other_settings:
        raise LitCacheError(
            f"per_layer_config is supported only where it gives every layer of {FULL}, and no other, the same "
            "head_dim and num_key_value_heads."
        )
    return {"global_head_dim": sizes.get("head_dim"), "num_global_key_value_heads": sizes.get("num_key_value_heads")}


def _without_leading_zeros(index: str | int) -> str:
    return str(index).lstrip("0") or "0"


def _write_gemma4(raw: ConfigJson) -> ConfigJson:
    file = without(raw, "rope_theta", "rope_scaling", "rope_local_base_freq")  # the older spelling
    file["vocab_size_per_layer_input"] = raw["vocab_size"]
    file["enable_moe_block"] = bool(raw["num_experts"])
    file["global_head_dim"] = raw["global_head_dim"] or raw["head_dim"]
    return file | {key: raw[key] or None for key in (*_EXPERTS, "num_global_key_value_heads")}


def _layout(table: WeightTable, config: Config) -> None:
    layouts.gemma3(table, config)
    table.modules("model.", "transformer.layer_embeddings.", _LAYER_EMBEDDINGS)
    for source, target, _ in layouts.blocks(config, "model.layers."):
        table.modules(source, target, _BLOCK_PARTS)
        table.tensor(source + "layer_scalar", target + "scale")
        if config.n_expert:
            table.tensor(source + "router.scale", target + "experts.router_norm.weight")
            table.tensor(source + "router.per_expert_scale", target + "experts.expert_scales")
            layouts.stacked_experts(table, config, source + "experts.", target + "experts.experts_")


def _unused_projections(config: Config) -> list[str]:
    """Files may give keys and values even to the layers that read another's. transformers skips them too."""
    return [rf"\.layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in config.kv_sources]


GEMMA4 = replace(
    GEMMA3,
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    layout=_layout,
    settings={
        **without(GEMMA3.settings, "query_pre_attn_scalar"),
        **_EXPERTS,
        "num_key_value_heads": ("n_query_groups", 4),
        "sliding_window": ("sliding_window_size", 512),
        "final_logit_softcapping": ("final_logit_softcapping", None),
        "global_head_dim": ("global_head_size", None),
        "num_global_key_value_heads": ("global_query_groups", None),
        "attention_k_eq_v": ("global_values_from_keys", False),
        "num_kv_shared_layers": ("kv_shared_layers", 0),
        "use_double_wide_mlp": ("kv_shared_double_mlp", False),
        "hidden_size_per_layer_input": ("layer_embedding_size", 256),
    },
    fixed={
        **without(GEMMA3.fixed, "norm_unit_offset"),
        "attention_scores_scalar": 1,
        "norm_v": True,
        "block_scales": True,
        "moe_beside_mlp": True,
        "moe_expert_scales": True,
    },
    before_read=_read_gemma4,
    before_write=_write_gemma4,
    also_skipped=_unused_projections,
)

FAMILIES = (GEMMA4,)
