"""Memory, speed and quality of one cache on one text."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.api import LLM

_CHUNK = 128  # tokens whose logits are held at once
_DECODED = 64


@dataclass(frozen=True)
class Choice:
    kv_cache: str | None
    kv_budget: int | None
    kv_dtype: str

    @property
    def label(self) -> str:
        parts = ((self.kv_cache or "exact").rpartition(".")[2], self.kv_budget, self.kv_dtype)
        return " ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Row:
    choice: Choice
    cache_bytes: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    perplexity: float
    kl_divergence: float
    passkey_accuracy: float | None


class Bench:
    def __init__(self, llm: LLM, ids: list[int], passkeys: int) -> None:
        self._llm, self._ids, self._passkeys = llm, ids, passkeys
        self._exact_hidden: list[Tensor] = []

    @staticmethod
    def context_needed(tokens: int) -> int:
        return tokens + _DECODED + 1

    def select(self, choice: Choice) -> None:
        model = self._llm.model
        model.set_kv_caches(kv_cache=choice.kv_cache, kv_budget=choice.kv_budget, kv_dtype=choice.kv_dtype)

    @torch.no_grad()
    def measure(self, choice: Choice) -> Row:
        if not self._exact_hidden:  # not logits, which for a long text would take gigabytes
            self.select(Choice(None, None, "float32"))
            self._exact_hidden = list(self._hidden_states())
        self.select(choice)
        loss = divergence = 0.0
        targets = torch.tensor(self._ids[1:]).split(_CHUNK)
        for hidden, exact_hidden, target in zip(self._hidden_states(), self._exact_hidden, targets, strict=True):
            ours, exact = self._logprobs(hidden), self._logprobs(exact_hidden)
            loss += float(F.nll_loss(ours, target.to(ours.device), reduction="sum"))
            divergence += float(F.kl_div(ours, exact, reduction="sum", log_target=True))
        self.select(choice)
        reply = self._llm.complete(self._ids, max_new_tokens=_DECODED + 1, temperature=0, ignore_eos=True)
        count = len(self._ids) - 1
        return Row(
            choice=choice,
            cache_bytes=self._bytes_held(),
            prefill_tokens_per_second=len(self._ids) / reply.prefill_seconds,
            decode_tokens_per_second=reply.steps / reply.decode_seconds,
            perplexity=math.exp(min(loss / count, 700)),
            kl_divergence=max(0.0, divergence / count),
            passkey_accuracy=sum(map(self._finds_passkey, range(self._passkeys))) / self._passkeys
            if self._passkeys
            else None,
        )

    def _bytes_held(self) -> int:
        """For exactly the text: a growing cache has spare room, which depends on when it last grew."""
        pool = self._llm.memory._pool
        return pool.new_sequence(len(self._ids)).storage.nbytes

    def _hidden_states(self) -> Iterator[Tensor]:
        last = [self._llm.config.n_layer - 1]
        for chunk in torch.tensor(self._ids[:-1]).split(_CHUNK):
            yield self._llm.model.step({0: chunk}, logits="none", hidden_layers=last).hidden[0][:, 0]

    def _logprobs(self, hidden: Tensor) -> Tensor:
        model = self._llm.model
        with self._llm.memory._pool.model.operators():
            logits: Tensor = model.lm_head(model.transformer.ln_f(hidden))
        return logits.float().log_softmax(-1)

    def _finds_passkey(self, trial: int) -> bool:
        """Hides a number in the text, further in with each trial, and has the model complete the sentence again."""
        key, encode = str(random.Random(trial).randrange(10000, 100000)), self._llm.tokenizer.encode
        needle = encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n", False)
        question = encode("\n\nWhat is the pass key? The pass key is", False)
        text = self._ids[: max(1, len(self._ids) - len(needle) - len(question))]
        depth = round(len(text) * (trial + 0.5) / self._passkeys)
        return key in self._llm.generate(
            [*text[:depth], *needle, *text[depth:], *question], max_new_tokens=8, temperature=0
        )
