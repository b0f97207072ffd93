"""The Hugging Face families, in a file for each mechanism. The defaults are those of transformers' config classes."""

from litcache.checkpoint.families import delta, dense, experts, positions
from litcache.checkpoint.family import ConfigJson, Family
from litcache.errors import LitCacheError
from litcache.model.config import Config

_GROUPS = (
    dense.FAMILIES,
    delta.FAMILIES,
    experts.FAMILIES,
    positions.FAMILIES,
)
FAMILIES = {family.model_type: family for group in _GROUPS for family in group}
# Multimodal files, of which only the text model is read.
MULTIMODAL = {"qwen3_5": delta.QWEN3_5, "qwen3_5_moe": delta.QWEN3_5_MOE}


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
