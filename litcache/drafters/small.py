"""A smaller model as a drafter, with a sequence of its own for each of the target's."""

from collections.abc import Hashable, Sequence

import torch

from litcache.caches.pool import Append, Pool
from litcache.caches.sequence import common_length
from litcache.drafters.base import Ask, Draft, Drafter, likeliest
from litcache.gpt import GPT


class ModelDrafter(Drafter):
    def __init__(self, model: GPT) -> None:
        self._model = model

    def move(self, device: torch.device) -> None:
        self._model.clear_kv_caches()
        self._model.to(device)

    def propose(self, pool: Pool, asks: Sequence[Ask]) -> list[Draft]:
        own = (self._model._memory or self._model.set_kv_caches())._pool
        tokens: dict[Hashable, list[int]] = {ask.key: [] for ask in asks}
        confidences: dict[Hashable, list[float]] = {ask.key: [] for ask in asks}
        with own.access():
            for key in own.sequences.keys() - pool.sequences.keys():
                own.free(key)
            counts = {ask.key: ask.count for ask in asks if self._can_read(ask)}
            appends = {ask.key: self._catch_up(own, ask) for ask in asks if ask.key in counts}
            while appends:
                own.step(appends)
                for key, append in appends.items():
                    assert append.logits is not None
                    (token,), (confidence,) = likeliest(append.logits[:, : pool.model.vocab_size])
                    tokens[key].append(token)
                    confidences[key].append(confidence)
                    if len(append.tokens) > 2 * (counts[key] + 1):  # a prompt, which a later turn may go back to
                        own.checkpoint(key)
                unfinished = [key for key in appends if len(tokens[key]) < counts[key]]
                appends = {key: Append(tokens[key][-1:], 1, tentative=True) for key in unfinished}
        return [Draft(tokens[ask.key], confidences[ask.key]) for ask in asks]

    def _can_read(self, ask: Ask) -> bool:
        fits = len(ask.tokens) + ask.count <= self._model.max_seq_length
        return fits and max(ask.tokens) < self._model.config.vocab_size

    def _catch_up(self, own: Pool, ask: Ask) -> Append:
        """Takes back wrong guesses, and feeds whatever has come since."""
        kept = own.reachable(ask.key, min(common_length(own.tokens(ask.key), ask.tokens), len(ask.tokens) - 1))
        own.truncate(ask.key, kept)
        return Append(ask.tokens[kept:], 1)
