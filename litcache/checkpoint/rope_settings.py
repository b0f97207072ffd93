"""RoPE as a config.json describes it, in the spellings of both transformers 4 and 5."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH

# Without effect on text: the multimodal sections of RoPE, and a note that some YaRN files carry.
_IDLE = ("mrope_section", "mrope_interleaved", "finetuned")


class _RopeSettings(NamedTuple):
    """The RoPE of one type of layer."""

    base: float | None  # None: no RoPE
    rotated_share: float  # of each head's dimensions
    scaling: dict[str, Any] | None


def read_rope_settings(
    raw: Mapping[str, Any], defaults: Mapping[str, Any], context_length: int, has_sliding_layers: bool
) -> dict[str, Any]:
    """The RoPE fields of `Config`, from a config.json and its family's defaults."""
    parameters = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    by_layer_type = any(key.endswith("_attention") for key in parameters.keys())  # noqa: SIM118  (refuses a list)
    full = _read(parameters.get("full_attention") if by_layer_type else parameters, raw, defaults, context_length)
    if full.rotated_share != 1 and "partial_rotary_factor" not in defaults:
        raise LitCacheError(f"partial_rotary_factor={full.rotated_share} is not supported for this family.")
    fields = {"rope_base": full.base, "rotary_percentage": full.rotated_share, "rope_scaling": full.scaling}
    if by_layer_type and has_sliding_layers:
        local = _read(parameters.get("sliding_attention"), raw, defaults, context_length)
        if local.rotated_share != full.rotated_share or local.base is None or full.base is None:
            raise LitCacheError("rope_parameters that rotate other dimensions in sliding layers are not supported.")
        fields |= {"rope_local_base": local.base, "rope_local_scaling": local.scaling}
    return fields


def write_rope_settings(config: Config, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE keys of a config.json. Without the older spelling, transformers 4 would silently take its defaults."""
    share = {}
    if config.rotary_percentage != 1 or "partial_rotary_factor" in defaults:
        share = {"partial_rotary_factor": config.rotary_percentage}
    full = {"rope_type": "default", **share, "rope_theta": config.rope_base, **(config.rope_scaling or {})}
    raw: dict[str, Any] = {"rope_parameters": full, **share, "rope_theta": config.rope_base}
    if config.rope_scaling:
        raw["rope_scaling"] = config.rope_scaling
    if config.rope_local_base is not None:
        local = {"rope_type": "default", **share, "rope_theta": config.rope_local_base}
        local |= config.rope_local_scaling or {}
        raw["rope_parameters"] = {"full_attention": full, "sliding_attention": local}
        raw["rope_local_base_freq"] = config.rope_local_base
    return raw


def _read(
    parameters: Mapping[str, Any] | None, raw: Mapping[str, Any], defaults: Mapping[str, Any], context_length: int
) -> _RopeSettings:
    """Reads the RoPE of one type of layer.

    A setting comes from `parameters`, else from the top level of the file, else from the family's defaults.
    """
    if parameters is None:
        return _RopeSettings(None, 1.0, None)
    settings = {key: value for key, value in parameters.items() if key not in _IDLE}
    base = settings.pop("rope_theta", raw.get("rope_theta", defaults.get("rope_theta", 10000.0)))
    share = settings.pop("partial_rotary_factor", None) or raw.get("partial_rotary_factor")
    share = share or defaults.get("partial_rotary_factor", 1.0)
    older_spelling = settings.pop("type", None)
    rope_type = settings.pop("rope_type", older_spelling) or "default"
    scaling = {key: value for key, value in settings.items() if value is not None}
    if rope_type == "default":
        if unknown := scaling.keys() - {ORIGINAL_LENGTH}:
            raise LitCacheError(f"RoPE has {', '.join(sorted(unknown))}, but no rope_type that uses it. Give one.")
        return _RopeSettings(base, share, None)

    if rope_type == "proportional":  # its pairs span the whole head, whatever share of them turns
        return _RopeSettings(base, 1.0, scaling | {"rope_type": rope_type, "partial_rotary_factor": share})
    if rope_type != "linear":
        scaling[ORIGINAL_LENGTH] = raw.get(ORIGINAL_LENGTH) or scaling.get(ORIGINAL_LENGTH) or context_length
    if rope_type in ("yarn", "longrope"):
        scaling.setdefault("factor", context_length / scaling[ORIGINAL_LENGTH])
    if rope_type == "yarn" and scaling.pop("attn_factor", 1) != 1:
        warnings.warn(
            "YaRN's attn_factor in config.json is ignored, as transformers ignores it. "
            "To set the amplitude yourself, give attention_factor in its place.",
            stacklevel=1,
        )
    return _RopeSettings(base, share, scaling | {"rope_type": rope_type})
