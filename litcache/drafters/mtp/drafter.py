"""The MTP head in the decode loop, with a sequence of its own for each of the target's.

Row p of that sequence is made from the target's hidden state at position p and the token at p + 1.
"""

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.caches.sequence import SequenceState
from litcache.drafters.base import Ask, Draft, Drafter, likeliest
from litcache.drafters.mtp.head import MtpHead
from litcache.drafters.pending import MAX_PENDING, PendingStates
from litcache.drafters.vocabulary import AdaptiveVocabulary
from litcache.runtime.executor import Executor
from litcache.runtime.plan import Append
from litcache.runtime.setup import CacheOptions

MAX_ROWS_IF_BOUNDED = 4096  # if the target's cache is bounded, the MTP head's sequence starts again at this length


@dataclass
class _Progress:
    """How far the MTP head has followed one of the target's sequences.

    Attributes:
        first_position: The position of the MTP head's first row. RoPE sees only distances, so it need not be 0.
        pending: The outputs of the target's last block that have not become rows yet.
    """

    first_position: int
    pending: PendingStates

    @property
    def rows(self) -> int:
        """The number of rows that were made from the target's states. Any further ones are left from a draft."""
        return self.pending.start - self.first_position

    def continue_at(self, position: int) -> None:
        """Forgets all from this position on. If what it has does not lead up to there, it forgets that too."""
        if not self.first_position <= position <= self.pending.end:
            self.first_position = position
        self.pending.continue_at(position)


class MtpDrafter(Drafter):
    """Drafts greedily with an MTP head, from the hidden states that it observes in the target's steps.

    The states of tokens from a saved cache were never observed, so the MTP head's sequence begins after them.
    """

    def __init__(self, head: MtpHead, target_layers: int, vocabulary: AdaptiveVocabulary | None = None) -> None:
        self._head = head
        self._vocabulary = vocabulary
        if vocabulary is not None:
            head.vocabulary = vocabulary.tokens
        self.hidden_layers = (target_layers - 1,)
        self._progress: weakref.WeakKeyDictionary[SequenceState, _Progress] = weakref.WeakKeyDictionary()
        self._attached_to: tuple[weakref.ref[Executor], int] | None = None  # an executor, and its generation

    def observe(self, target: Executor, key: SequenceKey, start: int, hidden: Tensor) -> None:
        with self._own_executor(target) as own:
            sequence = target.pool.sequences[key]
            progress = self._progress.setdefault(sequence, _Progress(start, PendingStates(start)))
            progress.continue_at(start)
            progress.pending.append(hidden[:, 0])
            if len(progress.pending) > MAX_PENDING:
                append, states = self._catch_up(target, own, key, sequence.tokens)
                self._head.feed({key: append}, states)

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:
        with self._own_executor(target) as own:
            original = self._progress_of(target, source)
            if original is None or fork not in target.pool.sequences:
                return
            progress = _Progress(original.first_position, copy.copy(original.pending))
            progress.continue_at(min(progress.pending.end, len(target.pool.tokens(fork))))
            own.pool.fork(source, fork, own.pool.reachable(source, progress.rows))
            self._progress[target.pool.sequences[fork]] = progress

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        drafts = {ask.key: Draft() for ask in asks}
        counts = {ask.key: ask.count for ask in asks}
        with self._own_executor(target) as own:
            feeds = {
                ask.key: self._catch_up(target, own, ask.key, ask.tokens)
                for ask in asks
                if self._can_draft(target, ask)
            }
            while feeds:
                appends = {key: replace(append, logit_count=1) for key, (append, _) in feeds.items()}
                outputs = self._head.feed(appends, torch.cat([states for _, states in feeds.values()]))
                feeds = {}
                for key, (logits, hidden) in outputs.items():
                    assert logits is not None and hidden is not None
                    (index,), (confidence,) = likeliest(logits)
                    token = self._head.token_at(index)
                    drafts[key] = drafts[key].followed_by(token, confidence)
                    if len(drafts[key].tokens) < counts[key]:  # the MTP head's own state now stands for the target's
                        feeds[key] = (Append([token]), _final_states(own, hidden[-1]))
        return list(drafts.values())

    @contextmanager
    def _own_executor(self, target: Executor) -> Iterator[Executor]:
        """The MTP head's executor, with no sequence that the target has lost. It is new if the target has changed."""
        present = (weakref.ref(target), target.generation)
        if self._attached_to != present:
            self._progress.clear()
            self._head.attach(target.network)
            self._attached_to = present
        own = self._head.executor
        if own is None:
            given = target.setup.options
            own = self._head.open_caches(CacheOptions(kv_dtype=given.kv_dtype, float16_on_cpu=given.float16_on_cpu))
        with own.access(check=None):  # the target has checked the modules that the two share
            for key in own.pool.sequences.keys() - target.pool.sequences.keys():
                own.pool.free(key)
            yield own

    def _progress_of(self, target: Executor, key: SequenceKey) -> _Progress | None:
        sequence = target.pool.sequences.get(key)
        return None if sequence is None else self._progress.get(sequence)

    def _can_draft(self, target: Executor, ask: Ask) -> bool:
        """Whether the hidden state that predicted the ask's last token is waiting."""
        progress = self._progress_of(target, ask.key)
        if progress is None or len(progress.pending) == 0:
            return False
        return progress.pending.end == len(ask.tokens) - 1

    def _catch_up(self, target: Executor, own: Executor, key: SequenceKey, tokens: list[int]) -> tuple[Append, Tensor]:
        """Takes back drafted rows. Returns the tokens and states of the rows that the MTP head then lacks."""
        progress = self._progress[target.pool.sequences[key]]
        pending = progress.pending
        has_lost_rows = len(own.pool.tokens(key)) < progress.rows  # as after a failed step
        max_rows = MAX_ROWS_IF_BOUNDED if target.pool.layout.evicting_slots else target.network.config.block_size
        if has_lost_rows or progress.rows >= max_rows:
            progress.first_position = pending.start
        own.truncate(key, progress.rows)
        following = tokens[pending.start + 1 : pending.end + 1]
        if self._vocabulary is not None and (places := self._vocabulary.admit(following)):
            self._head.copy_rows(target.network, places)
        return Append(following), _final_states(target, pending.take(len(following)))


def _final_states(executor: Executor, outputs: Tensor) -> Tensor:
    """The outputs of a network's last block, [tokens, width], after its final norm."""
    with executor.operators():
        states: Tensor = executor.network.transformer.ln_f(outputs)
    return states
