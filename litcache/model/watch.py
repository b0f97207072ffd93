"""Noticing that a model has changed under its caches and recordings."""

import ctypes
from itertools import chain
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

_VERSION = attrgetter("_version")
_PROBE_BYTES = 32
_SAMPLES = 64


def sample_indices(size: int, count: int, device: torch.device) -> Tensor:
    """Part of a saved cache's fingerprint. A large prime stride reaches every column, as even spacing would not."""
    return torch.arange(min(count, size), device=device) * 2_147_483_647 % max(size, 1)


def sample_values(weight: Tensor, count: int) -> Tensor:
    return weight.detach().reshape(-1)[sample_indices(weight.numel(), count, weight.device)].float()


class Watch:
    """Asked before every step, so the walk over modules is done once and each question only compares flat lists.

    Fused optimisers and writes through `.data` leave no trace but the values. On a CPU each question reads a few
    bytes of every weight; a `thorough` one reads more, on any device.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        self._weights = list(model.parameters())
        self._parameter_tables: list[dict[str, Any]] = [m._parameters for m in modules if m._parameters]
        self._child_tables: list[dict[str, Any]] = [m._modules for m in modules if m._modules]
        self._attribute_tables = [vars(module) for module in modules]
        self._hook_tables = [table for m in modules for table in (m._forward_hooks, m._forward_pre_hooks)]
        self._hook_tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._storages = [weight.untyped_storage() for weight in self._weights]  # held, so that no address can recur
        self._probes = [_probe(storage) for storage in self._storages if storage.device.type == "cpu"]
        self._layout, self._code = self._current_layout(), self._current_code()
        self._probed, self._sampled = b"".join(self._probes), self._sample()

    def changes(self, thorough: bool) -> Literal["weights", "code"] | None:
        # In this order: the probes are valid only while the addresses are.
        if self._layout != self._current_layout() or self._probed != b"".join(self._probes):
            return "weights"
        if thorough and self._sampled != self._sample():
            return "weights"
        return "code" if self._code != self._current_code() else None

    def same_weights(self, other: "Watch") -> bool:
        return (self._layout, self._sampled) == (other._layout, other._sampled)

    def _current_layout(self) -> tuple[list[int], ...]:
        slots = list(map(id, chain.from_iterable(map(dict.values, self._parameter_tables))))
        return slots, list(map(Tensor.data_ptr, self._weights)), list(map(_VERSION, self._weights))

    def _current_code(self) -> tuple[list[Any], ...]:
        children = list(chain.from_iterable(map(dict.values, self._child_tables)))
        hooks = list(chain.from_iterable(filter(None, self._hook_tables)))
        return children, hooks, list(map(type, self._modules)), list(map(len, self._attribute_tables))

    def _sample(self) -> bytes:
        samples = [sample_values(weight, _SAMPLES) for weight in self._weights if not weight.is_meta]
        return torch.cat([x.to(samples[0].device) for x in samples]).cpu().numpy().tobytes() if samples else b""


def _probe(storage: torch.UntypedStorage) -> memoryview:
    size = min(_PROBE_BYTES, storage.nbytes())
    return memoryview((ctypes.c_char * size).from_address(storage.data_ptr() + (storage.nbytes() - size) // 2))
