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
        self._columns: dict[int, int] = {}  # of each token that has been touched, in the two arrays
        self._ids = np.empty(vocab_size, np.int64)
        self._terms = np.empty((2, vocab_size), np.float32)
        for token, bias in penalties.logit_bias.items():
            self._set(token, 1, bias)
        if repetition_penalty != 1:
            for token in set(prompt):
                self._set(token, repetition_penalty, penalties.logit_bias.get(token, 0.0))

    def touched(self, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids whose logits change, given the prompt and the reply so far; and for each a factor and a shift.

        A positive logit is divided by its factor, and a negative one multiplied. Then the shift is added.
        """
        for token in tokens[self._counted :]:
            self._count(token)
        self._counted = len(tokens)
        count = len(self._columns)
        return self._ids[:count], self._terms[:, :count]

    def apply(self, logits: np.ndarray, tokens: list[int]) -> np.ndarray:
        """New logits. The vocabulary bounds the cost, whatever the length of the text."""
        ids, (factors, shifts) = self.touched(tokens)
        values = logits[ids]
        logits = logits.copy()
        logits[ids] = np.where(values > 0, values / factors, values * factors) + shifts
        return logits

    def _count(self, token: int) -> None:
        penalties = self._penalties
        self._reply_counts[token] += 1
        penalty = penalties.presence + penalties.frequency * self._reply_counts[token]
        self._set(token, self._repetition_penalty, penalties.logit_bias.get(token, 0.0) - penalty)

    def _set(self, token: int, factor: float, shift: float) -> None:
        column = self._columns.setdefault(token, len(self._columns))
        self._ids[column] = token
        self._terms[0, column] = factor
        self._terms[1, column] = shift
