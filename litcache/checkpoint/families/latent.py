"""The families with latent attention. All have DeepSeek-V3's experts too."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import FULL, LINEAR, SIZES, context, silu_only
from litcache.checkpoint.family import NEEDED, ConfigJson, Family, check_layer_count
from litcache.checkpoint.table import WeightTable
from litcache.errors import LitCacheError, check_choice, check_integer, check_number
from litcache.model.config import Config

# What the published files say of things that transformers does in only one way.
_ONLY_VALUES = {
    "scoring_func": "sigmoid",
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "use_grouped_topk": True,
}
_DERIVED: dict[str, tuple[str, Any]] = {
    "derived_head_size": ("head_size", NEEDED),
    "derived_scores_scalar": ("attention_scores_scalar", None),
    "derived_shared_size": ("shared_expert_size", NEEDED),
    "derived_dense_layers": ("dense_mlp_layers", NEEDED),
}
_SETTINGS = SIZES | _DERIVED
_SETTINGS |= {
    "hidden_act": ("mlp_activation", "silu"),
    "attention_bias": ("attn_bias", False),
    "kv_lora_rank": ("latent_size", NEEDED),
    "qk_rope_head_dim": ("latent_rotary_size", NEEDED),
    "v_head_dim": ("latent_value_size", NEEDED),
    "moe_intermediate_size": ("moe_intermediate_size", NEEDED),
}
_DEEPSEEK_SETTINGS = _SETTINGS | {
    "rope_interleave": ("latent_rope_interleaved", True),
    "n_routed_experts": ("n_expert", NEEDED),
    "num_experts_per_tok": ("n_expert_per_token", NEEDED),
    "norm_topk_prob": ("moe_renormalize", True),
}
_FIXED = {"moe_router": "sigmoid", "moe_selection_bias": True, "shared_expert_gate": False}

# From transformers' names for Kimi's settings to those of its published files. Either may be in a file.
_KIMI_NAMES = {
    "max_position_embeddings": "model_max_length",
    "norm_topk_prob": "moe_renormalize",
    "n_group": "num_expert_group",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_token",
    "n_shared_experts": "num_shared_experts",
}
_KIMI_DELTA_NAMES = {
    "linear_head_dim": "head_dim",
    "linear_num_heads": "num_heads",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}
_KIMI_EXPERT = {"w1": "fc_1", "w3": "fc_2", "w2": "proj"}


def _defaults(eps: float, query_rank: int | None, groups: int, top_groups: int, scale: float) -> dict[str, Any]:
    """The settings whose defaults differ between these families."""
    return {
        "rms_norm_eps": ("norm_eps", eps),
        "q_lora_rank": ("latent_query_rank", query_rank),
        "n_group": ("moe_groups", groups),
        "topk_group": ("moe_groups_per_token", top_groups),
        "routed_scaling_factor": ("moe_scale", scale),
    }


def _with_derived(raw: ConfigJson, first_sparse: int) -> ConfigJson:
    """Adds the `_DERIVED` settings. Unless the file says otherwise, the experts begin in layer `first_sparse`."""
    for key, only in {**_ONLY_VALUES, "num_key_value_heads": raw.get("num_attention_heads")}.items():
        if raw.get(key) not in (None, only):
            raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported with latent attention; only {only} is.")
    for key in ("qk_nope_head_dim", "qk_rope_head_dim", "moe_intermediate_size"):
        check_integer(key, raw.get(key))
    shared = raw.get("n_shared_experts", 1)
    check_integer("n_shared_experts", shared)
    head_size = raw["qk_nope_head_dim"] + raw["qk_rope_head_dim"]
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    return {
        **raw,
        "derived_head_size": head_size,
        "derived_scores_scalar": yarn_scores_scalar(rope, head_size),
        "derived_shared_size": shared * raw["moe_intermediate_size"],
        "derived_dense_layers": _dense_layers(raw, first_sparse),
    }


def yarn_scores_scalar(rope: Mapping[str, Any], head_size: int) -> float | None:
    """The `attention_scores_scalar` that YaRN's mscale_all_dim implies, or None if that changes nothing.

    Queries and keys are each multiplied by mscale, so the scores are scaled by mscale**2 / sqrt(head_size). Our
    setting is the number whose inverse square root is that scale, which squares mscale again.
    """
    if not rope.get("mscale_all_dim"):
        return None
    check_number("RoPE's factor", rope.get("factor"), above=True)
    check_number("RoPE's mscale_all_dim", rope["mscale_all_dim"])
    mscale = float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))
    return None if mscale == 1 else head_size / mscale**4


def _dense_layers(raw: ConfigJson, first_sparse: int) -> list[int]:
    count = raw.get("num_hidden_layers", 1)
    check_layer_count(count)
    kinds = raw.get("mlp_layer_types")
    if kinds is None:
        first_sparse = raw.get("first_k_dense_replace", first_sparse)
        check_integer("first_k_dense_replace", first_sparse, minimum=0)
        return list(range(min(first_sparse, count)))
    if len(kinds) != count:
        raise LitCacheError(f"mlp_layer_types has {len(kinds)} entries for {count} layers. Restore the original file.")
    for kind in kinds:
        check_choice("Each of mlp_layer_types", kind, ("dense", "sparse"))
    return [index for index, kind in enumerate(kinds) if kind == "dense"]


def _write_deepseek(raw: ConfigJson) -> ConfigJson:
    return {
        **raw,
        "num_key_value_heads": raw["num_attention_heads"],
        "q_lora_rank": raw["q_lora_rank"] or None,
        "qk_nope_head_dim": raw["derived_head_size"] - raw["qk_rope_head_dim"],
        "n_shared_experts": raw["derived_shared_size"] // max(1, raw["moe_intermediate_size"]),
        "first_k_dense_replace": len(raw["derived_dense_layers"]),
        "num_nextn_predict_layers": 0,
    }


def _write_glm(raw: ConfigJson) -> ConfigJson:
    kinds = ["dense" if index in raw["derived_dense_layers"] else "sparse" for index in range(raw["num_hidden_layers"])]
    return {**_write_deepseek(raw), "mlp_layer_types": kinds}


def _renamed(raw: ConfigJson, names: Mapping[str, str]) -> dict[str, Any]:
    """Picks values out of `raw` and renames them. `names` maps each new name to the old one."""
    return {new: raw[old] for new, old in names.items() if old in raw}


def _read_kimi(raw: ConfigJson) -> ConfigJson:
    if raw.get("mla_use_nope") is False:
        raise LitCacheError("mla_use_nope=False is not supported for kimi_linear models.")
    delta = _renamed(raw.get("linear_attn_config") or {}, _KIMI_DELTA_NAMES)
    settings = {**silu_only(raw), **_renamed(raw, _KIMI_NAMES), **delta, "rope_scaling": None, "rope_parameters": None}
    return _with_derived(settings, first_sparse=1)


def _kimi_layers(raw: ConfigJson, count: int) -> Sequence[str]:
    listed = raw.get("linear_attn_config") or {}
    if not {"full_attn_layers", "kda_layers"} <= listed.keys():
        return [FULL if index and index % 4 == 0 else LINEAR for index in range(count)]
    numbers = range(1, count + 1)
    if sorted(listed["full_attn_layers"] + listed["kda_layers"]) != list(numbers):
        raise LitCacheError(
            f"linear_attn_config must list each of layers 1 to {count} once. Restore the original file."
        )
    return [FULL if number in listed["full_attn_layers"] else LINEAR for number in numbers]


def _kimi_delta(table: WeightTable, config: Config, source: str, target: str) -> None:
    source += "self_attn."
    target += "attn."
    layouts.fla_delta(table, config, source, target)
    for name in ("f_proj.0.weight", "f_proj.1.weight", "g_proj.0.weight", "g_proj.1.weight", "A_log", "dt_bias"):
        del table.entries[source + name]  # these have other names here
    table.modules(source, target, {"g_a_proj": "gate.0", "g_b_proj": "gate.1"})
    source += "forget_gate."
    table.modules(source, target, {"f_a_proj": "decay.0", "f_b_proj": "decay.1"})
    table.tensor(source + "dt_bias", target + "dt_bias")
    table.tensor(source + "A_log", target + "A_log", (1, 1, config.delta_value_heads, 1))


def _mlp(expert_names: Mapping[str, str]) -> layouts.BlockLayout:
    """Makes the layout of a block's dense MLP or experts, given the names of an expert's modules."""

    def layout(table: WeightTable, config: Config, source: str, target: str) -> None:
        source += "mlp."
        target += "mlp."
        table.modules(source, target, layouts.GATED_MLP | {"gate": "gate"})
        if target + "selection_bias" in table.ours:
            table.tensor(source + "gate.e_score_correction_bias", target + "selection_bias")
            table.modules(source + "shared_experts.", target + "shared_expert.", layouts.GATED_MLP)
            layouts.gated_experts(table, config, source + "experts.", target + "experts_", expert_names)

    return layout


DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    layout=layouts.llama_like(mlp=_mlp(layouts.GATED_MLP)),
    settings=_DEEPSEEK_SETTINGS | context(4096) | _defaults(1e-6, 1536, groups=8, top_groups=4, scale=2.5),
    fixed=_FIXED,
    layer_types={FULL: "latent_attention"},
    before_read=lambda raw: _with_derived(raw, first_sparse=3),
    before_write=_write_deepseek,
    unread_mtp=r"^model\.layers\.{n_layer}\.",
)
GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    settings=_DEEPSEEK_SETTINGS | context(202752) | _defaults(1e-5, 768, groups=1, top_groups=1, scale=1.8),
    before_read=lambda raw: _with_derived(raw, first_sparse=1),
    before_write=_write_glm,
)
KIMI_LINEAR = Family(
    model_type="kimi_linear",
    architecture="KimiLinearForCausalLM",
    layout=layouts.llama_like(delta=_kimi_delta, mlp=_mlp(_KIMI_EXPERT)),
    settings=_SETTINGS
    | context(1048576)
    | _defaults(1e-5, None, groups=1, top_groups=1, scale=2.446)
    | {
        "num_local_experts": ("n_expert", NEEDED),
        "num_experts_per_tok": ("n_expert_per_token", NEEDED),
        "norm_topk_prob": ("moe_renormalize", True),
        "linear_num_heads": ("delta_key_heads", 32),
        "linear_head_dim": ("delta_key_size", 128),
        "linear_conv_kernel_dim": ("delta_conv_size", 4),
    },
    fixed=_FIXED | {"rope_base": None, "delta_gate_bias": False},
    layer_types={FULL: "latent_attention", LINEAR: "kda"},
    default_layers=_kimi_layers,
    rope_defaults=None,
    before_read=_read_kimi,
    before_write=lambda raw: {_KIMI_NAMES.get(key, key): value for key, value in _write_glm(raw).items()},
    renames=[
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.self_attn\.(f_a_proj|f_b_proj|dt_bias|A_log)", r".self_attn.forget_gate.\1"),
    ],
)

FAMILIES = (DEEPSEEK_V3, GLM4_MOE_LITE, KIMI_LINEAR)
