"""DFlash in the decode loop."""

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
from litcache.gpt import GPT
from litcache.runtime.executor import Executor

MAX_WINDOW = 4096  # context rows that a draft sees

_MAX_UNREAD = 128  # rows of the target's hidden states that may wait to become context rows


@dataclass
class _SequenceContext:
    """What the drafter knows of one of the target's sequences.

    Attributes:
        unread: The target's hidden states from position `start` on. They wait here, so that they cost next to nothing
            while no draft is asked for.
    """

    window: ContextWindow
    ring: ContextRing = field(default_factory=ContextRing)
    unread: list[Tensor] = field(default_factory=list)
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.unread))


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
        follows_on = start == context.end
        if not follows_on or context.end - context.start > _MAX_UNREAD:
            self._read(target, context)
            context.start = start
        context.unread.append(hidden)

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:
        original = target.pool.sequences.get(source)
        if original is not None and original in self._contexts:
            context = self._contexts[original]
            self._read(target, context)
            self._contexts[target.pool.sequences[fork]] = _SequenceContext(context.window.copy())

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        drafts = {ask.key: Draft() for ask in asks}
        observed = [ask for ask in asks if target.pool.sequences[ask.key] in self._contexts]
        if observed:
            for ask, logits in zip(observed, self.logits(target, observed), strict=True):
                drafts[ask.key] = self._greedy_draft(logits, ask.count)
        return [drafts[ask.key] for ask in asks]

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
        self._read(target, context)
        keys_and_values, positions = context.ring.read(context.window, self._model.keys_and_values)
        anchors, anchor_tokens = positions.new_tensor([[len(ask.tokens) - 1], ask.tokens[-1:]])
        return DraftContext(keys_and_values, positions, anchors, anchor_tokens)

    def _read(self, target: Executor, context: _SequenceContext) -> None:
        """Turns the unread hidden states into context rows, and puts them in the window."""
        if not context.unread:
            return
        with target.operators():
            features = self._model.features_of(self._target, torch.cat(context.unread))
            context.window.put(context.start, self._model.context(features))
        context.start = context.end
        context.unread = []
