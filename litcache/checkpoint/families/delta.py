"""The hybrids of attention and the delta rule."""

from dataclasses import replace

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import (
    BIASED,
    EXPERTS,
    FULL,
    LINEAR,
    context,
    full_attention_every,
    list_dense_layers,
    silu_only,
    without,
)
from litcache.checkpoint.family import NEEDED, Family

_GDN_LAYERS = {FULL: "attention", LINEAR: "gdn"}
DELTA = {
    "linear_num_key_heads": ("delta_key_heads", NEEDED),
    "linear_num_value_heads": ("delta_value_heads", NEEDED),
    "linear_key_head_dim": ("delta_key_size", NEEDED),
    "linear_value_head_dim": ("delta_value_size", NEEDED),
    "linear_conv_kernel_dim": ("delta_conv_size", 4),
}


QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    layout=layouts.llama,
    settings=BIASED | DELTA | context(32768) | {"head_dim": ("head_size", 256)},
    fixed={"norm_unit_offset": True, "norm_qk": "head", "attn_output_gate": True},
    layer_types=_GDN_LAYERS,
    default_layers=full_attention_every("full_attention_interval", 4, LINEAR),
    rope_defaults={"partial_rotary_factor": 0.25},
    before_read=silu_only,
    renames=[(r"^model\.(language_model\.)+", "model.")],
    skipped=r"^(model\.)?(language_model\.)?(visual|mtp)\.",
    has_mtp=True,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    settings=without(QWEN3_5.settings, "intermediate_size") | EXPERTS,
)
QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    layout=layouts.qwen3_next,
    settings={
        **QWEN3_5.settings,
        **EXPERTS,
        "norm_topk_prob": ("moe_renormalize", True),
        "mlp_only_layers": ("dense_mlp_layers", ()),
    },
    before_read=lambda raw: list_dense_layers(silu_only(raw)),
)
OLMO_HYBRID = Family(
    model_type="olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    layout=layouts.olmo_hybrid,
    settings=BIASED | DELTA | context(65536) | {"linear_allow_neg_eigval": ("delta_negative_eigenvalues", True)},
    fixed={"norm_placement": "post", "norm_qk": "all", "delta_norm_eps": 1e-5},
    layer_types=_GDN_LAYERS,
    default_layers=lambda raw, count: [LINEAR] * min(3, count - 1) + [FULL],
    before_read=silu_only,
    renames=[
        (r"\.attention_layer_norm\.", ".input_layernorm."),
        (r"\.feedforward_layer_norm\.", ".post_attention_layernorm."),
    ],
)

FAMILIES = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, OLMO_HYBRID)
