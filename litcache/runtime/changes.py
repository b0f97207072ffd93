"""Noticing that a network has changed under its caches and recordings."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor

from litcache.model.network import Network
from litcache.model.recordable import global_hook_tables, hook_tables
from litcache.threads import thread_count

# "weights": all that is cached is stale. "code": a hook or module has changed. "settings": only how steps run has.
Change = Literal["weights", "code", "settings"]

# PyTorch has no public way to the live tables, nor to the count of writes to a tensor.
_PARAMETERS = attrgetter("_parameters")
_CHILDREN = attrgetter("_modules")
_VERSION = attrgetter("_version")

_PROBE_BYTES = 32
_SAMPLES = 64


class ChangeDetector:
    """Remembers a network as it is now. It is asked before every step, so each question only compares flat lists.

    Fused optimisers and writes through `.data` leave no trace but the values. On a CPU each question reads a few
    bytes of every weight; a `thorough` one reads more, on any device.
    """

    def __init__(self, network: Network) -> None:
        modules = list(network.modules())
        self._parts = modules[1:]  # not the network itself, which owns this object
        self._weights = list(network.parameters())
        self._parameter_tables: list[dict[str, Any]] = list(filter(None, map(_PARAMETERS, modules)))
        self._child_tables: list[dict[str, Any]] = list(filter(None, map(_CHILDREN, modules)))
        self._attribute_tables = [vars(network.mha), *map(vars, self._parts)]
        self._hook_tables = [*global_hook_tables(), *chain.from_iterable(map(hook_tables, self._parts))]
        self._storages = [weight.untyped_storage() for weight in self._weights]  # held, so that no address can recur
        self._probes = [_probe(storage) for storage in self._storages if storage.device.type == "cpu"]
        self._sample_views = _sample_views(self._weights)

        self._identities = self._current_identities()
        self._probed = b"".join(self._probes)
        self._sampled = self._sample()
        self._code = self._current_code()
        self._mha = network.mha
        self._scale = network.mha.scale
        self._settings = _settings(network)

    def change(self, network: Network, thorough: bool) -> Change | None:
        """The gravest way in which the network differs from what it was."""
        # In this order: the probes are valid only while the addresses are.
        if self._identities != self._current_identities() or self._probed != b"".join(self._probes):
            return "weights"
        if self._scale != network.mha.scale or (thorough and self._sampled != self._sample()):
            return "weights"
        if self._mha is not network.mha or self._code != self._current_code():
            same_weights = list(map(id, network.parameters())) == list(map(id, self._weights))
            return "code" if same_weights and self._sampled == self._sample() else "weights"
        if self._settings != _settings(network):
            return "settings" if self._sampled == self._sample() else "weights"
        return None

    def _current_identities(self) -> tuple[list[int], ...]:
        """Which tensors the weights are, where their memory is, and how often each has been written."""
        tensors = chain.from_iterable(map(dict.values, self._parameter_tables))
        return list(map(id, tensors)), list(map(Tensor.data_ptr, self._weights)), list(map(_VERSION, self._weights))

    def _current_code(self) -> tuple[list[Any], ...]:
        """The modules, their hooks, their classes, and whether any has gained an attribute such as a method."""
        children = list(chain.from_iterable(map(dict.values, self._child_tables)))
        hooks = list(chain.from_iterable(filter(None, self._hook_tables)))
        return children, hooks, list(map(type, self._parts)), list(map(len, self._attribute_tables))

    def _sample(self) -> bytes:
        """Some values of every weight. It takes one kernel and one read for each type, however many there are."""
        return b"".join(torch.cat(views).view(torch.uint8).cpu().numpy().tobytes() for views in self._sample_views)


def _sample_views(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    """A live view of some values all over each weight, grouped by device and type."""
    groups = defaultdict(list)
    for weight in weights:
        if weight.is_meta or not weight.numel():
            continue
        # The elements in memory from the weight's first to its last, which are its own if it is contiguous.
        extent = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
        count = min(_SAMPLES, extent)
        stride = extent // count
        while math.gcd(stride, extent) > 1:  # or all could fall in a few columns
            stride -= 1
        groups[weight.device, weight.dtype].append(weight.detach().as_strided((count,), (stride,)))
    return list(groups.values())


def _settings(network: Network) -> tuple[object, ...]:
    return network.backend, network.threads, thread_count(network.threads)


def _probe(storage: torch.UntypedStorage) -> memoryview:
    """A live view of a few bytes in the middle of a weight."""
    size = min(_PROBE_BYTES, storage.nbytes())
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr() + (storage.nbytes() - size) // 2))
