"""What a drafter is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MAX_TENTATIVE

MAX_DRAFT = MAX_TENTATIVE - 1


class Ask(NamedTuple):
    key: SequenceKey  # of a sequence in the target's pool, which holds all of these tokens but the last
    tokens: list[int]
    count: int  # type: ignore[assignment]


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()  # that each is right if those before it are; only their order need be true


class Drafter(ABC):
    """Whatever it proposes, the reply stays the same. Its methods are called inside the target's `access`."""

    hidden_layers: tuple[int, ...] = ()  # the target's blocks whose outputs it wants to observe
    is_free = False  # whether asking costs next to nothing

    @abstractmethod
    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        """For each, up to `count` tokens that may come next."""

    def observe(self, target: Executor, key: SequenceKey, start: int, hidden: Tensor) -> None:  # noqa: B027
        """The sequence now ends with these rows, [tokens, blocks, width], of which the first is at `start`."""

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:  # noqa: B027
        """One sequence has become a copy of the beginning of another."""

    def move(self, device: torch.device) -> None:  # noqa: B027
        """To the target's device."""


def likeliest(logits: Tensor) -> tuple[list[int], list[float]]:
    """Of each row: the index, and its probability."""
    probabilities, indices = logits.float().softmax(-1).nan_to_num().max(-1)
    return indices.tolist(), probabilities.tolist()
