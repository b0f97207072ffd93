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
from litcache.drafters.dflash.window import Ring, Window
from litcache.gpt import GPT
from litcache.runtime.executor import Executor

MAX_WINDOW = 4096

_MAX_UNREAD = 128  # rows


@dataclass
class _Context:
    window: Window
    ring: Ring = field(default_factory=Ring)
    # The target's features from `start` on, which cost nothing more unless a draft is asked for.
    unread: list[Tensor] = field(default_factory=list)
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.unread))


class DFlashDrafter(Drafter):
    """A context lives as long as its sequence. It lacks the tokens that came from a file, and drafts without them."""

    def __init__(self, model: DFlash, target: GPT) -> None:
        self._model, self._target = model, target
        self.hidden_layers = tuple(model.config.target_layer_ids)
        self._size = max(1, min(model.config.layers.block_size - model.config.block_size, MAX_WINDOW))
        self._contexts: WeakKeyDictionary[SequenceState, _Context] = WeakKeyDictionary()

    def move(self, device: torch.device) -> None:
        self._contexts.clear()
        self._model.to(device)

    def observe(self, target: Executor, key: SequenceKey, start: int, hidden: Tensor) -> None:
        context = self._contexts.setdefault(target.pool.sequences[key], _Context(Window(self._size)))
        if start != context.end or context.end - context.start > _MAX_UNREAD:
            self._read(target, context)
            context.start = start
        context.unread.append(hidden)

    def forked(self, target: Executor, source: SequenceKey, fork: SequenceKey) -> None:
        original = target.pool.sequences.get(source)
        if original is not None and original in self._contexts:
            context = self._contexts[original]
            self._read(target, context)
            self._contexts[target.pool.sequences[fork]] = _Context(context.window.copy())

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        vocabulary, drafts = self._model.config.vocabulary, {}
        seen = [ask for ask in asks if target.pool.sequences[ask.key] in self._contexts]
        for ask, logits in zip(seen, self.logits(target, seen) if seen else (), strict=True):
            indices, confidences = likeliest(logits)
            tokens = indices if vocabulary is None else [vocabulary[index] for index in indices]
            drafts[ask.key] = Draft(tokens[: ask.count], confidences[: ask.count])
        return [drafts.get(ask.key, Draft()) for ask in asks]

    def logits(self, target: Executor, asks: Sequence[Ask]) -> Tensor:
        """[asks, the most tokens asked for, vocabulary]."""
        model = self._model
        with target.operators():
            slots = model([self._scene(target, ask) for ask in asks], model.embedding_for(self._target))
            head = ops.constant(model, lambda: model.head_for(self._target))
            return model.logits(slots[:, : max(ask.count for ask in asks)], head)

    def _scene(self, target: Executor, ask: Ask) -> DraftContext:
        context = self._contexts[target.pool.sequences[ask.key]]
        self._read(target, context)
        stored, positions = context.ring.read(context.window, self._model.keys_and_values)
        anchor = positions.new_tensor([[len(ask.tokens) - 1], ask.tokens[-1:]])
        return DraftContext(stored, positions, *anchor)

    def _read(self, target: Executor, context: _Context) -> None:
        if context.unread:
            with target.operators():
                features = self._model.features_of(self._target, torch.cat(context.unread))
                context.window.put(context.start, self._model.context(features))
            context.start, context.unread = context.end, []
