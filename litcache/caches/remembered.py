"""The cache that a model was finetuned through, as its generation_config.json remembers it."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from litcache.caches.evicting import MIN_BUDGET
from litcache.caches.select import CacheChoice, is_built_in, lacks_budget
from litcache.errors import LitCacheError, is_integer

KEY = "litcache_kv_cache"
VERSION = 1

_MAX_NAME_LENGTH = 1000


class RememberedCache(NamedTuple):
    """The options that a finetune was given. The name of a cache that is not built in is only ever shown."""

    kv_cache: str
    kv_budget: int

    @classmethod
    def read(cls, generation_config: Mapping[str, Any]) -> "RememberedCache | None":
        entry = generation_config.get(KEY)
        if entry is None:
            return None
        fields = entry if isinstance(entry, dict) else {}
        version, name, budget = (fields.get(field) for field in ("version", "kv_cache", "kv_budget"))
        if isinstance(version, int) and version > VERSION:
            raise LitCacheError(
                f"{KEY} in the model's generation_config.json has version {version}, newer than {VERSION}. "
                "Upgrade litcache."
            )
        has_name = isinstance(name, str) and len(name) <= _MAX_NAME_LENGTH
        if version != VERSION or not has_name or not is_integer(budget) or fields["kv_budget"] < MIN_BUDGET:
            raise LitCacheError(
                f"{KEY} in the model's generation_config.json must have a version, a kv_cache and a kv_budget of at "
                f"least {MIN_BUDGET}. Repair it, or remove it."
            )
        return cls(fields["kv_cache"], fields["kv_budget"])


def remembering(generation_config: Mapping[str, Any], cache: RememberedCache | None) -> dict[str, Any]:
    """A copy that names this cache. To forget one it writes null, since an adapter's settings lie over its base's."""
    if cache is not None:
        return {**generation_config, KEY: {"version": VERSION, **cache._asdict()}}
    return {**generation_config, KEY: None} if KEY in generation_config else dict(generation_config)


def with_remembered(
    generation_config: Mapping[str, Any], kv_cache: CacheChoice, kv_budget: int | None
) -> tuple[CacheChoice, int | None]:
    """Fills in whichever option is None from the remembered cache, unless that would import a checkpoint's choice."""
    remembered = RememberedCache.read(generation_config)
    if remembered is None:
        return kv_cache, kv_budget
    if kv_cache is None:
        if not is_built_in(remembered.kv_cache):
            warnings.warn(
                f"This model was finetuned through the cache {remembered.kv_cache[:200]!r}, with a budget of "
                f"{remembered.kv_budget}. A checkpoint cannot have code imported, so it gets the exact cache. If you "
                "trust that code, give it as kv_cache.",
                stacklevel=1,
            )
            return None, kv_budget
        kv_cache = remembered.kv_cache
    if kv_budget is None and lacks_budget(kv_cache):
        kv_budget = remembered.kv_budget
    return kv_cache, kv_budget
