"""The settings and rules that several families share."""

from collections.abc import Mapping, Sequence
from typing import Any

from litcache.checkpoint.family import NEEDED, ConfigJson, LayerRule, check_layer_count
from litcache.errors import LitCacheError, check_integer, check_number

# transformers' layer types, and for each kind of model the ones of ours that they stand for.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
WINDOWED_LAYERS = {FULL: "attention", SLIDING: "sliding_attention"}

# Groups of settings that families share: from a key of config.json to our field and the key's default.
SIZES = {
    "vocab_size": ("vocab_size", NEEDED),
    "hidden_size": ("n_embd", NEEDED),
    "num_hidden_layers": ("n_layer", NEEDED),
    "num_attention_heads": ("n_head", NEEDED),
    "intermediate_size": ("intermediate_size", NEEDED),
    "max_position_embeddings": ("block_size", 2048),
    "tie_word_embeddings": ("tie_embeddings", False),
}
COMMON = SIZES | {
    "num_key_value_heads": ("n_query_groups", None),
    "head_dim": ("head_size", None),
    "hidden_act": ("mlp_activation", "silu"),
    "rms_norm_eps": ("norm_eps", 1e-6),
}
BIASED = COMMON | {"attention_bias": ("attn_bias", False)}
WINDOW = {"sliding_window": ("sliding_window_size", 4096)}
MULTIPLIERS = {"derived_multipliers": ("multipliers", None), "derived_scores_scalar": ("attention_scores_scalar", None)}
EXPERTS = {
    "num_experts": ("n_expert", NEEDED),
    "num_experts_per_tok": ("n_expert_per_token", NEEDED),
    "moe_intermediate_size": ("moe_intermediate_size", NEEDED),
    "shared_expert_intermediate_size": ("shared_expert_size", NEEDED),
}


def context(length: int) -> dict[str, tuple[str, Any]]:
    """The setting for the context's length, with this default."""
    return {"max_position_embeddings": ("block_size", length)}


def without(settings: Mapping[str, Any], *unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in unwanted}


def full_attention_every(key: str, default: int, otherwise: str) -> LayerRule:
    """The rule that every so many layers, as the setting `key` says, one has full attention."""

    def layers(raw: ConfigJson, count: int) -> Sequence[str]:
        interval = raw.get(key, default)
        check_integer(key, interval)
        return [FULL if number % interval == 0 else otherwise for number in range(1, count + 1)]

    return layers


def silu_only(raw: ConfigJson) -> ConfigJson:
    """Refuses other activations, since in a hybrid the setting also applies to the convolution."""
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise LitCacheError(f"hidden_act={raw['hidden_act']} is not supported in a model with recurrent layers.")
    return raw


def list_dense_layers(raw: ConfigJson) -> ConfigJson:
    """Folds Qwen's two ways of saying which layers have no experts into one list."""
    count = raw.get("num_hidden_layers", 1)
    check_layer_count(count)
    step = raw.get("decoder_sparse_step", 1)
    check_integer("decoder_sparse_step", step)
    listed = raw.get("mlp_only_layers") or ()
    dense = [index for index in range(count) if index in listed or (index + 1) % step != 0]
    return {**raw, "mlp_only_layers": dense}


def positive_multiplier(raw: ConfigJson, key: str) -> float:
    value: float = raw.get(key, 1.0)
    check_number(key, value, minimum=1e-30, maximum=1e30)
    return value


def scores_scalar(scale: float) -> float:
    """The `attention_scores_scalar` that gives this scale, rounded so that it survives being written and read."""
    return float(f"{scale**-2:.12g}")
