"""The families with gated convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from litcache.checkpoint import recurrent_layouts
from litcache.checkpoint.families.common import FULL, SIZES, context
from litcache.checkpoint.family import NEEDED, ConfigJson, Family, check_layer_count
from litcache.errors import LitCacheError, check_integer, check_number


def _layers(raw: ConfigJson, count: int) -> Sequence[str]:
    attending = raw.get("full_attn_idxs")
    return [FULL if attending is None or index in attending else "conv" for index in range(count)]


def _with_tie(raw: ConfigJson) -> ConfigJson:
    """The older spelling wins, as in transformers."""
    return {**raw, "tie_word_embeddings": raw.get("tie_embedding", raw.get("tie_word_embeddings", True))}


def _read_lfm2(raw: ConfigJson) -> ConfigJson:
    """Works out the MLP's true width, which by default is two thirds of the stated one, rounded up."""
    width = raw.get("block_ff_dim", raw.get("intermediate_size", 12288))
    check_integer("intermediate_size", width)
    if raw.get("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        factor = raw.get("block_ffn_dim_multiplier", 1.0)
        multiple = raw.get("block_multiple_of", 256)
        if factor is not None:
            check_number("block_ffn_dim_multiplier", factor, maximum=1024)
            check_integer("block_multiple_of", multiple)
            width = -(-int(factor * width) // multiple) * multiple
    return {**_with_tie(raw), "intermediate_size": width}


def _read_lfm2_moe(raw: ConfigJson) -> ConfigJson:
    count = raw.get("num_hidden_layers", 1)
    dense = raw.get("num_dense_layers", 2)
    check_layer_count(count)
    check_integer("num_dense_layers", dense, minimum=0)
    if not raw.get("layer_types"):
        raise LitCacheError("layer_types is missing. Restore the original file.")
    return {**_with_tie(raw), "derived_dense_layers": list(range(min(dense, count)))}


LFM2 = Family(
    model_type="lfm2",
    architecture="Lfm2ForCausalLM",
    layout=recurrent_layouts.lfm2,
    settings=SIZES
    | context(128000)
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "head_dim": ("head_size", None),
        "norm_eps": ("norm_eps", 1e-5),
        "conv_L_cache": ("conv_size", 3),
        "conv_bias": ("conv_bias", False),
    },
    fixed={"norm_qk": "head"},
    layer_types={FULL: "attention", "conv": "conv"},
    default_layers=_layers,
    rope_defaults={"rope_theta": 1e6},
    before_read=_read_lfm2,
    before_write=lambda raw: {**raw, "block_auto_adjust_ff_dim": False},
    saves_other_models=False,
)
LFM2_MOE = replace(
    LFM2,
    model_type="lfm2_moe",
    architecture="Lfm2MoeForCausalLM",
    settings={
        **LFM2.settings,
        "num_experts": ("n_expert", NEEDED),
        "num_experts_per_tok": ("n_expert_per_token", NEEDED),
        "moe_intermediate_size": ("moe_intermediate_size", NEEDED),
        "derived_dense_layers": ("dense_mlp_layers", ()),
        "use_expert_bias": ("moe_selection_bias", True),
        "routed_scaling_factor": ("moe_scale", 1.0),
        "norm_topk_prob": ("moe_renormalize", True),
    },
    fixed={**LFM2.fixed, "moe_router": "sigmoid", "moe_renormalize_eps": 1e-6},
    before_read=_read_lfm2_moe,
    before_write=lambda raw: {**raw, "num_dense_layers": len(raw["derived_dense_layers"])},
)

FAMILIES = (LFM2, LFM2_MOE)
