"""How much to draft. Verifying is not free on a CPU, so this weighs measured acceptance against measured time."""

import itertools
import operator
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from litcache.drafters.base import MAX_DRAFT, Draft

_LENGTHS = (0, 1, 2, 3, 5, 7, 11, MAX_DRAFT)  # few, since each shape of step has to be recorded
_BUCKETS = 10  # equal ranges of confidence, each with its own acceptance rate
_DECAY = 0.97  # multiplies a bucket's counts at each new token, so that old ones fade
_SAMPLES = 5  # the latest timings that are kept for each size of step
_ROW_COST = 0.1  # of a step, for each further row, until it has been measured
_ALLOWANCE = 0.03  # of decoding time may be lost on trying
_MAX_CREDIT = 12  # plain steps


class Pacer:
    """Chooses the length of drafts, and pauses drafting while it loses time.

    It learns how often a token of each confidence is accepted, and how long a step of each number of rows takes. A row
    is one token that is fed, and a plain step is one without drafts.
    """

    def __init__(self) -> None:
        self._seconds_by_rows: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        # Each bucket starts with two tries that bear out the drafter's own confidence.
        self._hits = [2 * (bucket + 0.5) / _BUCKETS for bucket in range(_BUCKETS)]
        self._tries = [2.0] * _BUCKETS
        self._credit = 2.0  # plain steps that drafting has saved, or may still lose
        self._next_length = 3

    def tokens_to_ask_for(self) -> int:
        """How long the next drafts should be. After a loss it is 0, until plain steps have paid for that loss."""
        if self._credit >= 0 and self._is_calibrated():
            return self._next_length
        return 0

    def choose(self, drafts: Sequence[Draft]) -> int:
        """The length to cut all drafts to, for the most tokens a second."""
        if not self.tokens_to_ask_for():
            return 0
        chances_by_draft = [self._acceptance_chances(draft) for draft in drafts]

        def tokens_per_second(length: int) -> float:
            kept: list[float] = []
            for chances in chances_by_draft:
                kept += chances[:length]
            expected_tokens = len(drafts) + sum(kept)
            rows = len(drafts) + len(kept)
            return expected_tokens / self._step_seconds(rows)

        length = max(_LENGTHS, key=tokens_per_second)
        # Ask for one size more next time, or drafts could never grow.
        self._next_length = next((longer for longer in _LENGTHS if longer > length), MAX_DRAFT)
        return length

    def learn(self, draft: Draft, actual: Sequence[int]) -> None:
        """Updates the acceptance rates from the tokens that really came, up to the draft's first mistake.

        That includes the first token that was cut off: it was never verified, but `actual` shows whether it was right.
        """
        for token, confidence, truth in zip(draft.tokens, draft.confidences, actual, strict=False):
            bucket = _bucket(confidence)
            self._tries[bucket] = _DECAY * self._tries[bucket] + 1
            self._hits[bucket] *= _DECAY
            if token != truth:
                return
            self._hits[bucket] += 1

    def account(self, sequences: int, rows: int, tokens: int, drafting: float, verifying: float) -> None:
        """Records the time of a step in which no prompt took part, and credits what drafting saved or lost in it.

        The step fed `rows` and gave `tokens`. `drafting` and `verifying` are seconds.
        """
        self._seconds_by_rows[rows].append(verifying)
        plain_step = self._step_seconds(sequences)
        spent = (drafting + verifying) / plain_step
        verified_a_draft = rows > sequences
        saved = tokens / sequences - spent if verified_a_draft else -drafting / plain_step
        self._credit = min(_MAX_CREDIT, self._credit + saved + _ALLOWANCE * min(spent, 1))

    def _is_calibrated(self) -> bool:
        return any(len(samples) > 1 for samples in self._seconds_by_rows.values())

    def _acceptance_chances(self, draft: Draft) -> list[float]:
        """The chance of each token to be accepted, which takes all those before it to be right too."""
        buckets = map(_bucket, draft.confidences)
        rates = [self._hits[bucket] / self._tries[bucket] for bucket in buckets]
        return list(itertools.accumulate(rates, operator.mul))

    def _step_seconds(self, rows: int) -> float:
        """Estimates the time of a step, between the sizes that were measured, or by `_ROW_COST` beyond them."""
        measured = {}
        for size, samples in sorted(self._seconds_by_rows.items()):
            if len(samples) > 1:  # a size's first step includes recording it, so one sample says nothing
                measured[size] = statistics.median_low(samples)
        if not measured:
            return max(self._seconds_by_rows[rows][-1], 1e-9)
        sizes = list(measured)
        rising_seconds = np.maximum.accumulate(list(measured.values()))  # more rows are never quicker
        nearest = min(max(rows, sizes[0]), sizes[-1])
        seconds = float(np.interp(nearest, sizes, rising_seconds))
        return seconds * _relative_cost(rows) / _relative_cost(nearest)


def _relative_cost(rows: int) -> float:
    return 1 + _ROW_COST * (rows - 1)


def _bucket(confidence: float) -> int:
    return min(int(confidence * _BUCKETS), _BUCKETS - 1)
