"""Making tokens less likely for having come before, without reading the text again at each step."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Penalties:
    """OpenAI's adjustments to logits. Unlike `repetition_penalty`, they count only the reply's tokens."""

    presence: float = 0.0  # is subtracted for a token that has come
    frequency: float = 0.0  # is subtracted for each time that it has
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # is added, by token id

    def __bool__(self) -> bool:
        return bool(self.presence or self.frequency or self.logit_bias)


class Penalizer:
    """Applies the penalties to one reply. It keeps a running account, and so reads each token once."""

    def __init__(self, repetition_penalty: float, penalties: Penalties, prompt: list[int], vocab_size: int) -> None:
        self._repetition_penalty = repetition_penalty
        self._penalties = penalties
        self._counted = len(prompt)
        self._reply_counts = Counter[int]()
        self._seen = np.zeros(vocab_size, bool)
        self._seen[prompt] = True
        self._shifts = np.zeros(vocab_size, np.float32)
        self._shifts[list(penalties.logit_bias)] = list(penalties.logit_bias.values())

    def apply(self, logits: np.ndarray, tokens: list[int]) -> np.ndarray:
        """New logits, given the prompt and the reply so far. The vocabulary bounds the cost, whatever their length."""
        for token in tokens[self._counted :]:
            self._count(token)
        self._counted = len(tokens)
        if self._repetition_penalty != 1:
            seen = np.flatnonzero(self._seen)
            logits = logits.copy()
            values = logits[seen]
            logits[seen] = np.where(values > 0, values / self._repetition_penalty, values * self._repetition_penalty)
        return logits + self._shifts if self._penalties else logits

    def _count(self, token: int) -> None:
        penalties = self._penalties
        self._seen[token] = True
        self._reply_counts[token] += 1
        penalty = penalties.presence + penalties.frequency * self._reply_counts[token]
        self._shifts[token] = penalties.logit_bias.get(token, 0.0) - penalty
