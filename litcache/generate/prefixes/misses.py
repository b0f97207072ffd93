"""Why a prompt was not reused any further, and the memory of evicted texts that it takes to say so."""

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from litcache.generate.prefixes.tree import PrefixTree

MissReason = Literal["new_text", "no_checkpoint", "evicted", "other_adapter", "reuse_off"]

_REMEMBERED_TOKENS = 2**20


class Miss(NamedTuple):
    """Why reuse stopped where it did, and how many tokens that had been computed before were computed again."""

    reason: MissReason = "new_text"
    tokens: int = 0


def explain(reused: int, seen_before: Mapping[MissReason, int]) -> Miss:
    """The reason that cost the most, or the first of equals. Each has the length that was in reach but for it."""
    reason = max(seen_before, key=seen_before.__getitem__)
    return Miss(reason, seen_before[reason] - reused) if seen_before[reason] > reused else Miss()


class EvictedTexts:
    """The token ids of the sequences that were evicted last, for each adapter."""

    def __init__(self) -> None:
        self._trees: defaultdict[str | None, PrefixTree] = defaultdict(PrefixTree)
        self._order: deque[tuple[PrefixTree, str]] = deque()
        self._numbers = itertools.count()
        self._tokens = 0

    def add(self, tokens: Sequence[int], adapter: str | None) -> None:
        key = str(next(self._numbers))
        self._trees[adapter].put(key, tokens)
        self._order.append((self._trees[adapter], key))
        self._tokens += len(tokens)
        while self._tokens > _REMEMBERED_TOKENS:
            tree, oldest = self._order.popleft()
            self._tokens -= len(tree.text(oldest))
            tree.remove(oldest)

    def longest_common(self, tokens: Sequence[int], adapter: str | None) -> int:
        return self._trees[adapter].longest_common(tokens)
