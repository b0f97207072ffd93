"""The dense families that have their own way with positions."""

from collections.abc import Sequence
from dataclasses import replace

from litcache.checkpoint import layouts
from litcache.checkpoint.families.common import (
    BIASED,
    COMMON,
    FULL,
    SLIDING,
    WINDOW,
    WINDOWED_LAYERS,
    context,
    without,
)
from litcache.checkpoint.families.dense import GEMMA3, MISTRAL, QWEN2
from litcache.checkpoint.family import ConfigJson, Family, check_layer_count
from litcache.errors import LitCacheError, check_integer
from litcache.model.rope import ORIGINAL_LENGTH

_GROWTH = "llama_4_scaling_beta"
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL_LENGTH: 16384, _GROWTH: 0.1}
_MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0}


def _read_smollm3(raw: ConfigJson) -> ConfigJson:
    """Despite its name, no_rope_layers has a 1 for each layer that has RoPE. We list the indices of the others."""
    count = raw.get("num_hidden_layers", 1)
    check_layer_count(count)
    has_rope = raw.get("no_rope_layers")
    if has_rope is None:
        interval = raw.get("no_rope_layer_interval", 4)
        check_integer("no_rope_layer_interval", interval)
        has_rope = [number % interval != 0 for number in range(1, count + 1)]
    if len(has_rope) < count or any(flag not in (0, 1) for flag in has_rope):
        raise LitCacheError(
            f"no_rope_layers must have a 0 or a 1 for each of {count} layers. Restore the original file."
        )
    return {**raw, "derived_nope_layers": [index for index in range(count) if not has_rope[index]]}


def _smollm3_layers(raw: ConfigJson, count: int) -> Sequence[str]:
    has_window = raw.get("use_sliding_window") and raw.get("sliding_window")
    return [SLIDING if has_window and index in raw["derived_nope_layers"] else FULL for index in range(count)]


def _write_smollm3(raw: ConfigJson) -> ConfigJson:
    has_rope = [int(index not in raw["derived_nope_layers"]) for index in range(raw["num_hidden_layers"])]
    return {**QWEN2.before_write(raw), "no_rope_layers": has_rope}


def _read_ministral3(raw: ConfigJson) -> ConfigJson:
    """Takes the growth of the queries out of the RoPE settings, among which the file has it."""
    rope = without(raw.get("rope_scaling") or raw.get("rope_parameters") or _MINISTRAL_ROPE, "max_position_embeddings")
    growth = rope.pop(_GROWTH, 0)
    interval = rope.get(ORIGINAL_LENGTH) if growth else 1
    check_integer(ORIGINAL_LENGTH, interval)
    settings = {"rope_scaling": rope, "derived_growth": growth, "derived_growth_interval": interval}
    return {"sliding_window": None, **without(raw, "layer_types"), **settings}


def _write_ministral3(raw: ConfigJson) -> ConfigJson:
    rope = {ORIGINAL_LENGTH: raw["derived_growth_interval"], **raw["rope_parameters"], _GROWTH: raw["derived_growth"]}
    return {**without(raw, "layer_types"), "rope_parameters": rope, "rope_scaling": rope}


def _read_olmo3(raw: ConfigJson) -> ConfigJson:
    """In the older spelling there is one base for all layers, and only those with full attention are scaled."""
    base = raw.get("rope_theta", 5e5)
    return GEMMA3.before_read({**raw, "rope_theta": base, "rope_local_base_freq": base})


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    layout=layouts.llama,
    settings=BIASED
    | context(32768)
    | {
        "num_key_value_heads": ("n_query_groups", 4),
        "mlp_bias": ("mlp_bias", False),
        "tie_word_embeddings": ("tie_embeddings", True),
        "sliding_window": ("sliding_window_size", None),
        "derived_nope_layers": ("nope_layers", ()),
    },
    layer_types=WINDOWED_LAYERS,
    default_layers=_smollm3_layers,
    rope_defaults={"rope_theta": 2e6},
    before_read=_read_smollm3,
    before_write=_write_smollm3,
)
MINISTRAL3 = replace(
    MISTRAL,
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    settings=COMMON
    | WINDOW
    | context(262144)
    | {
        "num_key_value_heads": ("n_query_groups", 8),
        "head_dim": ("head_size", 128),
        "rms_norm_eps": ("norm_eps", 1e-5),
        "derived_growth": ("query_growth", 0.0),
        "derived_growth_interval": ("query_growth_interval", 1),
    },
    before_read=_read_ministral3,
    before_write=_write_ministral3,
)
OLMO3 = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    layout=layouts.olmo_hybrid,
    settings=BIASED | WINDOW | {"rms_norm_eps": ("norm_eps", 1e-5)},
    fixed={"norm_placement": "post", "norm_qk": "all"},
    layer_types=WINDOWED_LAYERS,
    default_layers=lambda raw, count: [SLIDING, SLIDING, SLIDING, FULL],
    before_read=_read_olmo3,
    before_write=lambda raw: without(raw, "rope_local_base_freq"),
)

FAMILIES = (SMOLLM3, MINISTRAL3, OLMO3)
