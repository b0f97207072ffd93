"""Proposes what followed the last time that the text ended as it does now."""

from collections.abc import Sequence

import numpy as np

from litcache.drafters.base import Ask, Draft, Drafter
from litcache.runtime.executor import Executor

_SEARCHED = 8192  # the latest tokens
_LONGEST_MATCH = 16


class NgramDrafter(Drafter):
    """Drafts by prompt lookup: it copies from earlier in the same text, and needs no model."""

    is_free = True

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        return [_continuation(ask.tokens[-_SEARCHED:], ask.count) for ask in asks]


def _continuation(tokens: list[int], count: int) -> Draft:
    """The `count` tokens that followed the longest earlier match of the text's ending."""
    end, matched = _longest_match(tokens)
    if not matched:
        return Draft()
    following = tokens[end + 1 :]
    # If they run out, the text is repeating itself, so they start again.
    proposed = [following[i % len(following)] for i in range(count)]
    # Each token that proves right makes the match longer, and so the next token likelier.
    confidences = [1 - 0.85 / (matched + i) for i in range(count)]
    return Draft(proposed, confidences)


def _longest_match(tokens: list[int]) -> tuple[int, int]:
    """The last index and the length of the longest earlier match of the text's ending. Of equals, the latest wins."""
    history = np.array(tokens)
    ends = np.arange(len(tokens) - 1)  # of the matches that are still in the running
    matched = 0
    while matched < min(_LONGEST_MATCH, len(tokens) - 1):
        has_room = ends >= matched
        agrees = history[ends - matched] == history[-1 - matched]
        longer = ends[has_room & agrees]
        if not len(longer):
            break
        ends = longer
        matched += 1
    if not matched:
        return 0, 0
    return int(ends[-1]), matched
