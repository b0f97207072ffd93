"""How a model is to be loaded and placed, as values that check themselves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from litcache.caches.select import CacheChoice, DTypeChoice
from litcache.checkpoint.quantizing import WIDTHS
from litcache.drafters.base import MAX_DRAFT
from litcache.errors import LitCacheError, check_choice, check_integer
from litcache.files import as_path
from litcache.generate.prefixes.options import PrefixOptions
from litcache.parallel.joining import count_devices
from litcache.parallel.spread import STRATEGIES


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `LLM.load`, which describes them. It checks what it can before anything is fetched."""

    init: str
    tokenizer_dir: str | Path | None
    access_token: str | None
    precision: str | int | None
    quantize: str | None
    backend: str
    threads: int | None
    adapter: str | Path | None
    draft: str | Path | None
    draft_tokens: int | None
    kv_cache: CacheChoice
    kv_budget: int | None
    kv_dtype: DTypeChoice
    max_seq_length: int | None
    batch_size: int
    prefixes: PrefixOptions
    checkpoint_bytes: int | None
    revision: str | None
    adapters: Mapping[str, str | Path] | None

    def __post_init__(self) -> None:
        check_choice("init", self.init, ("pretrained", "random"))
        check_choice("backend", self.backend, ("auto", "torch"))
        check_choice("quantize", self.quantize, (*WIDTHS, None))
        check_integer("batch_size", self.batch_size)
        if self.max_seq_length is not None:
            check_integer("max_seq_length", self.max_seq_length)
        if self.draft_tokens is not None:
            check_integer("draft_tokens", self.draft_tokens, 0, MAX_DRAFT)
        if self.draft_tokens and self.draft is None:
            raise LitCacheError("draft_tokens needs a drafter. Give draft too, such as 'ngram'.")
        if self.adapters is not None and not _are_named_places(self.adapters):
            raise LitCacheError(
                f"adapters must be a dict from a name to a folder or Hugging Face id, such as {{'sql': 'out/sql'}}, "
                f"not {repr(self.adapters)[:100]}."
            )
        if self.adapters and self.adapter is not None and _is_bare_name(self.adapter):
            raise LitCacheError(
                f"There is no adapter folder {str(self.adapter)!r}. To use one of the named adapters, "
                f"{', '.join(self.adapters)}, give its name to the call that generates, or on the command line to "
                "--adapter."
            )


def _is_bare_name(adapter: str | Path) -> bool:
    """Whether it is neither a path that exists nor a Hugging Face id."""
    return not as_path(adapter).exists() and "/" not in str(adapter)


def _are_named_places(adapters: object) -> bool:
    if not isinstance(adapters, Mapping):
        return False
    has_names = all(isinstance(name, str) and name.strip() for name in adapters)
    return has_names and all(isinstance(place, str | os.PathLike) and place for place in adapters.values())


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The arguments of `LLM.distribute`, which describes them."""

    accelerator: str
    devices: int | str
    precision: str | int | None
    quantize: str | None
    generate_strategy: str | None
    fixed_kv_cache_size: int | str | None
    num_nodes: int | None

    def __post_init__(self) -> None:
        check_choice("generate_strategy", self.generate_strategy, (*STRATEGIES, None))

    def device_counts(self, device: torch.device) -> tuple[int, int]:
        """The number of devices on each node, and of nodes. If nothing asks for several, both are 1."""
        if self.devices == "auto" and self.generate_strategy is None and self.num_nodes is None:
            return 1, 1
        return count_devices(device, self.devices, self.num_nodes)

    def fixed_length(self, context: int) -> int | None:
        """The tokens that each sequence's storage is fixed at, if it is."""
        if self.fixed_kv_cache_size is None:
            return None
        length = context if self.fixed_kv_cache_size == "max_model_supported" else self.fixed_kv_cache_size
        check_integer("fixed_kv_cache_size", length, maximum=context)
        return int(length)
