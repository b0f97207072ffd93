"""What a family of Hugging Face models is, and how its config.json maps to a `Config` and back."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from litcache.checkpoint.layouts import WeightLayout
from litcache.errors import LitCacheError, check_choice
from litcache.model.config import Config
from litcache.model.rope import ORIGINAL_LENGTH

ConfigJson = Mapping[str, Any]

NEEDED = object()  # in place of a default

_LAYER_TYPES = {"full_attention": "attention", "sliding_attention": "sliding_attention", "linear_attention": "gdn"}
_ACTIVATIONS = {
    "swish": "silu",
    "silu": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Settings that would change the arithmetic, with the values at which they do not. Null always passes.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "add_cross_attention": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "per_layer_config": ({}, []),
    "output_gate_type": ("silu", "swish"),
}
# Without effect on text: the multimodal sections of RoPE, and a note that some YaRN files carry.
_IDLE_ROPE_SETTINGS = ("mrope_section", "mrope_interleaved", "finetuned")


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    layout: WeightLayout
    settings: Mapping[str, tuple[str, Any]]  # config.json's key -> our field, and the key's default
    fixed: ConfigJson = field(default_factory=dict)  # our fields that the family does not vary
    layer_types: Sequence[str] = ("full_attention",)  # that it may have
    default_layers: Callable[[ConfigJson, int], Sequence[str]] = lambda raw, count: ["full_attention"]
    rope_defaults: ConfigJson | None = field(default_factory=dict)  # None: no RoPE
    prepare: Callable[[ConfigJson], ConfigJson] = dict  # rewrites old or implied settings before they are read
    finish: Callable[[ConfigJson], ConfigJson] = dict  # adds to a config.json being written
    renames: Sequence[tuple[str, str]] = ()  # from the names in other files to the layout's
    skipped: str = r"rotary_emb\.inv_freq$"  # tensors that are no part of the language model

    def canonical_name(self, name: str) -> str | None:
        if re.search(self.skipped, name):
            return None
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def read(self, raw: ConfigJson) -> Config:
        raw = self.prepare(raw)
        gated = {"attn_output_gate": (self.fixed.get("attn_output_gate", False),)}
        for key, neutral in (
            _NEUTRAL | gated | ({} if "sliding_window" in self.settings else {"sliding_window": ()})
        ).items():
            if raw.get(key) is not None and raw[key] not in neutral:
                raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported for {self.model_type} models.")
        values = dict(self.fixed)
        for key, (name, default) in self.settings.items():
            if raw.get(key) is None and default is NEEDED:
                raise LitCacheError(f"{key} is missing. Restore the original file.")
            if (value := raw.get(key, default)) is not None:
                values[name] = value
            if name == "mlp_activation":
                check_choice(key, value, _ACTIVATIONS)
                values[name] = _ACTIVATIONS[value]
        values.setdefault("attn_proj_bias", values.get("attn_bias", False))
        values["layer_types"] = self._read_layers(raw, values["n_layer"])
        if "sliding_attention" not in values["layer_types"]:
            values.pop("sliding_window_size", None)
        if self.rope_defaults is not None:
            values |= _read_all_rope(raw, self.rope_defaults, values)
        return Config(**values)

    def write(self, config: Config) -> dict[str, Any]:
        """Loses what the family cannot express: read the result back to find out."""
        raw: dict[str, Any] = {"model_type": self.model_type, "architectures": [self.architecture]}
        for key, (name, _) in self.settings.items():
            value = getattr(config, name)
            raw[key] = _reversed(_ACTIVATIONS)[value] if name == "mlp_activation" else value
        if self.rope_defaults is not None:
            partial = config.rotary_percentage != 1 or "partial_rotary_factor" in self.rope_defaults
            common = {"rope_type": "default"} | ({"partial_rotary_factor": config.rotary_percentage} if partial else {})
            full = common | {"rope_theta": config.rope_base} | (config.rope_scaling or {})
            local = common | {"rope_theta": config.rope_local_base} | (config.rope_local_scaling or {})
            both = {"full_attention": full, "sliding_attention": local}
            raw["rope_parameters"] = full if config.rope_local_base is None else both
            # transformers 4 would silently take its defaults without the older spelling.
            raw |= {key: value for key, value in full.items() if key in ("rope_theta", "partial_rotary_factor")}
            raw |= {"rope_scaling": config.rope_scaling} if config.rope_scaling else {}
            raw |= {} if config.rope_local_base is None else {"rope_local_base_freq": config.rope_local_base}
        if len(self.layer_types) > 1:
            raw["layer_types"] = [_reversed(_LAYER_TYPES).get(kind) for kind in config.layer_types]
        return dict(self.finish(raw))

    def _read_layers(self, raw: ConfigJson, count: int) -> list[str]:
        Config(n_layer=count)  # refuses an absurd count before a list that long is made
        names = raw.get("layer_types") or self.default_layers(raw, count)
        if raw.get("layer_types") and len(names) != count:
            raise LitCacheError(f"layer_types has {len(names)} entries for {count} layers. Restore the original file.")
        for name in names:
            check_choice("Each of layer_types", name, self.layer_types)
        return [_LAYER_TYPES[name] for name in names][:count]


def _reversed(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: theirs for theirs, ours in names.items()}


def _read_all_rope(raw: ConfigJson, defaults: ConfigJson, values: ConfigJson) -> dict[str, Any]:
    parameters = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    by_layer_type = bool(parameters.keys() & _LAYER_TYPES.keys())
    full = parameters.get("full_attention") if by_layer_type else parameters
    base, share, scaling = _read_rope(full, raw, defaults, values["block_size"])
    if share != 1 and "partial_rotary_factor" not in defaults:
        raise LitCacheError(f"partial_rotary_factor={share} is not supported for this family.")
    result = {"rope_base": base, "rotary_percentage": share, "rope_scaling": scaling}
    if by_layer_type and "sliding_attention" in values["layer_types"]:
        base, local_share, scaling = _read_rope(
            parameters.get("sliding_attention"), raw, defaults, values["block_size"]
        )
        if local_share != share or base is None or result["rope_base"] is None:
            raise LitCacheError("rope_parameters that rotate other dimensions in sliding layers are not supported.")
        result |= {"rope_local_base": base, "rope_local_scaling": scaling}
    return result


def _read_rope(
    given: ConfigJson | None, raw: ConfigJson, defaults: ConfigJson, length: int
) -> tuple[float | None, float, dict[str, Any] | None]:
    if given is None:
        return None, 1.0, None
    settings = {key: value for key, value in given.items() if key not in _IDLE_ROPE_SETTINGS}
    base = settings.pop("rope_theta", raw.get("rope_theta", defaults.get("rope_theta", 10000.0)))
    share = settings.pop("partial_rotary_factor", None) or raw.get("partial_rotary_factor")
    share = share or defaults.get("partial_rotary_factor", 1.0)
    old_name = settings.pop("type", None)
    kind = settings.pop("rope_type", old_name) or "default"
    scaling = {key: value for key, value in settings.items() if value is not None}
    if kind == "default":
        if unknown := scaling.keys() - {ORIGINAL_LENGTH}:
            raise LitCacheError(f"RoPE has {', '.join(sorted(unknown))}, but no rope_type that uses it. Give one.")
        return base, share, None
    if kind != "linear":
        scaling[ORIGINAL_LENGTH] = raw.get(ORIGINAL_LENGTH) or scaling.get(ORIGINAL_LENGTH) or length
    if kind in ("yarn", "longrope"):
        scaling.setdefault("factor", length / scaling[ORIGINAL_LENGTH])
    return base, share, scaling | {"rope_type": kind}
