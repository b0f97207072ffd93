"""What the prefix cache gives up when it is over its budget.

Each sequence and each checkpoint has a worth: the tokens that it is expected to save, for each of its bytes, divided by
the square root of the number of prompts since it was used. The least worthy goes first.
"""

import bisect
import math
from collections.abc import Iterator
from typing import NamedTuple

from litcache.caches.history import Allocation, History
from litcache.generate.pool_view import PoolView
from litcache.generate.prefixes.cache import REWRITTEN_TAIL, CachedSequence, PrefixCache
from litcache.generate.prefixes.ledger import Ledger
from litcache.generate.prefixes.tree import Node

_MOST_USES = 8  # that count, so that a prefix that was once popular does not stay for ever
_CHANCE_OF_REWINDING = 0.5  # that a next turn needs a checkpoint, rather than carrying on from the reply
_SLACK = 1 / 16  # of the budget is freed beyond what is needed, so that ranking all entries is rare


class Shorten(NamedTuple):
    """Cuts an idle sequence back to a branch point, or to nothing."""

    key: str
    length: int


class DropCheckpoint(NamedTuple):
    """Takes one checkpoint from all the sequences that share it."""

    keys: tuple[str, ...]
    length: int


Eviction = Shorten | DropCheckpoint


class _CheckpointEntry(NamedTuple):
    """A checkpoint, which several sequences may share."""

    allocation: Allocation
    length: int


def turn_checkpoint(sequence: CachedSequence, history: History) -> int:
    """Where its next turn goes back to if the template rewrites the reply, as those that drop thinking do."""
    return history.reachable(max(0, sequence.prompt_length - REWRITTEN_TAIL))


class EvictionPolicy:
    """Chooses evictions in plain data. Pinned sequences, those in use and the one used last lose only checkpoints."""

    def __init__(self, cache: PrefixCache, ledger: Ledger, view: PoolView) -> None:
        self._cache = cache
        self._ledger = ledger
        self._view = view

    def evictions(self, budget: int) -> Iterator[Eviction]:
        """Yields evictions until all fits. Carry out each, and enter it in the ledger, before asking for the next."""
        if self._ledger.total <= budget:
            return
        target = budget * (1 - _SLACK)
        while self._ledger.total > target and (ranked := self._ranked(budget)):
            for entry in ranked:
                if self._ledger.total <= target:
                    return
                if isinstance(entry, CachedSequence):
                    yield Shorten(entry.key, self._length_to_keep(entry))
                elif holders := self._ledger.holders.get(entry.allocation):
                    yield DropCheckpoint(tuple(sorted(holders)), entry.length)

    def _ranked(self, budget: int) -> list[CachedSequence | _CheckpointEntry]:
        """All that can be evicted, the least worthy first."""
        worths: dict[CachedSequence | _CheckpointEntry, float] = {}
        staying: set[Allocation] = set()
        for key, footprint in self._ledger.footprints.items():
            sequence = self._cache.sequences[key]
            for length, worth in self._checkpoint_worths(sequence).items():
                entry = _CheckpointEntry(footprint.checkpoints[length], length)
                worths[entry] = max(worths.get(entry, 0), worth / max(1, entry.allocation.nbytes))
            if sequence.is_idle and sequence is not self._cache.latest:
                worths[sequence] = self._sequence_worth(sequence) / max(1, self._ledger.own_storage_bytes(key))
            else:
                staying |= footprint.storage
        # Where the budget cannot be met anyway, a long chat should at least not be computed again in each turn.
        if sum(allocation.nbytes for allocation in staying) > budget and (spared := self._latest_turn_checkpoint()):
            worths.pop(spared, None)
        return sorted(worths, key=worths.__getitem__)

    def _latest_turn_checkpoint(self) -> _CheckpointEntry | None:
        latest = self._cache.latest
        if latest is None or latest.key not in self._ledger.footprints:
            return None
        length = turn_checkpoint(latest, self._view[latest.key])
        allocation = self._ledger.footprints[latest.key].checkpoints.get(length)
        return None if allocation is None else _CheckpointEntry(allocation, length)

    def _sequence_worth(self, sequence: CachedSequence) -> float:
        """The worth of its tokens after the last branch point. One that ends at a branch point has that one's uses."""
        path = self._cache.path(sequence)
        if not path:
            return 0
        end = path[-1]
        branch = _last_branch_point(path)
        own_tokens = end.length - (0 if branch is None else branch.length)
        worth = self._discounted(own_tokens, sequence.last_used)
        return max(worth, self._at_branch_point(own_tokens, end))

    def _length_to_keep(self, sequence: CachedSequence) -> int:
        """The tokens that stay: up to its last branch point, unless another sequence can take a prompt as far."""
        branch = _last_branch_point(self._cache.path(sequence))
        if branch is None:
            return 0
        history = self._view[sequence.key]
        length = history.reachable(min(branch.length, len(history.tokens) - 1))
        others = (key for key in reversed(branch.holders) if key != sequence.key)
        return 0 if any(self._view[key].reachable(branch.length) >= length for key in others) else length

    def _checkpoint_worths(self, sequence: CachedSequence) -> dict[int, float]:
        """Each checkpoint's worth, by length. Most are guesses, and that for the next turn is the likeliest."""
        history = self._view[sequence.key]
        lengths = sorted(history.checkpoints)
        if not lengths:
            return {}
        branch_points = {
            history.reachable(node.length): node for node in self._cache.path(sequence) if node.is_branch_point
        }
        turn = turn_checkpoint(sequence, history)
        up_to_turn = bisect.bisect_right(lengths, turn)

        worths = {}
        fallback = 0  # where a prompt would start from without the checkpoint
        for index, length in enumerate(lengths):
            places_before_turn = max(0, up_to_turn - 1 - index)
            chance = _CHANCE_OF_REWINDING / (1 + places_before_turn) ** 2  # edits further back are ever rarer
            if history.compression is not None and length == history.compression.length:
                chance = _MOST_USES  # there is no other way back to a compressed prefix
            worths[length] = self._discounted(chance * (length - fallback), sequence.last_used)
            if length in branch_points:
                worths[length] = max(worths[length], self._at_branch_point(length - fallback, branch_points[length]))
            if length in branch_points or length == turn:
                fallback = length
        return worths

    def _at_branch_point(self, tokens: int, node: Node) -> float:
        return self._discounted(tokens * min(node.uses, _MOST_USES), node.last_used)

    def _discounted(self, tokens: float, last_used: int) -> float:
        """Lowers a worth with age. Only gently: conversations that take turns are each oldest just before theirs."""
        return tokens / math.sqrt(1 + self._cache.clock - last_used)


def _last_branch_point(path: list[Node]) -> Node | None:
    """The last branch point before a sequence's end; or that end, if another sequence has all of it."""
    if path and len(path[-1].holders) > 1:
        return path[-1]
    return next((node for node in reversed(path[:-1]) if node.is_branch_point or len(node.holders) > 1), None)
