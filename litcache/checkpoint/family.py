"""What a family of Hugging Face models is, and how its config.json maps to a `Config` and back."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from litcache.checkpoint.layouts import WeightLayout
from litcache.checkpoint.rope_settings import read_rope_settings, write_rope_settings
from litcache.errors import LitCacheError, check_choice
from litcache.model.config import Config

ConfigJson = Mapping[str, Any]  # the contents of a config.json
LayerRule = Callable[[ConfigJson, int], Sequence[str]]  # from the settings and the number of layers, to their types

NEEDED = object()  # in place of a default, for a setting that the file must have
_DERIVED_PREFIX = "derived_"  # see `Family.settings`

# From transformers' names to ours. Where several mean the same, the last is the one that is written.
_ACTIVATIONS = {
    "swish": "silu",
    "silu": "silu",
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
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


def unchanged(raw: ConfigJson) -> ConfigJson:
    """The `before_read` or `before_write` of a family that needs none."""
    return raw


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers: how its config.json and its weights correspond to ours.

    Attributes:
        architecture: The name of transformers' class.
        layout: Declares the names and the arrangement of its weights.
        settings: From a key of config.json to our `Config` field and the key's default. A key that begins with
            `derived_` is in no file: `before_read` works it out from real keys, and `before_write` turns it back into
            them. `write` then drops it.
        fixed: Values of `Config` fields that hold unless one of `settings` gives the field a value.
        layer_types: From the layer types that its config.json may list to ours.
        default_layers: Gives the layer types of a file that lists none. A short pattern is repeated.
        rope_defaults: The defaults of its RoPE settings, or None if it has no RoPE.
        before_read: Rewrites old or implied settings, and adds the derived ones.
        before_write: Adds, removes and renames keys of a config.json that is about to be written.
        renames: Patterns and replacements that turn the tensor names of other files into the layout's.
        skipped: A pattern for the tensors that are no part of the language model.
        also_skipped: Gives more such patterns, which depend on the config.
        has_mtp: Whether the skipped tensors may include a head for multi-token prediction, in Qwen's layout.
        unread_mtp: A pattern for the tensors of such a head in another layout, in which {n_layer} stands for the
            number of layers. They are skipped too, and saving warns that they are lost.
        peft_prefixes: How the layout's names begin, and how they do in PEFT, if transformers renames its modules.
        saves_other_models: Whether a model that was not loaded as this family is saved as it, if it fits.
    """

    model_type: str
    architecture: str
    layout: WeightLayout
    settings: Mapping[str, tuple[str, Any]]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    layer_types: Mapping[str, str] = field(default_factory=lambda: {"full_attention": "attention"})
    default_layers: LayerRule = lambda raw, count: ["full_attention"]
    rope_defaults: ConfigJson | None = field(default_factory=dict)
    before_read: Callable[[ConfigJson], ConfigJson] = unchanged
    before_write: Callable[[ConfigJson], ConfigJson] = unchanged
    renames: Sequence[tuple[str, str]] = ()
    skipped: str = r"rotary_emb\.inv_freq$"
    also_skipped: Callable[[Config], Sequence[str]] = lambda config: ()
    has_mtp: bool = False
    unread_mtp: str | None = None
    peft_prefixes: tuple[str, str] | None = None
    saves_other_models: bool = True

    def for_config(self, config: Config) -> "Family":
        """The same family, with patterns for all the tensors that are skipped in a model of this config."""
        unread_mtp = self.unread_mtp and self.unread_mtp.format(n_layer=config.n_layer)
        patterns = filter(None, [self.skipped, unread_mtp, *self.also_skipped(config)])
        return replace(self, skipped="|".join(patterns), unread_mtp=unread_mtp)

    def is_unread_mtp(self, name: str) -> bool:
        """Whether a tensor of a file belongs to a head for multi-token prediction that is not read."""
        return bool(self.unread_mtp and re.search(self.unread_mtp, name))

    def canonical_name(self, name: str) -> str | None:
        """The layout's name for a tensor of a file, or None if the tensor is to be skipped."""
        if re.search(self.skipped, name):
            return None
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name

    def read(self, raw: ConfigJson) -> Config:
        """Translates a config.json, and refuses by name what `Config` cannot express."""
        raw = self.before_read(raw)
        self._refuse_unsupported(raw)
        values = {**self.fixed, **self._read_settings(raw)}
        values.setdefault("attn_proj_bias", values.get("attn_bias", False))
        values["layer_types"] = self._read_layer_types(raw, values["n_layer"])
        has_sliding_layers = "sliding_attention" in values["layer_types"]
        if not has_sliding_layers:
            values.pop("sliding_window_size", None)
        if self.rope_defaults is not None:
            values |= read_rope_settings(raw, self.rope_defaults, values["block_size"], has_sliding_layers)
        return Config(**values)

    def write(self, config: Config) -> dict[str, Any]:
        """Makes a config.json. It loses what the family cannot express: read the result back to find out."""
        raw: dict[str, Any] = {"model_type": self.model_type, "architectures": [self.architecture]}
        for key, (name, _) in self.settings.items():
            value = getattr(config, name)
            raw[key] = _reversed(_ACTIVATIONS)[value] if name == "mlp_activation" else value
        if self.rope_defaults is not None:
            raw |= write_rope_settings(config, self.rope_defaults)
        if len(self.layer_types) > 1:
            their_names = _reversed(self.layer_types)
            raw["layer_types"] = [their_names.get(layer_type) for layer_type in config.layer_types]
        written = self.before_write(raw)
        return {key: value for key, value in written.items() if not key.startswith(_DERIVED_PREFIX)}

    def _refuse_unsupported(self, raw: ConfigJson) -> None:
        neutral = {key: values for key, values in _NEUTRAL.items() if key not in self.settings}
        neutral["attn_output_gate"] = (self.fixed.get("attn_output_gate", False),)
        if "sliding_window" not in self.settings:
            neutral["sliding_window"] = ()
        for key, harmless_values in neutral.items():
            if raw.get(key) is not None and raw[key] not in harmless_values:
                raise LitCacheError(f"{key}={str(raw[key])[:60]} is not supported for {self.model_type} models.")

    def _read_settings(self, raw: ConfigJson) -> dict[str, Any]:
        values = {}
        for key, (name, default) in self.settings.items():
            if raw.get(key) is None and default is NEEDED:
                raise LitCacheError(f"{key} is missing. Restore the original file.")
            value = raw.get(key, default)
            if value is None and name in ("n_layer", "block_size"):
                raise LitCacheError(f"{key} cannot be null. Restore the original file.")
            if name == "mlp_activation":
                check_choice(key, value, _ACTIVATIONS)
                value = _ACTIVATIONS[value]
            if value is not None:
                values[name] = value
        return values

    def _read_layer_types(self, raw: ConfigJson, count: int) -> list[str]:
        check_layer_count(count)
        names = raw.get("layer_types")
        if not names:
            names = self.default_layers(raw, count)[:count]
        elif len(names) != count:
            raise LitCacheError(f"layer_types has {len(names)} entries for {count} layers. Restore the original file.")
        for name in names:
            check_choice("Each of layer_types", name, self.layer_types)
        return [self.layer_types[name] for name in names]


def check_layer_count(count: int) -> None:
    """Refuses an absurd number of layers before a list that long is made."""
    Config(n_layer=count)


def _reversed(names: Mapping[str, str]) -> dict[str, str]:
    return {ours: theirs for theirs, ours in names.items()}
