"""The prefix cache: which sequences are kept warm, and which of them a prompt carries on from."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from litcache.caches.history import Compression, History, SequenceKey, common_length, is_users
from litcache.generate.pool_view import PoolView
from litcache.generate.prefixes.misses import EvictedTexts, Miss, explain
from litcache.generate.prefixes.tree import Node, PrefixTree
from litcache.generate.scheduled_request import ScheduledRequest

REWRITTEN_TAIL = 4  # tokens at a prompt's end that a template may change in the next turn, such as an open <think>

_RECENT_BOUNDARIES = 3


class Lineage(NamedTuple):
    """What made a sequence, beside its tokens. Only sequences of one lineage can stand in for each other."""

    adapter: str | None = None
    compression: Compression | None = None


@dataclass(eq=False)
class CachedSequence:
    """A sequence in the pool that a request is using, or that is kept warm for a later prompt."""

    key: str
    lineage: Lineage = Lineage()  # noqa: RUF009  (immutable)
    prompt_length: int = 0  # of its last request
    reused_length: int = 0  # of that prompt
    last_used: int = 0
    request: ScheduledRequest | None = None
    is_pinned: bool = False  # then it is only ever forked, and never evicted
    overrides: frozenset[Compression] = frozenset()  # earlier compressions of what it has pinned exactly

    @property
    def is_idle(self) -> bool:
        """Whether it is only being kept warm."""
        return self.request is None and not self.is_pinned


class Match(NamedTuple):
    """How much of a prompt has been computed already."""

    source: CachedSequence | None = None  # the sequence that has the most to give
    reusable: int = 0  # the tokens that it can give
    closest: CachedSequence | None = None  # the one that has the most in common, whether or not it can go back there
    longest_common: int = 0


class PrefixCache:
    """Keeps track of the decode loop's sequences. It only decides: the executor does the forking and rewinding.

    The trees are only an index. What a sequence can give is always read from its history.

    Args:
        reuse: If False, no prompt carries on from another, and only the last conversation is kept, to be saved.
        checkpoints_beyond: Sequences that may grow longer than this need checkpoints in order to rewind.
        fixed: Whether storage is fixed, so that warm sequences count towards the capacity, as running ones do.

    Attributes:
        sequences: By key, least recently used first.
        clock: Counts the prompts so far.
    """

    def __init__(self, reuse: bool, checkpoints_beyond: float = math.inf, fixed: bool = False) -> None:
        self.reuse = reuse
        self._checkpoints_beyond = checkpoints_beyond
        self._fixed = fixed
        self.sequences: dict[str, CachedSequence] = {}
        self.clock = 0
        self._in_use: dict[ScheduledRequest, CachedSequence] = {}
        self._newly_warm: list[CachedSequence] = []
        self._trees: dict[Lineage, PrefixTree] = {}
        self._evicted = EvictedTexts()
        self._numbers = itertools.count()
        self._unpinned: set[Compression] = set()  # replies under way may still be using these, but no new one will

    @property
    def latest(self) -> CachedSequence | None:
        """The conversation used last."""
        return next(reversed(self.sequences.values()), None)

    def path(self, sequence: CachedSequence) -> list[Node]:
        """The nodes of the sequence's text in its tree."""
        return self._trees[sequence.lineage].path(sequence.key)

    # Finding a prefix

    def match(self, tokens: list[int], view: PoolView, *, exact: bool = False, adapter: str | None = None) -> Match:
        """The sequence to carry on from, among those that this `adapter` computed.

        Unless it must be `exact`, a compression that fits comes first: the longest, and of equals the latest. So a
        reply does not depend on whether an exact copy of a compressed prefix happens to be warm.
        """
        if not self.reuse:
            return Match()
        compressions = [] if exact else self._compressions(adapter)
        for compression in compressions:
            match = self._match_within(Lineage(adapter, compression), tokens, view)
            if match.source is not None:
                return match
        return self._match_within(Lineage(adapter), tokens, view)

    def _compressions(self, adapter: str | None) -> list[Compression]:
        """The compressions that new prompts may use, in order of preference."""
        held = {lineage.compression for lineage in self._trees if lineage.adapter == adapter}
        usable = {compression for compression in held - self._unpinned if compression is not None}
        if usable:
            usable.difference_update(*(sequence.overrides for sequence in self.sequences.values()))
        return sorted(usable, key=attrgetter("length", "number"), reverse=True)

    def compressions_within(self, tokens: list[int], adapter: str | None) -> frozenset[Compression]:
        """The compressions whose whole text these tokens begin with."""
        found = set()
        for lineage, tree in self._trees.items():
            compression = lineage.compression
            if lineage.adapter == adapter and compression and tree.longest_common(tokens) >= compression.length:
                found.add(compression)
        return frozenset(found)

    def _match_within(self, lineage: Lineage, tokens: list[int], view: PoolView) -> Match:
        best = Match()
        all_but_last = len(tokens) - 1  # the last token's logits are needed
        for sequence, agreed in self._candidates(lineage, tokens):
            at_most = min(agreed, all_but_last)
            # Of equals, one that is idle is better than one in use, since it may need no fork.
            is_settled = best.source is None or best.source.is_idle
            if at_most < best.reusable or (at_most == best.reusable and is_settled):
                break
            history = view[sequence.key]
            if Lineage(history.adapter, history.compression) != lineage:
                continue
            common = common_length(history.tokens, tokens)
            if common > best.longest_common:
                best = best._replace(closest=sequence, longest_common=common)
            reusable = history.reachable(min(common, all_but_last))
            if reusable > best.reusable or (reusable == best.reusable and not is_settled):
                best = best._replace(source=sequence, reusable=reusable)
        return best

    def _candidates(self, lineage: Lineage, tokens: list[int]) -> Iterator[tuple[CachedSequence, int]]:
        """Sequences, each with the most that it can have in common with the tokens, in falling order of that."""
        tree = self._trees.get(lineage)
        entered = [] if tree is None else tree.walk(tokens)
        deeper: dict[str, None] = {}
        for node, agreed in reversed(entered):
            for key in reversed(node.holders):
                if key not in deeper:
                    yield self.sequences[key], agreed
            deeper = node.holders

    # Giving out sequences

    def has_room(self, capacity: int) -> bool:
        """Whether another request can be given a sequence, perhaps that of one which nobody is reading."""
        return len(self._in_use) < capacity or any(not request.has_reader for request in self._in_use)

    def assign(self, request: ScheduledRequest, view: PoolView, capacity: int) -> None:
        """Gives the request a sequence that holds as much of it as any can. There must be room."""
        self._make_room(view, capacity)
        match = self.match(request.tokens_to_match, view, adapter=request.adapter)
        source = match.source
        if request.cached_tokens is None:
            request.cached_tokens = match.reusable
            request.miss = self._explain(request, match)
            request.checkpoint_at |= self._checkpoint_lengths(request, match.longest_common)

        if source is not None and self._is_continued_by(source, request, view):
            sequence = source
        else:
            sequence = self._vacancy(view, capacity, spare=source)
        view.reuse((source or sequence).key, sequence.key, match.reusable)
        self.keep(sequence, view[sequence.key]._replace(tokens=request.tokens, adapter=request.adapter))
        if sequence.lineage.compression is not None:
            request.compressed_tokens = sequence.lineage.compression.length
        sequence.prompt_length = request.prompt_length
        sequence.reused_length = match.reusable
        sequence.request = request
        self._in_use[request] = sequence
        request.key = sequence.key
        self.clock += 1
        self._count_branch_points(sequence, request)

    def _make_room(self, view: PoolView, capacity: int) -> None:
        """Takes the place of an open stream that nobody is reading, if need be. That gets another when it is read."""
        unread = [request for request in self._in_use if not request.has_reader]
        if unread and len(self._in_use) >= capacity:
            self.release(unread[0], view)
        self._forget_useless(view)

    def _vacancy(self, view: PoolView, capacity: int, spare: CachedSequence | None) -> CachedSequence:
        """A new sequence. If fixed storage has none left, the idle one used least recently, but not one to `spare`."""
        if not self._fixed:
            return self.new_sequence()
        idle = [sequence for sequence in self.sequences.values() if sequence.is_idle]
        if not idle or len(idle) + len(self._in_use) < capacity:
            return self.new_sequence()
        sequence = min(idle, key=lambda sequence: sequence is spare)
        self._evicted.add(view[sequence.key].tokens, sequence.lineage.adapter)
        return sequence

    def new_sequence(self, *, is_pinned: bool = False) -> CachedSequence:
        """A sequence with a new key. The cache knows of it only once it is given to `keep`."""
        return CachedSequence(f"prefix {next(self._numbers)}", is_pinned=is_pinned)

    def keep(self, sequence: CachedSequence, history: History) -> None:
        """Notes what a sequence now holds, and that it has just been used."""
        self._index(sequence, history)
        self.sequences.pop(sequence.key, None)
        self.sequences[sequence.key] = sequence
        sequence.last_used = self.clock

    def release(self, request: ScheduledRequest, view: PoolView) -> None:
        """Takes a request's sequence from it, if it has one, and keeps that warm."""
        sequence = self._in_use.pop(request, None)
        if sequence is not None:
            sequence.request = None
            request.key = None
            request.has_searched_disk = False
            self.keep(sequence, view[sequence.key])
            self._newly_warm.append(sequence)

    def take_newly_warm(self) -> list[CachedSequence]:
        """The sequences that have been released since the last call, and are still only being kept warm."""
        if not self._newly_warm:  # as after most steps
            return []
        released = dict.fromkeys(self._newly_warm)
        self._newly_warm = []
        return [sequence for sequence in released if sequence.is_idle and sequence.key in self.sequences]

    # Letting sequences go

    def shorten(self, sequence: CachedSequence, history: History, length: int) -> None:
        """Notes that all but the first `length` tokens of an idle sequence are being evicted."""
        self._evicted.add(history.tokens, history.adapter)
        if length == 0:
            self.forget(sequence)
            return
        self._index(sequence, history.rewound(length))
        sequence.prompt_length = min(sequence.prompt_length, length)

    def forget(self, sequence: CachedSequence) -> None:
        del self.sequences[sequence.key]
        self._unindex(sequence)

    def unpin(self, key: str) -> None:
        """Forgets a pinned sequence, and if it is compressed, the idle ones that have come from it."""
        if key not in self.sequences:
            return
        lineage = self.sequences[key].lineage
        self.forget(self.sequences[key])
        if lineage.compression is None:
            return
        self._unpinned.add(lineage.compression)
        for sequence in [each for each in self.sequences.values() if each.lineage == lineage and each.is_idle]:
            self.forget(sequence)

    def strays(self, keys: Iterable[SequenceKey]) -> list[SequenceKey]:
        """Which of the pool's sequences are neither a user's nor kept by it any more, and so are to be freed."""
        return [key for key in keys if not is_users(key) and key not in self.sequences]

    def _forget_useless(self, view: PoolView) -> None:
        """Forgets the warm sequences that the pool has dropped, or with reuse off all of them.

        A reset drops all at once, so as long as the oldest is still there, the others need not be looked at.
        """
        warm = (sequence for sequence in self.sequences.values() if sequence.request is None)
        oldest = next(warm, None)
        if oldest is None or (self.reuse and not self._fixed and view[oldest.key].tokens):
            return
        for sequence in [oldest, *warm]:
            if not self.reuse or not view[sequence.key].tokens:
                view.free(sequence.key)
                self.forget(sequence)

    # The trees

    def _index(self, sequence: CachedSequence, history: History) -> None:
        lineage = Lineage(history.adapter, history.compression)
        if lineage != sequence.lineage:
            self._unindex(sequence)
            sequence.lineage = lineage
        self._trees.setdefault(lineage, PrefixTree()).put(sequence.key, history.tokens)

    def _unindex(self, sequence: CachedSequence) -> None:
        tree = self._trees.get(sequence.lineage)
        if tree is not None:
            tree.remove(sequence.key)
            if not tree:
                del self._trees[sequence.lineage]

    def _count_branch_points(self, sequence: CachedSequence, request: ScheduledRequest) -> None:
        """Counts a use of each branch point that the prompt passes, and of those that it makes."""
        expected = {request.disk_branch_point}
        if len(request.boundaries) > 1:
            expected.add(request.boundaries[0])  # the end of a system prompt or a document
        for length in expected:
            self._trees[sequence.lineage].node_at(request.tokens[:length])
        path = self.path(sequence)
        for node, following in itertools.zip_longest(path, path[1:]):
            texts_going_on = 1 if following is None else len(following.holders)
            another_text_parts_here = len(node.holders) > texts_going_on
            if node.is_branch_point or another_text_parts_here or node.length in expected:
                node.uses += 1
                node.last_used = self.clock

    # What a request is told

    def _is_continued_by(self, sequence: CachedSequence, request: ScheduledRequest, view: PoolView) -> bool:
        """Whether the request is the sequence's own conversation, rather than another with the same beginning."""
        held = view[sequence.key].tokens
        own_part = min(sequence.prompt_length - REWRITTEN_TAIL, len(held))
        return sequence.is_idle and common_length(held, request.tokens) >= own_part

    def _explain(self, request: ScheduledRequest, match: Match) -> Miss:
        """Why the match ends where it does."""
        if not self.reuse:
            return Miss("reuse_off")
        tokens: Sequence[int] = request.tokens_to_match[:-1]
        others = [tree for lineage, tree in self._trees.items() if lineage.adapter != request.adapter]
        return explain(
            match.reusable,
            {
                "no_checkpoint": min(max(match.longest_common, request.disk_branch_point), len(tokens)),
                "evicted": self._evicted.longest_common(tokens, request.adapter),
                "other_adapter": max((tree.longest_common(tokens) for tree in others), default=0),
            },
        )

    def _checkpoint_lengths(self, request: ScheduledRequest, diverged_at: int) -> set[int]:
        """Where a later prompt is likely to part from this one."""
        if not self.reuse or request.max_length <= self._checkpoints_beyond:
            return set()
        end = min(request.prompt_length, request.logits_from + 1)
        near_the_end = [end - 1, *(end - 2**power for power in range(4, end.bit_length()))]
        message_ends = [*request.boundaries[:1], *request.boundaries[-_RECENT_BOUNDARIES:]]
        return {*near_the_end, *message_ends, min(max(diverged_at, request.disk_branch_point), end - 1)}
