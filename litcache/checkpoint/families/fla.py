"""flash-linear-attention's own Gated DeltaNet. The defaults are those of its config class."""

from litcache.checkpoint import recurrent_layouts
from litcache.checkpoint.families.common import LINEAR, silu_only
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import check_choice, check_integer, check_number

_MLP_MULTIPLE = 256


def _read_gated_deltanet(raw: ConfigJson) -> ConfigJson:
    """Works out the two sizes that the file gives as ratios."""
    for key, only_value in (("use_gate", True), ("use_short_conv", True), ("attn", None), ("attnres_block_size", None)):
        check_choice(key, raw.get(key, only_value), [only_value])
    width = raw.get("hidden_size", 2048)
    head_size = raw.get("head_dim", 256)
    mlp_ratio = raw.get("hidden_ratio") or 4
    value_ratio = raw.get("expand_v", 2)
    check_integer("hidden_size", width)
    check_integer("head_dim", head_size)
    check_number("hidden_ratio", mlp_ratio, maximum=1024)
    check_number("expand_v", value_ratio, minimum=1 / head_size, maximum=1024)
    rounded_up = -(-int(width * mlp_ratio * 2 / 3) // _MLP_MULTIPLE) * _MLP_MULTIPLE
    activation = raw.get("output_gate_activation", "swish")
    check_choice("output_gate_activation", activation, ("swish", "silu", "sigmoid"))
    return {
        **silu_only(raw),
        "intermediate_size": raw.get("intermediate_size") or rounded_up,
        "derived_value_size": round(head_size * value_ratio),
        "output_gate_activation": "sigmoid" if activation == "sigmoid" else "silu",
    }


def _write_gated_deltanet(raw: ConfigJson) -> ConfigJson:
    return {**raw, "expand_v": raw["derived_value_size"] / raw["head_dim"]}


GATED_DELTANET = Family(
    model_type="gated_deltanet",
    architecture="GatedDeltaNetForCausalLM",
    layout=recurrent_layouts.gated_deltanet,
    settings={
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("n_embd", 2048),
        "num_hidden_layers": ("n_layer", 21),
        "intermediate_size": ("intermediate_size", None),
        "max_position_embeddings": ("block_size", 2048),
        "tie_word_embeddings": ("tie_embeddings", False),
        "norm_eps": ("norm_eps", 1e-6),
        "num_heads": ("delta_key_heads", 6),
        "num_v_heads": ("delta_value_heads", None),
        "head_dim": ("delta_key_size", 256),
        "derived_value_size": ("delta_value_size", None),
        "conv_size": ("delta_conv_size", 4),
        "allow_neg_eigval": ("delta_negative_eigenvalues", False),
        "output_gate_activation": ("delta_output_gate", None),
    },
    fixed={"rope_base": None},
    layer_types={LINEAR: "gdn"},
    default_layers=lambda raw, count: [LINEAR],
    rope_defaults=None,
    before_read=_read_gated_deltanet,
    before_write=_write_gated_deltanet,
    saves_other_models=False,
)

FAMILIES = (GATED_DELTANET,)
