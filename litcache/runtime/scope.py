"""All that decides what a sequence's caches hold, beside its tokens. The disk cache is keyed by it."""

import inspect
import secrets
import sys

import torch
from torch import Tensor

from litcache.caches.layout import Layout
from litcache.caches.saved import describe_cache
from litcache.runtime.executor import Executor

_THIS_PROCESS = secrets.token_hex(16)


def scope_of(executor: Executor, adapter: str | None) -> str | None:
    """It is None if the network runs code of the user's, since nothing says what that does in another process."""
    if executor.runner.unrecordable:
        return None
    layout = executor.pool.layout
    parts = [executor.identity(adapter).fingerprint, describe_cache(layout), *_key_bases(layout)]
    parts += _source_of_own_caches(layout)
    # The fingerprint only samples the weights. A file that is found unasked must not survive even a small edit.
    sums = sorted(_checksum(weight) for weight in executor.network.parameters())
    return "\n".join([*parts, " ".join(map(str, sums))])


def _checksum(weight: Tensor) -> int:
    """The sum of its bytes as 64-bit words, which takes no longer than one token does."""
    data = weight.detach().reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % 8
    return int(data[:whole].view(torch.int64).sum() + data[whole:].sum())


def _key_bases(layout: Layout) -> list[str]:
    """Quantised keys mean nothing in another basis, and the basis depends on more than the weights."""
    bases = [driver.layer.key_basis for driver in layout.drivers]
    return [str(_checksum(basis.for_keys)) for basis in bases if basis is not None]


def _source_of_own_caches(layout: Layout) -> list[str]:
    """The modules that define a user's strategies, so that editing one starts afresh."""
    classes = {each for driver in layout.drivers for each in type(driver.strategy).__mro__}
    names = {each.__module__ for each in classes} - {"abc", "builtins"}
    return [_source_of(name) for name in sorted(names) if not name.startswith("litcache.")]


def _source_of(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # as in a notebook
        return _THIS_PROCESS
