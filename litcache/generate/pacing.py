"""How much to draft. Verifying is not free on a CPU, so this weighs measured acceptance against measured time."""

import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from litcache.drafters.base import MAX_DRAFT, Draft

_LENGTHS = (0, 1, 2, 3, 5, 7, 11, MAX_DRAFT)  # few, since each shape of step has to be recorded
_BUCKETS = 10
_MEMORY = 0.97  # of a bucket's counts, at each new one
_ROW_COST = 0.1  # of a step, for each further row, until it has been measured
_ALLOWANCE = 0.03  # of decoding time may be lost on trying
_MAX_CREDIT = 12  # plain steps


class Pacer:
    def __init__(self) -> None:
        self._seconds: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))  # by rows in a step
        self._hits = [2 * (bucket + 0.5) / _BUCKETS for bucket in range(_BUCKETS)]
        self._tries = [2.0] * _BUCKETS
        self._credit = 2.0  # plain steps that drafting has saved, or may still lose
        self._count = 3

    def wanted(self) -> int:
        """The tokens to ask for. After a loss there are none, until plain steps have paid for it."""
        return self._count if self._credit >= 0 and self._is_calibrated() else 0

    def choose(self, drafts: Sequence[Draft]) -> int:
        """The length to cut all drafts to, for the most tokens a second."""
        if not self.wanted():
            return 0
        chances = [list(itertools.accumulate(map(self._chance, x.confidences), lambda a, b: a * b)) for x in drafts]

        def rate(length: int) -> float:
            kept = [chance for each in chances for chance in each[:length]]
            return (len(drafts) + sum(kept)) / self._cost(len(drafts) + len(kept))

        length = max(_LENGTHS, key=rate)
        self._count = next((longer for longer in _LENGTHS if longer > length), MAX_DRAFT)
        return length

    def learn(self, draft: Draft, actual: Sequence[int]) -> None:
        """A token that was never verified still shows, once its turn comes, whether it was right."""
        for token, confidence, truth in zip(draft.tokens, draft.confidences, actual, strict=False):
            bucket = _bucket(confidence)
            self._hits[bucket] = _MEMORY * self._hits[bucket] + (token == truth)
            self._tries[bucket] = _MEMORY * self._tries[bucket] + 1
            if token != truth:
                return

    def account(self, sequences: int, rows: int, tokens: int, drafting: float, verifying: float) -> None:
        """Of a step in which no prompt took part; the last two are seconds."""
        self._seconds[rows].append(verifying)
        spent = (drafting + verifying) / self._cost(sequences)
        saved = tokens / sequences - spent if rows > sequences else -drafting / self._cost(sequences)
        self._credit = min(_MAX_CREDIT, self._credit + saved + _ALLOWANCE * min(spent, 1))

    def _is_calibrated(self) -> bool:
        return any(len(samples) > 1 for samples in self._seconds.values())

    def _chance(self, confidence: float) -> float:
        return self._hits[_bucket(confidence)] / self._tries[_bucket(confidence)]

    def _cost(self, rows: int) -> float:
        """A shape's first step includes recording it, so one sample says nothing."""
        known = {size: statistics.median_low(x) for size, x in sorted(self._seconds.items()) if len(x) > 1}
        if not known:
            return max(self._seconds[rows][-1], 1e-9)
        nearest = min(max(rows, min(known)), max(known))
        seconds = np.interp(nearest, list(known), np.maximum.accumulate(list(known.values())))
        return float(seconds) * (1 + _ROW_COST * (rows - 1)) / (1 + _ROW_COST * (nearest - 1))


def _bucket(confidence: float) -> int:
    return min(int(confidence * _BUCKETS), _BUCKETS - 1)
