"""The prefix cache: which of the decode loop's sequences a prompt carries on from, and which make way."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from litcache.caches.history import Compression, History, SequenceKey, common_length, is_users
from litcache.generate.scheduled import ScheduledRequest
from litcache.runtime.plan import Reuse

MAX_IDLE_BYTES = 2**30  # beside the conversation used last

_REWRITTEN_TAIL = 4  # tokens at a prompt's end that a template may change in the next turn, such as an open <think>
_RECENT_BOUNDARIES = 3


class PoolView:
    """The pool's sequences as they will be once the `reuses` planned so far have been carried out."""

    def __init__(self, histories: Mapping[SequenceKey, History]) -> None:
        self._histories = dict(histories)
        self.reuses: list[Reuse] = []

    def __getitem__(self, key: SequenceKey) -> History:
        return self._histories.get(key, History())

    def keys(self) -> list[SequenceKey]:
        return list(self._histories)

    def reuse(self, source: SequenceKey, target: SequenceKey, length: int) -> None:
        self.reuses.append(Reuse(source, target, length))
        self._histories[target] = self[source].rewound(length)

    def free(self, key: SequenceKey) -> None:
        self.reuse(key, key, 0)


@dataclass(eq=False)
class CachedSequence:
    """A sequence in the pool that a request is using, or that is kept warm for a later prompt."""

    key: str
    prompt_length: int = 0  # of its last request
    request: ScheduledRequest | None = None
    is_pinned: bool = False  # then it is only ever forked, and counts towards no limit

    @property
    def is_idle(self) -> bool:
        """Whether it is only being kept warm."""
        return self.request is None and not self.is_pinned

    @property
    def can_make_way(self) -> bool:
        """An open stream that nobody is reading loses its sequence, and gets another if they come back."""
        return self.is_idle or (self.request is not None and not self.request.has_reader)


class Match(NamedTuple):
    """How much of a prompt has been computed already."""

    source: CachedSequence | None  # the sequence that has the most to give
    reusable: int  # the tokens that it can give
    longest_common: int  # with any sequence, whether or not that one can go back there


class PrefixCache:
    """Keeps track of the decode loop's sequences. It only decides: the executor does the forking and rewinding.

    Args:
        reuse: If False, no prompt carries on from another, and only the last conversation is kept, to be saved.
        checkpoints_beyond: Sequences that may grow longer than this need checkpoints in order to rewind.
    """

    def __init__(self, reuse: bool, checkpoints_beyond: float = math.inf) -> None:
        self.reuse = reuse
        self._checkpoints_beyond = checkpoints_beyond
        self.sequences: list[CachedSequence] = []  # least recently used first
        self._numbers = itertools.count()
        self._released: set[Compression] = set()  # replies under way may still be using these, but no new one will

    def has_room(self, capacity: int) -> bool:
        return self._unpinned_count() < capacity or any(sequence.can_make_way for sequence in self.sequences)

    def match(self, tokens: list[int], view: PoolView, exact: bool = False, adapter: str | None = None) -> Match:
        """The sequence to carry on from. Unless it must be `exact`, the latest compression that fits comes first.

        So a reply does not depend on whether an exact copy of a compressed prefix happens to be warm. Only sequences
        that this `adapter` computed are considered.
        """
        best = Match(None, 0, 0)
        if not self.reuse:
            return best
        best_rank = (0, 0)
        longest_common = 0
        # Of equals the last wins, so an idle sequence comes before one in use, and a recent one before an old one.
        for sequence in sorted(self.sequences, key=lambda sequence: sequence.is_idle):
            history = view[sequence.key]
            if history.adapter != adapter:
                continue
            if history.compression is not None and (exact or history.compression in self._released):
                continue
            common = common_length(history.tokens, tokens)
            reusable = history.reachable(min(common, len(tokens) - 1))  # the last token's logits are needed
            longest_common = max(longest_common, common)
            rank = (0 if history.compression is None else history.compression.number, reusable)
            if reusable > 0 and rank >= best_rank:
                best = Match(sequence, reusable, 0)
                best_rank = rank
        return best._replace(longest_common=longest_common)

    def assign(self, request: ScheduledRequest, view: PoolView, capacity: int) -> None:
        """Gives the request a sequence that holds as much of it as any can. There must be room."""
        self._forget_useless(view)
        source, reusable, longest_common = self.match(request.tokens, view, adapter=request.adapter)
        if source is not None and self._is_continued_by(source, request, view):
            sequence = source
        else:
            sequence = self.vacancy(capacity, spare=source)
        view.reuse((source or sequence).key, sequence.key, reusable)
        self.take(sequence, request.prompt_length)
        sequence.request = request
        request.key = sequence.key
        if request.cached_tokens is None:
            request.cached_tokens = reusable
            request.checkpoint_at |= self._checkpoint_lengths(request, longest_common)

    def vacancy(self, capacity: int, spare: CachedSequence | None = None) -> CachedSequence:
        """A new sequence, or else the one that is missed least: idle if possible, and not the one to `spare`."""
        if self._unpinned_count() < capacity:
            return self.new_sequence()
        candidates = [sequence for sequence in self.sequences if sequence.can_make_way]
        return min(candidates, key=lambda sequence: (sequence.request is not None, sequence is spare))

    def new_sequence(self, is_pinned: bool = False) -> CachedSequence:
        """One with a key of its own. It is not kept until it is taken."""
        return CachedSequence(f"prefix {next(self._numbers)}", is_pinned=is_pinned)

    def take(self, sequence: CachedSequence, prompt_length: int) -> None:
        """Notes that a sequence now holds another prompt."""
        if sequence.request is not None:
            sequence.request.key = None
            sequence.request = None
        sequence.prompt_length = prompt_length
        self._mark_used(sequence)

    def release(self, request: ScheduledRequest) -> None:
        """Keeps a finished request's sequence warm."""
        for sequence in [sequence for sequence in self.sequences if sequence.request is request]:
            self.take(sequence, sequence.prompt_length)

    def evict(self, nbytes: Mapping[SequenceKey, int]) -> None:
        """Forgets idle sequences, least recently used first, until those beside the latest fit in their budget."""
        idle = [sequence for sequence in self.sequences[:-1] if sequence.is_idle]
        while idle and (not self.reuse or sum(nbytes.get(sequence.key, 0) for sequence in idle) > MAX_IDLE_BYTES):
            self.sequences.remove(idle.pop(0))

    def unpin(self, key: str, view: PoolView) -> None:
        """Forgets a pinned sequence, and if it is compressed, the idle ones that have come from it."""
        compression = view[key].compression
        for sequence in list(self.sequences):
            came_from_it = compression is not None and view[sequence.key].compression == compression
            if sequence.key == key or (came_from_it and sequence.is_idle):
                self.sequences.remove(sequence)
        if compression is not None:
            self._released.add(compression)

    def forgotten(self, keys: Iterable[SequenceKey]) -> list[SequenceKey]:
        """Which of the pool's sequences are neither a user's nor kept by it any more, and so are to be freed."""
        kept = {sequence.key for sequence in self.sequences}
        return [key for key in keys if not is_users(key) and key not in kept]

    def _unpinned_count(self) -> int:
        return len([sequence for sequence in self.sequences if not sequence.is_pinned])

    def _forget_useless(self, view: PoolView) -> None:
        for sequence in [sequence for sequence in self.sequences if sequence.request is None]:
            if not self.reuse or not view[sequence.key].tokens:
                view.free(sequence.key)
                self.sequences.remove(sequence)

    def _is_continued_by(self, sequence: CachedSequence, request: ScheduledRequest, view: PoolView) -> bool:
        """Whether the request is the sequence's own conversation, rather than another with the same beginning."""
        held = view[sequence.key].tokens
        own_part = min(sequence.prompt_length - _REWRITTEN_TAIL, len(held))
        return sequence.is_idle and common_length(held, request.tokens) >= own_part

    def _mark_used(self, sequence: CachedSequence) -> None:
        self.sequences = [*(other for other in self.sequences if other is not sequence), sequence]

    def _checkpoint_lengths(self, request: ScheduledRequest, diverged_at: int) -> set[int]:
        """Where a later prompt is likely to part from this one."""
        if not self.reuse or request.max_length <= self._checkpoints_beyond:
            return set()
        end = request.prompt_length
        near_the_end = [end - 1, *(end - 2**power for power in range(4, end.bit_length()))]
        message_ends = [*request.boundaries[:1], *request.boundaries[-_RECENT_BOUNDARIES:]]
        return {*near_the_end, *message_ends, min(diverged_at, end - 1)}
