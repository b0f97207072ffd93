"""The Hugging Face families. The defaults are those of transformers' config classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from litcache.checkpoint import layouts
from litcache.checkpoint.family import NEEDED, ConfigJson, Family, LayerRule, check_layer_count
from litcache.errors import LitCacheError, check_integer
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH

# transformers' layer types, and for each kind of model the ones of ours that they stand for.
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_LINEAR = "linear_attention"
_WINDOWED_LAYERS = {_FULL: "attention", _SLIDING: "sliding_attention"}
_GDN_LAYERS = {_FULL: "attention", _LINEAR: "gdn"}

# Groups of settings that families share: from a key of config.json to our field and the key's default.
_SIZES = {
    "vocab_size": ("vocab_size", NEEDED),
    "hidden_size": ("n_embd", NEEDED),
    "num_hidden_layers": ("n_layer", NEEDED),
    "num_attention_heads": ("n_head", NEEDED),
    "intermediate_size": ("intermediate_size", NEEDED),
    "max_position_embeddings": ("block_size", 2048),
    "tie_word_embeddings": ("tie_embeddings", False),
}
_COMMON = _SIZES | {
    "num_key_value_heads": ("n_query_groups", None),
    "head_dim": ("head_size", None),
    "hidden_act": ("mlp_activation", "silu"),
    "rms_norm_eps": ("norm_eps", 1e-6),
}
_BIASED = _COMMON | {"attention_bias": ("attn_bias", False)}
_WINDOW = {"sliding_window": ("sliding_window_size", 4096)}
_DELTA = {
    "linear_num_key_heads": ("delta_key_heads", NEEDED),
    "linear_num_value_heads": ("delta_value_heads", NEEDED),
    "linear_key_head_dim": ("delta_key_size", NEEDED),
    "linear_value_head_dim": ("delta_value_size", NEEDED),
    "linear_conv_kernel_dim": ("delta_conv_size", 4),
}
_EXPERTS = {
    "num_experts": ("n_expert", NEEDED),
    "num_experts_per_tok": ("n_expert_per_token", NEEDED),
    "moe_intermediate_size": ("moe_intermediate_size", NEEDED),
    "shared_expert_intermediate_size": ("shared_expert_size", NEEDED),
}


def _context(length: int) -> dict[str, tuple[str, Any]]:
    return {"max_position_embeddings": ("block_size", length)}


def _without(settings: Mapping[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != unwanted}


def _full_attention_every(key: str, default: int, otherwise: str) -> LayerRule:
    """The rule that every so many layers, as the setting `key` says, one has full attention."""

    def layers(raw: ConfigJson, count: int) -> Sequence[str]:
        interval = raw.get(key, default)
        check_integer(key, interval)
        return [_FULL if number % interval == 0 else otherwise for number in range(1, count + 1)]

    return layers


def _all_layers_alike(raw: ConfigJson, count: int) -> Sequence[str]:
    return [_SLIDING if raw["sliding_window"] else _FULL]


def _qwen_layers(raw: ConfigJson, count: int) -> Sequence[str]:
    if not raw.get("use_sliding_window") or not raw.get("sliding_window", 4096):
        return [_FULL]
    first_sliding = raw.get("max_window_layers", 28)
    return [_FULL if index < first_sliding else _SLIDING for index in range(count)]


def _silu_only(raw: ConfigJson) -> ConfigJson:
    """Refuses other activations, since in a hybrid the setting also applies to the convolution."""
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LitCacheError(f"hidden_act={raw['hidden_act']} is not supported in a model with delta-rule layers.")
    return raw


def _qwen3_next_settings(raw: ConfigJson) -> ConfigJson:
    """Folds the two ways of saying which layers have no experts into one list."""
    count = raw.get("num_hidden_layers", 1)
    check_layer_count(count)
    step = raw.get("decoder_sparse_step", 1)
    check_integer("decoder_sparse_step", step)
    listed = raw.get("mlp_only_layers") or ()
    dense = [index for index in range(count) if index in listed or (index + 1) % step != 0]
    return {**_silu_only(raw), "mlp_only_layers": dense}


def _gemma3_settings(raw: ConfigJson) -> ConfigJson:
    """Moves the older RoPE settings into the entry for each layer type."""
    given = raw.get("rope_parameters") or {}
    if given.keys() - {_FULL, _SLIDING}:
        raise LitCacheError(f"rope_parameters must have an entry for {_FULL} and one for {_SLIDING}.")
    full = {"rope_theta": raw.get("rope_theta", 1e6), **(given.get(_FULL) or {}), **(raw.get("rope_scaling") or {})}
    local = {"rope_theta": raw.get("rope_local_base_freq", 1e4), **(given.get(_SLIDING) or {})}
    return {**raw, "rope_scaling": None, "rope_parameters": {_FULL: full, _SLIDING: local}}


def _phi3_settings(raw: ConfigJson) -> ConfigJson:
    if len(set(raw.get("layer_types") or ())) > 1:
        raise LitCacheError("mixed layer_types are not supported for phi3 models.")
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    return {"sliding_window": None, ORIGINAL_LENGTH: 4096, **_without(raw, "layer_types"), "rope_scaling": rope}


def _phi3_file(raw: ConfigJson) -> ConfigJson:
    length = raw["rope_parameters"].get(ORIGINAL_LENGTH, raw["max_position_embeddings"])
    return {**_without(raw, "layer_types"), ORIGINAL_LENGTH: length}


def _neox_settings(raw: ConfigJson) -> ConfigJson:
    old = {"rope_theta": raw.get("rotary_emb_base", 10000), "partial_rotary_factor": raw.get("rotary_pct", 0.25)}
    return {**raw, **old}


def _neox_file(raw: ConfigJson) -> ConfigJson:
    return {**raw, "rotary_emb_base": raw["rope_theta"], "rotary_pct": raw["partial_rotary_factor"]}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    layout=layouts.llama,
    settings=_BIASED | {"mlp_bias": ("mlp_bias", False)},
)
MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    layout=layouts.llama,
    settings=_COMMON | _WINDOW | _context(131072),
    layer_types=_WINDOWED_LAYERS,
    default_layers=_all_layers_alike,
    prepare=lambda raw: {"sliding_window": 4096, **raw},
    finish=lambda raw: _without(raw, "layer_types"),
)
QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    layout=layouts.llama,
    settings=_COMMON | _WINDOW | _context(32768),
    fixed={"attn_bias": True, "attn_proj_bias": False},
    layer_types=_WINDOWED_LAYERS,
    default_layers=_qwen_layers,
    finish=lambda raw: {**raw, "use_sliding_window": raw["sliding_window"] is not None},
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings=_BIASED | _WINDOW | _context(32768) | {"head_dim": ("head_size", 128)},
    fixed={"norm_qk": "head"},
)
GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    layout=layouts.gemma3,
    settings=_without(_BIASED, "hidden_act")
    | _WINDOW
    | _context(131072)
    | {
        "head_dim": ("head_size", 256),
        "hidden_activation": ("mlp_activation", "gelu_pytorch_tanh"),
        "query_pre_attn_scalar": ("attention_scores_scalar", 256),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    fixed={"scale_embeddings": True, "norm_unit_offset": True, "norm_placement": "both", "norm_qk": "head"},
    layer_types=_WINDOWED_LAYERS,
    default_layers=_full_attention_every("sliding_window_pattern", 6, _SLIDING),
    prepare=_gemma3_settings,
)
PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    layout=layouts.phi3,
    settings=_COMMON | _WINDOW | _context(4096) | {"rms_norm_eps": ("norm_eps", 1e-5)},
    rope_defaults={"partial_rotary_factor": 1.0},
    prepare=_phi3_settings,
    finish=_phi3_file,
)
GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    layout=layouts.gpt_neox,
    settings=_SIZES
    | {
        "hidden_act": ("mlp_activation", "gelu"),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "attention_bias": ("attn_bias", True),
        "use_parallel_residual": ("parallel_residual", True),
    },
    fixed={"norm_class_name": "LayerNorm", "mlp_gated": False, "mlp_bias": True},
    rope_defaults={"partial_rotary_factor": 0.25},
    prepare=_neox_settings,
    finish=_neox_file,
    renames=[(r"^lm_head\.", "embed_out.")],
    skipped=r"rotary_emb\.inv_freq$|\.attention\.(masked_)?bias$",
)
GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    layout=layouts.gpt2,
    settings={
        "vocab_size": ("vocab_size", 50257),
        "n_embd": ("n_embd", 768),
        "n_layer": ("n_layer", 12),
        "n_head": ("n_head", 12),
        "n_inner": ("intermediate_size", None),
        "n_positions": ("block_size", 1024),
        "activation_function": ("mlp_activation", "gelu_new"),
        "layer_norm_epsilon": ("norm_eps", 1e-5),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    fixed={**GPT_NEOX.fixed, "attn_bias": True, "learned_positions": True, "rope_base": None},
    rope_defaults=None,
    renames=[(r"^(?=(wte|wpe|h|ln_f)\.)", "transformer.")],
    skipped=r"\.attn\.(masked_)?bias$",
)
QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    layout=layouts.llama,
    settings=_BIASED | _DELTA | _context(32768) | {"head_dim": ("head_size", 256)},
    fixed={"norm_unit_offset": True, "norm_qk": "head", "attn_output_gate": True},
    layer_types=_GDN_LAYERS,
    default_layers=_full_attention_every("full_attention_interval", 4, _LINEAR),
    rope_defaults={"partial_rotary_factor": 0.25},
    prepare=_silu_only,
    renames=[(r"^model\.(language_model\.)+", "model.")],
    skipped=r"^(model\.)?(language_model\.)?(visual|mtp)\.",
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    settings=_without(QWEN3_5.settings, "intermediate_size") | _EXPERTS,
)
QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    layout=layouts.qwen3_next,
    settings={
        **QWEN3_5.settings,
        **_EXPERTS,
        "norm_topk_prob": ("moe_renormalize", True),
        "mlp_only_layers": ("dense_mlp_layers", ()),
    },
    prepare=_qwen3_next_settings,
)
OLMO_HYBRID = Family(
    model_type="olmo_hybrid",
    architecture="OlmoHybridForCausalLM",
    layout=layouts.olmo_hybrid,
    settings=_BIASED | _DELTA | _context(65536) | {"linear_allow_neg_eigval": ("delta_negative_eigenvalues", True)},
    fixed={"norm_placement": "post", "norm_qk": "all", "delta_norm_eps": 1e-5},
    layer_types=_GDN_LAYERS,
    default_layers=lambda raw, count: [_LINEAR] * min(3, count - 1) + [_FULL],
    prepare=_silu_only,
    renames=[
        (r"\.attention_layer_norm\.", ".input_layernorm."),
        (r"\.feedforward_layer_norm\.", ".post_attention_layernorm."),
    ],
)

FAMILIES = {
    family.model_type: family
    for family in (
        LLAMA,
        MISTRAL,
        QWEN2,
        QWEN3,
        GEMMA3,
        PHI3,
        GPT_NEOX,
        GPT2,
        QWEN3_5,
        QWEN3_5_MOE,
        QWEN3_NEXT,
        OLMO_HYBRID,
    )
}
# Multimodal files, of which only the text model is read.
MULTIMODAL = {"qwen3_5": QWEN3_5, "qwen3_5_moe": QWEN3_5_MOE}


def read_config(raw: ConfigJson) -> tuple[Family, Config]:
    """Finds the family of a config.json, and reads the file by it."""
    known = FAMILIES | MULTIMODAL
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in known:
        raise LitCacheError(f"model_type {model_type!r} is not supported. These are: {', '.join(sorted(known))}.")
    family = known[model_type]
    try:
        text_settings = raw.get("text_config") or raw
        for key in ("quantization_config", "quantization", "compression_config"):
            if raw.get(key) or text_settings.get(key):
                raise LitCacheError(f"it has a {key}: quantised checkpoints are not supported. Use the original model.")
        if raw.get("tie_word_embeddings"):  # a multimodal file may have it at either level
            text_settings = {**text_settings, "tie_word_embeddings": raw["tie_word_embeddings"]}
        return family, family.read(text_settings)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise LitCacheError(f"a setting has the wrong type ({error}). Restore the original file.") from error
