"""The families whose blocks all have softmax attention and one MLP."""

from collections.abc import Sequence
from dataclasses import replace

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import (
    BIASED,
    COMMON,
    FULL,
    SIZES,
    SLIDING,
    WINDOW,
    WINDOWED_LAYERS,
    context,
    full_attention_every,
    without,
)
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import LitCacheError
from litcache.model.rope import ORIGINAL_LENGTH


def _all_layers_alike(raw: ConfigJson, count: int) -> Sequence[str]:
    return [SLIDING if raw["sliding_window"] else FULL]


def _qwen_layers(raw: ConfigJson, count: int) -> Sequence[str]:
    if not raw.get("use_sliding_window") or not raw.get("sliding_window", 4096):
        return [FULL]
    first_sliding = raw.get("max_window_layers", 28)
    return [FULL if index < first_sliding else SLIDING for index in range(count)]


def _read_gemma3(raw: ConfigJson) -> ConfigJson:
    """Moves the older RoPE settings into the entry for each layer type."""
    given = raw.get("rope_parameters") or {}
    if given.keys() - {FULL, SLIDING}:
        raise LitCacheError(f"rope_parameters must have an entry for {FULL} and one for {SLIDING}.")
    full = {"rope_theta": raw.get("rope_theta", 1e6), **(given.get(FULL) or {}), **(raw.get("rope_scaling") or {})}
    local = {"rope_theta": raw.get("rope_local_base_freq", 1e4), **(given.get(SLIDING) or {})}
    return {**raw, "rope_scaling": None, "rope_parameters": {FULL: full, SLIDING: local}}


def _read_phi3(raw: ConfigJson) -> ConfigJson:
    if len(set(raw.get("layer_types") or ())) > 1:
        raise LitCacheError("mixed layer_types are not supported for phi3 models.")
    rope = dict(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    return {"sliding_window": None, ORIGINAL_LENGTH: 4096, **without(raw, "layer_types"), "rope_scaling": rope}


def _write_phi3(raw: ConfigJson) -> ConfigJson:
    length = raw["rope_parameters"].get(ORIGINAL_LENGTH, raw["max_position_embeddings"])
    return {**without(raw, "layer_types"), ORIGINAL_LENGTH: length}


def _read_neox(raw: ConfigJson) -> ConfigJson:
    old = {"rope_theta": raw.get("rotary_emb_base", 10000), "partial_rotary_factor": raw.get("rotary_pct", 0.25)}
    return {**raw, **old}


def _write_neox(raw: ConfigJson) -> ConfigJson:
    return {**raw, "rotary_emb_base": raw["rope_theta"], "rotary_pct": raw["partial_rotary_factor"]}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    layout=layouts.llama,
    settings=BIASED | {"mlp_bias": ("mlp_bias", False)},
)
MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    layout=layouts.llama,
    settings=COMMON | WINDOW | context(131072),
    layer_types=WINDOWED_LAYERS,
    default_layers=_all_layers_alike,
    before_read=lambda raw: {"sliding_window": 4096, **raw},
    before_write=lambda raw: without(raw, "layer_types"),
)
QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    layout=layouts.llama,
    settings=COMMON | WINDOW | context(32768),
    fixed={"attn_bias": True, "attn_proj_bias": False},
    layer_types=WINDOWED_LAYERS,
    default_layers=_qwen_layers,
    before_write=lambda raw: {**raw, "use_sliding_window": raw["sliding_window"] is not None},
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings=BIASED | WINDOW | context(32768) | {"head_dim": ("head_size", 128)},
    fixed={"norm_qk": "head"},
)
GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    layout=layouts.gemma3,
    settings=without(BIASED, "hidden_act")
    | WINDOW
    | context(131072)
    | {
        "head_dim": ("head_size", 256),
        "hidden_activation": ("mlp_activation", "gelu_pytorch_tanh"),
        "query_pre_attn_scalar": ("attention_scores_scalar", 256),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    fixed={"scale_embeddings": True, "norm_unit_offset": True, "norm_placement": "both", "norm_qk": "head"},
    layer_types=WINDOWED_LAYERS,
    default_layers=full_attention_every("sliding_window_pattern", 6, SLIDING),
    before_read=_read_gemma3,
)
PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    layout=layouts.phi3,
    settings=COMMON | WINDOW | context(4096) | {"rms_norm_eps": ("norm_eps", 1e-5)},
    rope_defaults={"partial_rotary_factor": 1.0},
    before_read=_read_phi3,
    before_write=_write_phi3,
)
GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    layout=layouts.gpt_neox,
    settings=SIZES
    | {
        "hidden_act": ("mlp_activation", "gelu"),
        "layer_norm_eps": ("norm_eps", 1e-5),
        "attention_bias": ("attn_bias", True),
        "use_parallel_residual": ("parallel_residual", True),
    },
    fixed={"norm_class_name": "LayerNorm", "mlp_gated": False, "mlp_bias": True},
    rope_defaults={"partial_rotary_factor": 0.25},
    before_read=_read_neox,
    before_write=_write_neox,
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

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, GEMMA3, PHI3, GPT_NEOX, GPT2)
