"""A model's weights with its LoRA folded in, read from the files a piece at a time."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from litcache.adapters.replaced import is_tied, stored_name
from litcache.checkpoint.filling import read_rows
from litcache.checkpoint.save import config_to_save
from litcache.checkpoint.sources import pieces
from litcache.errors import LitCacheError
from litcache.gpt import GPT
from litcache.loading import LoadedModel


class MergedWeights:
    """Reads the weights of a model whose matrices are still in its files.

    Attributes:
        model: The merged model, on the meta device. It is where their names and shapes come from.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        if loaded.adapter is not None and loaded.adapter.method != "lora":
            raise LitCacheError(
                f"The method {loaded.adapter.method} adds modules that GGUF does not have. Train with lora or full."
            )
        self._loaded = loaded
        self._adapted: tuple[str, Tensor] | None = None  # the latest matrix that a LoRA was folded into
        base = loaded.model
        stays_tied = is_tied(base) and base.lm_head.adapter is None and base.transformer.wte.adapter is None
        with torch.device("meta"):
            self.model = GPT(replace(config_to_save(base, base.mha.scale), tie_embeddings=stays_tied)).eval()

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        """Float32 rows of a parameter, as [rows, the rest]."""
        adapter = self._adapter_of(name)
        if adapter is None:
            rows = self._stored_rows(name, start, stop)
        else:
            if self._adapted is None or self._adapted[0] != name:
                self._adapted = (name, adapter.merged(self._stored_rows(name, 0, len(self.model.get_parameter(name)))))
            rows = self._adapted[1][start:stop]
        if not rows.isfinite().all():
            raise LitCacheError(f"{name} has values that are not finite. Check the model's files, or its training.")
        return rows

    def update(self, name: str, start: int, stop: int) -> Tensor | None:
        """What the LoRA adds to these rows, if the parameter has one."""
        if self._adapter_of(name) is None:
            return None
        return self.rows(name, start, stop) - self._stored_rows(name, start, stop)

    def module(self, prefix: str, rows_of: Mapping[str, Tensor]) -> nn.Module:
        """A copy of a part of the model, with its values. Of the parameters in `rows_of`, it has only those rows."""
        module = copy.deepcopy(self.model.get_submodule(prefix))
        for name, _ in list(module.named_parameters()):
            full_name = f"{prefix}.{name}"
            values = self._chosen_rows(full_name, rows_of[name]) if name in rows_of else self._whole(full_name)
            owner, _, kind = name.rpartition(".")
            module.get_submodule(owner).register_parameter(kind, nn.Parameter(values, requires_grad=False))
        return module

    def _adapter_of(self, name: str) -> Any:
        owner, _, kind = name.rpartition(".")
        return getattr(self._loaded.model.get_submodule(owner), "adapter", None) if kind == "weight" else None

    def _whole(self, name: str) -> Tensor:
        shape = self.model.get_parameter(name).shape
        values = torch.empty(shape)
        for start, stop in pieces(shape):
            values[start:stop] = self.rows(name, start, stop).view(-1, *shape[1:])
        return values

    def _chosen_rows(self, name: str, ascending: Tensor) -> Tensor:
        parts = []
        for start, stop in pieces(self.model.get_parameter(name).shape):
            inside = ascending[(start <= ascending) & (ascending < stop)]
            parts.append(self.rows(name, start, stop)[inside - start])
        return torch.cat(parts)

    def _stored_rows(self, name: str, start: int, stop: int) -> Tensor:
        base = self._loaded.model
        return read_rows(base, self._loaded.stored, stored_name(base, name), start, stop).float()
