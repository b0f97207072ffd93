"""The Hugging Face families. Those that need little code are grouped by what they share, and others stand alone.

The defaults are those of transformers' config classes.
"""

from litcache.checkpoint.families import (
    capped,
    delta,
    dense,
    experts,
    falcon_h1,
    fla,
    gemma4,
    granite,
    latent,
    lfm2,
    mamba,
    nemotron,
    positions,
)
from litcache.checkpoint.families.wrappers import WRAPPERS, Wrapper
from litcache.checkpoint.family import ConfigJson, Family
from litcache.checkpoint.quantized.scheme import read_scheme
from litcache.errors import LitCacheError
from litcache.model.config import Config

_GROUPS = (
    dense.FAMILIES,
    delta.FAMILIES,
    experts.FAMILIES,
    positions.FAMILIES,
    capped.FAMILIES,
    gemma4.FAMILIES,
    fla.FAMILIES,
    mamba.FAMILIES,
    granite.FAMILIES,
    falcon_h1.FAMILIES,
    nemotron.FAMILIES,
    lfm2.FAMILIES,
    latent.FAMILIES,
)
FAMILIES = {family.model_type: family for group in _GROUPS for family in group}


def wrapper_of(raw: ConfigJson) -> Wrapper | None:
    """What holds the text model, if this is the config.json of a multimodal file."""
    model_type = raw["model_type"]
    if model_type not in FAMILIES:
        return WRAPPERS[model_type]
    if not raw.get("text_config"):
        return None
    # Some files give the outer model the inner one's type.
    holders = (wrapper for wrapper in WRAPPERS.values() if FAMILIES[model_type] in wrapper.families)
    return next(holders, Wrapper(None, [FAMILIES[model_type]]))


def read_config(raw: ConfigJson) -> tuple[Family, Config]:
    """Finds the family of a config.json, and reads the file by it."""
    known = sorted({*FAMILIES, *WRAPPERS})
    model_type = raw.get("model_type")
    if model_type not in known:
        raise LitCacheError(f"model_type {model_type!r} is not supported. These are: {', '.join(known)}.")
    try:
        if wrapper := wrapper_of(raw):
            family, settings = wrapper.unwrap(raw)
        else:
            family = FAMILIES[raw["model_type"]]
            settings = raw
        read_scheme(raw)  # for what it refuses
        config = family.read(settings)
        return family.for_config(config), config
    except (TypeError, AttributeError, ZeroDivisionError, OverflowError) as error:
        raise LitCacheError(f"a setting has the wrong type ({error}). Restore the original file.") from error
