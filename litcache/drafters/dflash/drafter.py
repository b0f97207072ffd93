"""DFlash in the decode loop."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from litcache import ops
from litcache.caches.history import SequenceKey
from litcache.caches.sequence import SequenceState
from litcache.drafters.base import Ask, Draft, Drafter, likeliest
from litcache.drafters.dflash.model import DFlash, DraftContext
from litcache.drafters.dflash.window import ContextRing, ContextWindow
from litcache.drafters.pending import MAX_PENDING, PendingStates
from litcache.gpt import GPT
from litcache.runtime.executor import Executor

MAX_WINDOW = 4096  # context rows that a draft sees


@dataclass
class _SequenceContext:
    """What the drafter knows of one of the target's sequences.

    The target's hidden states wait in `pending`, become context rows in `window`, and then keys and values in `ring`.
    """

    window: ContextWindow
    pending: PendingStates = field(default_factory=PendingStates)
    ring: ContextRing = field(default_factory=ContextRing)


class DFlashDrafter(Drafter):
    """Drafts with a DFlash model, from the hidden states that it observes in the target's steps.

    It keeps a context for each sequence, which lives as long as the sequence does. The hidden states of tokens that
    came from a saved cache were never observed, so it drafts without them.
    """

    def __init__(self, model: DFlash, target: GPT) -> None:
        self._model = model
        self._target = target
        self.hidden_layers = tuple(model.config.target_layer_ids)
        max_positions = model.config.layers.block_size
        self._window_size = max(1, min(max_positions - model.config.block_size, MAX_WINDOW))
        self._contexts: WeakKeyDictionary[SequenceState, _SequenceContext] = WeakKeyDictionary()

    def move(self, device: torch.device) -> None:
        self._contexts.clear()
        self._model.to(device)

    def observe(self, target: Executor, key: SequenceKey, start: int, hidden: Tensor) -> None:
        sequence = target.pool.sequences[key]
        context = self._contexts.setdefault(sequence, _SequenceContext(ContextWindow(self._window_size)))
        context.pending.continue_at(start)
        if len(context.pending) > MAX_PENDING:
            self._flush(target, context)
        context.pending.append(hidden)

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:
        original = target.pool.sequences.get(source)
        if original is not None and original in self._contexts:
            context = self._contexts[original]
            self._flush(target, context)
            self._contexts[target.pool.sequences[fork]] = _SequenceContext(copy.copy(context.window))

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        drafts = {ask.key: Draft() for ask in asks}
        observed = [ask for ask in asks if target.pool.sequences[ask.key] in self._contexts]
        if observed:
            for ask, logits in zip(observed, self.logits(target, observed), strict=True):
                drafts[ask.key] = self._greedy_draft(logits, ask.count)
        return list(drafts.values())

    def logits(self, target: Executor, asks: Sequence[Ask]) -> Tensor:
        """The logits of one block for each ask, as [asks, the most tokens asked for, vocabulary]."""
        model = self._model
        longest = max(ask.count for ask in asks)
        with target.operators():
            contexts = [self._draft_context(target, ask) for ask in asks]
            slots = model(contexts, model.embedding_for(self._target))
            head = ops.constant(model, lambda: model.head_for(self._target))
            return model.logits(slots[:, :longest], head)

    def _greedy_draft(self, logits: Tensor, count: int) -> Draft:
        indices, confidences = likeliest(logits)
        vocabulary = self._model.config.vocabulary
        tokens = indices if vocabulary is None else [vocabulary[index] for index in indices]
        return Draft(tokens[:count], confidences[:count])

    def _draft_context(self, target: Executor, ask: Ask) -> DraftContext:
        """The model's input for one block, which is anchored at the ask's last token."""
        context = self._contexts[target.pool.sequences[ask.key]]
        self._flush(target, context)
        keys_and_values, positions = context.ring.read(context.window, self._model.keys_and_values)
        anchors = positions.new_tensor([len(ask.tokens) - 1])
        anchor_tokens = positions.new_tensor(ask.tokens[-1:])
        return DraftContext(keys_and_values, positions, anchors, anchor_tokens)

    def _flush(self, target: Executor, context: _SequenceContext) -> None:
        """Turns the pending hidden states into context rows, and puts them in the window."""
        pending = context.pending
        if len(pending) == 0:
            return
        start = pending.start
        with target.operators():
            features = self._model.features_of(self._target, pending.take(len(pending)))
            context.window.put(start, self._model.context(features))
