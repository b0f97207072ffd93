"""The interface of a drafter, which proposes the tokens that speculative decoding verifies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MAX_TENTATIVE

MAX_DRAFT = MAX_TENTATIVE - 1  # a tentative step also holds the token before the draft


@dataclass(frozen=True)
class Ask:
    """A request for a draft of up to `count` tokens that follow `tokens`."""

    key: SequenceKey  # of a sequence in the target's pool, which holds all of these tokens but the last
    tokens: list[int]
    count: int


class Draft(NamedTuple):
    """The tokens that a drafter proposes for one sequence.

    Attributes:
        confidences: The chance that each token is right if those before it are. The pacer calibrates them, so only
            their order need be true.
    """

    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()

    def followed_by(self, token: int, confidence: float) -> "Draft":
        return Draft([*self.tokens, token], [*self.confidences, confidence])


class Drafter(ABC):
    """Guesses the next tokens of the target, which is the model that writes the reply.

    Whatever it proposes, the reply stays the same. Its methods are called inside the target's `access`.
    """

    hidden_layers: tuple[int, ...] = ()  # the target's blocks whose outputs it wants to observe
    is_free = False  # whether asking costs next to nothing

    @abstractmethod
    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        """Returns a draft for each ask. It may be shorter than was asked, or empty."""

    def observe(self, target: Executor, key: SequenceKey, start: int, hidden: Tensor) -> None:  # noqa: B027
        """Receives the outputs of `hidden_layers` for the tokens that now end a sequence.

        They are [tokens, blocks, width], and the first is at position `start`.
        """

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:  # noqa: B027
        """Learns that the sequence `fork` has become a copy of the beginning of `source`."""

    def move(self, device: torch.device) -> None:  # noqa: B027
        """Follows the target to another device."""


def likeliest(logits: Tensor) -> tuple[list[int], list[float]]:
    """The likeliest index in each row of logits, and its probability."""
    probabilities = logits.float().softmax(-1).nan_to_num()
    best = probabilities.max(-1)
    return best.indices.tolist(), best.values.tolist()
