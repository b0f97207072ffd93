"""Nemotron-H, in which each block is Mamba-2, attention, an MLP or experts, and never two of them."""

from litcache.checkpoint import recurrent_layouts
from litcache.checkpoint.families.common import FULL, LINEAR, SIZES, context, without
from litcache.checkpoint.families.mamba import refuse_step_limits
from litcache.checkpoint.family import ConfigJson, Family, check_layer_count
from litcache.errors import LitCacheError, check_choice

_LAYERS = {LINEAR: "mamba2", FULL: "attention", "moe": "mlp", "mlp": "mlp"}
_LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}  # of hybrid_override_pattern
_OLDER_LAYERS = {"mamba": LINEAR, "attention": FULL}
_OLDER_KEYS = {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
_EXPERTS = {
    "n_routed_experts": ("n_expert", 8),
    "num_experts_per_tok": ("n_expert_per_token", 2),
    "moe_intermediate_size": ("moe_intermediate_size", 7688),
    "moe_shared_expert_intermediate_size": ("shared_expert_size", 7688),
    "moe_latent_size": ("moe_latent_size", None),
    "routed_scaling_factor": ("moe_scale", 1.0),
    "n_group": ("moe_groups", 1),
    "topk_group": ("moe_groups_per_token", 1),
    "norm_topk_prob": ("moe_renormalize", True),
}


def _layer_types(raw: ConfigJson) -> list[str]:
    listed = raw.get("layers_block_type") or raw.get("layer_types")
    pattern = raw.get("hybrid_override_pattern") or ""
    if not listed and not pattern:
        raise LitCacheError("hybrid_override_pattern is missing. Restore the original file.")
    check_layer_count(len(listed or pattern))
    if listed:
        return [_OLDER_LAYERS.get(name, name) for name in listed]
    for letter in pattern:
        check_choice("Each letter of hybrid_override_pattern", letter, _LETTERS)
    return [_LETTERS[letter] for letter in pattern]


def _read_nemotron_h(raw: ConfigJson) -> ConfigJson:
    refuse_step_limits(raw)
    check_choice("mamba_hidden_act", raw.get("mamba_hidden_act", "silu"), ("silu", "swish"))
    check_choice("attention_bias", raw.get("attention_bias", False), [False])  # transformers would ignore it
    layers = _layer_types(raw)
    settings = {**raw, **{key: raw[older] for older, key in _OLDER_KEYS.items() if older in raw}}
    settings |= {"layer_types": layers, "num_hidden_layers": len(layers)}
    settings["derived_out_proj_bias"] = raw.get("use_bias", False)
    if "moe" not in layers:
        return settings | dict.fromkeys(_EXPERTS) | {"derived_dense_layers": ()}
    check_choice("n_shared_experts", raw.get("n_shared_experts", 1), [1])
    return settings | {"derived_dense_layers": [index for index, name in enumerate(layers) if name == "mlp"]}


def _write_nemotron_h(raw: ConfigJson) -> ConfigJson:
    """The layers go in the pattern, which every version of transformers reads."""
    letters = {name: letter for letter, name in _LETTERS.items()}
    pattern = ""
    for index, name in enumerate(raw["layer_types"]):
        has_experts = name == "mlp" and raw["n_routed_experts"] and index not in raw["derived_dense_layers"]
        pattern += "E" if has_experts else letters.get(name, "?")
    written = without(raw, "layer_types")
    if "E" not in pattern:
        written = without(written, *_EXPERTS)
    return written | {"hybrid_override_pattern": pattern, "moe_latent_size": raw["moe_latent_size"] or None}


NEMOTRON_H = Family(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    layout=recurrent_layouts.nemotron_h,
    settings=without(SIZES, "intermediate_size")
    | context(4096)
    | _EXPERTS
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "head_dim": ("head_size", 128),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "intermediate_size": ("intermediate_size", 21504),
        "mlp_hidden_act": ("mlp_activation", "relu2"),
        "mlp_bias": ("mlp_bias", False),
        "derived_dense_layers": ("dense_mlp_layers", ()),
        "mamba_num_heads": ("mamba_heads", 128),
        "mamba_head_dim": ("mamba_head_size", 64),
        "n_groups": ("mamba_groups", 8),
        "ssm_state_size": ("mamba_state_size", 128),
        "conv_kernel": ("mamba_conv_size", 4),
        "use_conv_bias": ("mamba_conv_bias", True),
        "use_bias": ("mamba_bias", False),
        "derived_out_proj_bias": ("mamba_proj_bias", False),
    },
    fixed={
        "single_part_blocks": True,
        "rope_base": None,  # its files name a rope_theta, which nothing reads
        "mlp_gated": False,
        "moe_gated": False,
        "moe_router": "sigmoid",
        "moe_selection_bias": True,
        "shared_expert_gate": False,
    },
    layer_types=_LAYERS,
    rope_defaults=None,
    before_read=_read_nemotron_h,
    before_write=_write_nemotron_h,
    renames=[(r"^model\.", "backbone."), (r"^backbone\.embedding\.", "backbone.embeddings.")],
    unread_mtp=r"^mtp\.",
    peft_prefixes=("backbone.", "model."),
    saves_other_models=False,
)

FAMILIES = (NEMOTRON_H,)
