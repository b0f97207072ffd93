"""All that decides what a sequence's caches hold, beside its tokens. The disk cache is keyed by it."""

import hashlib
from operator import itemgetter

import torch
from torch import Tensor

from litcache.caches.layout import Layout
from litcache.caches.saved import describe_cache
from litcache.caches.sources import sources_of
from litcache.runtime.executor import Executor

_GROUP = 64
_STRIDE = 509  # a prime, so that the rows of a weight do not line up with it


def scope_of(executor: Executor, adapter: str | None) -> str | None:
    """Text that is the same only for models that compute the same caches under this adapter.

    It is None if the network runs code of the user's, since nothing says what that does in another process.
    """
    if executor.runner.unrecordable:
        return None
    layout = executor.pool.layout
    parts = [executor.identity(adapter).fingerprint, describe_cache(layout), *_key_bases(layout)]
    parts += sources_of(type(driver.strategy) for driver in layout.drivers)
    # The fingerprint only samples the weights. A file that is found unasked must not survive even a small edit.
    weights = sorted(executor.network.named_parameters(), key=itemgetter(0))
    return "\n".join([*parts, *(_checksum(weight) for _, weight in weights)])


def _checksum(tensor: Tensor) -> str:
    """Hashes a tensor's 64-bit words, after adding them up in groups whose members lie far apart.

    That notices values that have changed or moved, at the speed of memory. Hashing every byte would take seconds.
    """
    data = tensor.detach().reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % (8 * _GROUP * _STRIDE)
    sums = data[:whole].view(torch.int64).view(-1, _GROUP, _STRIDE).sum(1)
    digest = hashlib.sha256(sums.cpu().numpy().tobytes())
    digest.update(data[whole:].cpu().numpy().tobytes())
    return digest.hexdigest()


def _key_bases(layout: Layout) -> list[str]:
    """A checksum of each basis: quantised keys mean nothing in another, and it depends on more than the weights."""
    bases = [driver.layer.key_basis for driver in layout.drivers]
    return [_checksum(basis.for_keys) for basis in bases if basis is not None]
