"""Noticing that a model has changed under its caches and recordings."""

from itertools import chain
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

_VERSION = attrgetter("_version")


class Watch:
    """Asked before every step, so the walk over modules is done once and each question only compares flat lists."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = modules = list(model.modules())
        self._weights = list(model.parameters())
        self._pinned = [weight.untyped_storage() for weight in self._weights]  # so that no address can recur
        self._parameter_tables: list[dict[str, Any]] = [module._parameters for module in modules if module._parameters]
        self._attribute_tables = [vars(module) for module in modules]
        self._code_tables: list[dict[str, Any]] = [module._modules for module in modules if module._modules]
        self._hook_tables = [table for m in modules for table in (m._forward_hooks, m._forward_pre_hooks)]
        self._hook_tables += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._parts = self._current_parts()  # holding them keeps their ids from recurring
        self._weight_marks, self._code_marks = self._current_weight_marks(), self._current_code_marks()
        self._samples: list[float] | None = None

    def changes(self, thorough: bool) -> Literal["weights", "code"] | None:
        """`thorough` also reads a value of each weight, for updates through `.data`, which leave no other trace."""
        if self._weight_marks != self._current_weight_marks():
            return "weights"
        if thorough:
            before, self._samples = self._samples, self._sample()
            if before is not None and str(before) != str(self._samples):  # as text, so that NaN equals NaN
                return "weights"
        return "code" if self._code_marks != self._current_code_marks() else None

    def same_weights(self, other: "Watch") -> bool:
        return self._weight_marks == other._weight_marks

    def _current_parts(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._parameter_tables + self._code_tables)))

    def _current_weight_marks(self) -> tuple[list[int], ...]:
        slots = list(map(id, chain.from_iterable(map(dict.values, self._parameter_tables))))
        return slots, list(map(Tensor.data_ptr, self._weights)), list(map(_VERSION, self._weights))

    def _current_code_marks(self) -> tuple[list[Any], ...]:
        children = list(map(id, chain.from_iterable(map(dict.values, self._code_tables))))
        hooks = list(chain.from_iterable(filter(None, self._hook_tables)))
        return children, hooks, list(map(type, self._modules)), list(map(len, self._attribute_tables))

    def _sample(self) -> list[float]:
        samples = [weight.reshape(-1)[weight.numel() // 2].float() for weight in self._weights]
        return torch.stack([sample.to(samples[0].device) for sample in samples]).tolist()
