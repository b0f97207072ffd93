"""Layers that adapters change. In a step with named adapters, each row goes through the one that it has chosen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from litcache import ops
from litcache.errors import LitCacheError
from litcache.model.recordable import needs_python
from litcache.ops.low_rank import AdapterBank, AdapterChoices, LowRankUpdate


class Mixable(nn.Module, ABC):
    """One layer's part of an adapter that can share a step with others."""

    @abstractmethod
    def as_updates(self) -> list[LowRankUpdate]:
        """All that it does to the layer's output, as plain tensors."""


class Adaptable(nn.Module):
    """A layer whose output an adapter may change.

    Attributes:
        adapter: Its part of the default adapter, which is a child module and so part of the model.
        named_adapters: Its part of each named one. They are no children, so that nothing which trains, saves or
            fingerprints the model sees them.
    """

    adapter: nn.Module | None
    named_adapters: dict[str, Mixable]

    def start_without_adapters(self) -> None:
        """Sets the attributes. A layer calls this in its `__init__`."""
        self.register_module("adapter", None)
        self.named_adapters = {}

    def adapted(self, x: Tensor, y: Tensor, inputs: int) -> Tensor:
        """The layer's output `y` for `x`, with each row's adapter applied.

        `inputs` is the width of the layer's input. For an embedding, it is the number of rows in its table.
        """
        operators = ops.current()
        choices = operators.adapter_choices
        if choices is None:
            return y if self.adapter is None else self.adapter(x, y)
        if self.adapter is None and not self.named_adapters:
            return y
        bank = ops.constant((self, "bank"), lambda: self._bank(choices.names, inputs, y.size(-1), y.device))
        return operators.adapt_rows(y, x, bank, _choices_for(choices, math.prod(y.shape[:-1])))

    def _bank(self, names: Sequence[str], inputs: int, outputs: int, device: torch.device) -> AdapterBank:
        """This layer's part of the default adapter, and then of each of these named ones."""
        default = self.adapter
        if default is not None and (not isinstance(default, Mixable) or needs_python(default)):
            raise LitCacheError(
                "A named adapter cannot take the place of a default one that has a hook or is no LoRA. Remove that."
            )
        parts = [default, *map(self.named_adapters.get, names)]
        return AdapterBank([[] if part is None else part.to(device).as_updates() for part in parts], inputs, outputs)


def _choices_for(choices: AdapterChoices, rows: int) -> Tensor:
    """The adapter of each of a layer's rows, which are all of the step's tokens or, in the head, those with logits."""
    for numbers in (choices.of_tokens, choices.of_logit_rows):
        if len(numbers) == rows:
            return numbers
    raise LitCacheError(
        f"An adapted layer was given {rows} rows in a step of {len(choices.of_tokens)} tokens, so their adapters are "
        "unknown. With named adapters, a module of your own must pass on all of a step's tokens."
    )
