"""Run language models, dense and hybrid, on pluggable caches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from litcache.errors import CacheError, LitCacheError

if TYPE_CHECKING:
    from litcache.api import LLM
    from litcache.generate.request import Completion
    from litcache.generate.scoring_job import Score
    from litcache.gpt import GPT
    from litcache.model.block import Block
    from litcache.model.config import Config

__all__ = ["GPT", "LLM", "Block", "CacheError", "Completion", "Config", "LitCacheError", "Score"]
__version__ = "0.1.0"

# Imported on first use, so that the command line is in charge before PyTorch's slow import begins.
_HOMES = {
    "LLM": "api",
    "Completion": "generate.request",
    "Score": "generate.scoring_job",
    "Config": "model.config",
    "GPT": "gpt",
    "Block": "model.block",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'litcache' has no attribute {name!r}")
    return getattr(import_module(f"litcache.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
