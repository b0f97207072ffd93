"""A smaller model as a drafter, with a sequence of its own for each of the target's."""

from collections.abc import Sequence

import torch

from litcache.caches.history import common_length
from litcache.drafters.base import Ask, Draft, Drafter, likeliest
from litcache.gpt import GPT
from litcache.runtime.executor import Executor
from litcache.runtime.plan import Append, Plan
from litcache.runtime.setup import MIN_CHECKPOINT_BYTES, CacheOptions


class ModelDrafter(Drafter):
    """Decodes greedily with a small model. Its guesses are tentative tokens in that model's own caches."""

    def __init__(self, model: GPT) -> None:
        self._model = model

    def move(self, device: torch.device) -> None:
        self._model.clear_kv_caches()
        self._model.to(device)

    def propose(self, target: Executor, asks: Sequence[Ask]) -> list[Draft]:
        own = self._model.open_caches(CacheOptions(checkpoint_bytes=MIN_CHECKPOINT_BYTES))
        drafts = {ask.key: Draft() for ask in asks}
        counts = {ask.key: ask.count for ask in asks}
        with own.access():
            for key in own.pool.sequences.keys() - target.pool.sequences.keys():
                own.pool.free(key)
            appends = {ask.key: self._catch_up(own, ask) for ask in asks if self._can_read(ask)}
            while appends:
                # A long append is a prompt, which a later turn may go back to.
                prompts = [key for key, append in appends.items() if len(append.tokens) > 2 * (counts[key] + 1)]
                outputs = own.run(Plan(appends=appends, checkpoints=prompts))
                for key, output in outputs.items():
                    assert output.logits is not None
                    (token,), (confidence,) = likeliest(output.logits[:, : target.vocab_size])
                    drafts[key] = drafts[key].followed_by(token, confidence)
                unfinished = [key for key in appends if len(drafts[key].tokens) < counts[key]]
                appends = {key: Append([drafts[key].tokens[-1]], logit_count=1, tentative=True) for key in unfinished}
        return list(drafts.values())

    def _can_read(self, ask: Ask) -> bool:
        """Whether the text and its draft fit the small model's context, and its tokens that model's vocabulary."""
        fits = len(ask.tokens) + ask.count <= self._model.max_seq_length
        return fits and max(ask.tokens) < self._model.config.vocab_size

    def _catch_up(self, own: Executor, ask: Ask) -> Append:
        """Takes back wrong guesses, and returns the tokens that the small model's sequence then lacks."""
        common = common_length(own.pool.tokens(ask.key), ask.tokens)
        kept = own.pool.reachable(ask.key, min(common, len(ask.tokens) - 1))
        own.truncate(ask.key, kept)
        return Append(ask.tokens[kept:], logit_count=1)
