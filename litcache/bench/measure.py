"""Memory, speed and quality of one cache on one text."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from litcache.api import LLM
from litcache.caches.storage import Storage

_CHUNK = 128  # tokens whose logits are held at once
_DECODED = 64  # the steps that are timed after the text
_MAX_LOSS = 700  # the exponential of much more does not fit in a float


@dataclass(frozen=True)
class CacheSetting:
    """A cache to measure, as arguments of `GPT.set_kv_caches`. A `kv_cache` of None is the exact cache."""

    kv_cache: str | None
    kv_budget: int | None
    kv_dtype: str

    @property
    def label(self) -> str:
        """Its name in the table, such as "h2o 256 int8". Of an import path, only the class is named."""
        name = (self.kv_cache or "exact").rpartition(".")[2]
        if self.kv_budget is None:
            return f"{name} {self.kv_dtype}"
        return f"{name} {self.kv_budget} {self.kv_dtype}"


@dataclass(frozen=True)
class Measurement:
    """What one cache cost. The fields' names are the keys of bench.json."""

    setting: CacheSetting
    cache_bytes: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    perplexity: float
    kl_divergence: float
    passkey_accuracy: float | None


class Bench:
    """Measures one cache after another, with the same model on the same token ids."""

    def __init__(self, llm: LLM, ids: list[int], passkeys: int) -> None:
        self._llm = llm
        self._ids = ids
        self._passkeys = passkeys
        self._exact_hidden: list[Tensor] = []

    @staticmethod
    def longest_text(block_size: int) -> int:
        """The most tokens that leave room in the context for the reply that is timed."""
        return block_size - _DECODED - 1

    def select(self, setting: CacheSetting) -> None:
        """Gives the model new, empty caches of this kind. It raises if the model cannot have them."""
        model = self._llm.model
        model.set_kv_caches(kv_cache=setting.kv_cache, kv_budget=setting.kv_budget, kv_dtype=setting.kv_dtype)

    @torch.no_grad()
    def measure(self, setting: CacheSetting) -> Measurement:
        """Reads the text once for quality, once for speed, and once for each passkey."""
        perplexity, kl_divergence = self._quality(setting)
        self.select(setting)
        reply = self._llm.complete(self._ids, max_new_tokens=_DECODED + 1, temperature=0, ignore_eos=True)
        return Measurement(
            setting=setting,
            cache_bytes=self._bytes_held(),
            prefill_tokens_per_second=len(self._ids) / reply.prefill_seconds,
            decode_tokens_per_second=reply.steps / reply.decode_seconds,
            perplexity=perplexity,
            kl_divergence=kl_divergence,
            passkey_accuracy=self._passkey_accuracy(),
        )

    def _quality(self, setting: CacheSetting) -> tuple[float, float]:
        """The perplexity of the text, and the mean KL divergence from the exact float32 cache."""
        if not self._exact_hidden:  # not logits, which for a long text would take gigabytes
            self.select(CacheSetting(None, None, "float32"))
            self._exact_hidden = list(self._hidden_states())
        self.select(setting)
        loss = 0.0
        divergence = 0.0
        targets = torch.tensor(self._ids[1:]).split(_CHUNK)
        for hidden, exact_hidden, target in zip(self._hidden_states(), self._exact_hidden, targets, strict=True):
            logprobs = self._logprobs(hidden)
            exact_logprobs = self._logprobs(exact_hidden)
            loss += float(F.nll_loss(logprobs, target.to(logprobs.device), reduction="sum"))
            divergence += float(F.kl_div(logprobs, exact_logprobs, reduction="sum", log_target=True))
        count = len(self._ids) - 1
        perplexity = math.exp(min(loss / count, _MAX_LOSS))
        return perplexity, max(0.0, divergence / count)  # rounding can leave a divergence just below zero

    def _bytes_held(self) -> int:
        """For exactly the text: a growing cache has spare room, which depends on when it last grew."""
        return Storage(self._llm.session.executor().pool.layout, len(self._ids)).private_bytes

    def _hidden_states(self) -> Iterator[Tensor]:
        """Feeds the text to the present caches, and yields the last block's output for each chunk."""
        last = [self._llm.config.n_layer - 1]
        for chunk in torch.tensor(self._ids[:-1]).split(_CHUNK):
            yield self._llm.model.step({0: chunk}, logits="none", hidden_layers=last).hidden[0][:, 0]

    def _logprobs(self, hidden: Tensor) -> Tensor:
        model = self._llm.model
        with self._llm.session.executor().operators():
            logits: Tensor = model.lm_head(model.transformer.ln_f(hidden))
        return logits.float().log_softmax(-1)

    def _passkey_accuracy(self) -> float | None:
        """The share of the hidden numbers that the model repeats, or None if none is to be hidden."""
        if not self._passkeys:
            return None
        found = [trial for trial in range(self._passkeys) if self._finds_passkey(trial)]
        return len(found) / self._passkeys

    def _finds_passkey(self, trial: int) -> bool:
        """Hides a number in the text, further in with each trial, and has the model complete the sentence again."""
        key = str(random.Random(trial).randrange(10000, 100000))
        encode = self._llm.tokenizer.encode
        needle = encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n", add_special_tokens=False)
        question = encode("\n\nWhat is the pass key? The pass key is", add_special_tokens=False)
        text = self._ids[: max(1, len(self._ids) - len(needle) - len(question))]
        depth = round(len(text) * (trial + 0.5) / self._passkeys)
        prompt = [*text[:depth], *needle, *text[depth:], *question]
        return key in self._llm.generate(prompt, max_new_tokens=8, temperature=0)
