"""Proposes what followed the last time that the text ended as it does now."""

from collections.abc import Sequence

import numpy as np

from litcache.drafters.base import Ask, Draft, Drafter
from litcache.runtime.executor import Executor

_SEARCHED = 8192  # the latest tokens
_LONGEST_MATCH = 16


class NgramDrafter(Drafter):
    is_free = True

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        return [_continuation(ask.tokens[-_SEARCHED:], ask.count) for ask in asks]


def _continuation(tokens: list[int], count: int) -> Draft:
    history = np.array(tokens)
    ends, matched = np.arange(len(tokens) - 1), 0
    while matched < min(_LONGEST_MATCH, len(tokens) - 1):
        longer = ends[(ends >= matched) & (history[ends - matched] == history[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if not matched:
        return Draft()
    following = tokens[ends[-1] + 1 :]  # if they run out, the text is repeating itself
    proposed = [following[i % len(following)] for i in range(count)]
    return Draft(proposed, [1 - 0.85 / (matched + i) for i in range(count)])
