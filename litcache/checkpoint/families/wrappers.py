"""Multimodal files, of which only the text model is read.

One rule serves all: the settings are under `text_config`, the text model's tensors have `language_model` somewhere in
their prefix, and the towers are skipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from litcache.checkpoint.families import delta, dense, experts, gemma4, positions
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import check_choice

_TOWERS = r"^(model\.)?(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
_TEXT_PREFIXES = [
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language_model\.)+(model\.)?", "model."),
]


@dataclass(frozen=True)
class Wrapper:
    """A `model_type` that holds a text model beside others.

    Attributes:
        architecture: The name of transformers' class, if it has one.
        families: Those that its text model may be of. The first is the default.
        defaults: For what `text_config` leaves out, where the family has no default or another.
        fixed: Settings of the family that this text model does not read from the file.
        is_tied: The default of the outer `tie_word_embeddings`.
    """

    architecture: str | None
    families: Sequence[Family]
    defaults: ConfigJson = field(default_factory=dict)
    fixed: ConfigJson = field(default_factory=dict)
    is_tied: bool = False

    def unwrap(self, raw: ConfigJson) -> tuple[Family, ConfigJson]:
        """The text model's family, with the names that these files use, and its settings."""
        text = raw.get("text_config") or raw
        family = self.families[0]
        if len(self.families) > 1:
            by_type = {each.model_type: each for each in self.families}
            model_type = text.get("model_type", family.model_type)
            check_choice("The model_type of text_config", model_type, by_type)
            family = by_type[model_type]
        settings = {**self.defaults, **text, **self.fixed}
        if raw.get("tie_word_embeddings", self.is_tied):  # it counts at either level
            settings["tie_word_embeddings"] = True
        renames = [*_TEXT_PREFIXES, *family.renames]
        return replace(family, renames=renames, skipped=f"{_TOWERS}|{family.skipped}"), settings


_GEMMA3_SIZES = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_QWEN3_VL = {"vocab_size": 151936, "rope_theta": 5e5, "max_position_embeddings": 128000}
_NO_WINDOW = {"use_sliding_window": False, "layer_types": None}

WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", [dense.GEMMA3], _GEMMA3_SIZES, is_tied=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", [gemma4.GEMMA4], is_tied=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", [dense.MISTRAL, positions.MINISTRAL3], is_tied=True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", [delta.QWEN3_5]),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", [delta.QWEN3_5_MOE]),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", [dense.QWEN3], _QWEN3_VL, _NO_WINDOW),
    "qwen3_vl_moe": Wrapper(
        "Qwen3VLMoeForConditionalGeneration", [experts.QWEN3_MOE], _QWEN3_VL, _NO_WINDOW | {"norm_topk_prob": True}
    ),
}
