"""Choosing a token from logits on the host. device_sampling.py does the same for a whole step on a GPU."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litcache.errors import LitCacheError, check_integer, check_number
from litcache.generate.grammar import Grammar
from litcache.generate.noise import NOISE_RANGE, Noise
from litcache.generate.penalties import Penalizer, Penalties

LogitsProcessor = Callable[[list[int], Tensor], Tensor]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before any sampling option, and the likeliest tokens beside it."""

    token_id: int
    logprob: float
    alternatives: dict[int, float]  # by token id, likeliest first


@dataclass(frozen=True)
class Sampling:
    """The sampling options with every value settled. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        check_integer("top_k", self.top_k, minimum=0)
        check_number("top_p", self.top_p, maximum=1)
        check_number("min_p", self.min_p, maximum=1)
        check_number("repetition_penalty", self.repetition_penalty, above=True)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    @classmethod
    def resolve(cls, generation_config: Mapping[str, Any], **options: Any) -> "Sampling":
        """Options that are None come from the checkpoint. Unless it or an option asks to sample, decoding is greedy."""
        given = {name: value for name, value in options.items() if value is not None}
        cls(**given)  # checked apart, so that the checkpoint is not blamed for them
        values = {name: generation_config[name] for name in options if generation_config.get(name) is not None} | given
        asks_to_sample = generation_config.get("do_sample") or given.keys() - {"repetition_penalty"}
        if not asks_to_sample:
            values["temperature"] = 0.0
        try:
            return cls(**values)
        except LitCacheError as error:
            raise LitCacheError(f"In generation_config.json, {error} Give the option yourself.") from error


class Sampler:
    """Chooses one reply's tokens. Its randomness depends on the seed, the sample and the position, and nothing else."""

    def __init__(
        self,
        sampling: Sampling,
        seed: int,
        sample: int,
        processor: LogitsProcessor | None,
        grammar: Grammar | None = None,
        penalties: Penalties | None = None,
    ) -> None:
        self.sampling = sampling
        self.noise = Noise(seed, sample)
        self.processor = processor
        self.grammar = grammar
        self.has_penalties = sampling.repetition_penalty != 1 or bool(penalties)
        self._penalties = penalties or Penalties()
        self._penalizer: Penalizer | None = None  # made at the first token, so that waiting requests stay small

    def choose(self, logits: np.ndarray, tokens: list[int]) -> int:
        """The next token, given the prompt and the reply so far."""
        token = self._choose(logits, tokens)
        self.advance(token)
        return token

    def advance(self, token: int) -> None:
        """Moves past a token that has been chosen."""
        if self.grammar is not None:
            self.grammar.advance(token)

    def penalizer(self, tokens: list[int], vocab_size: int) -> Penalizer:
        """What applies this reply's penalties. At the first call, the `tokens` must be just the prompt."""
        if self._penalizer is None:
            self._penalizer = Penalizer(self.sampling.repetition_penalty, self._penalties, tokens, vocab_size)
        return self._penalizer

    def _choose(self, logits: np.ndarray, tokens: list[int]) -> int:
        sampling = self.sampling
        best = int(logits.argmax())  # NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise LitCacheError(
                "The model's logits are not finite: its weights are damaged, or a value overflowed float16. "
                "Try kv_dtype='bfloat16', which has float32's range and takes no more memory, or else "
                "precision='32-true'."
            )
        adjusted = self._adjust(logits, tokens)
        if adjusted is not logits:
            best = int(adjusted.argmax())
            if not math.isfinite(adjusted[best]):
                raise LitCacheError(
                    "logits_processor or repetition_penalty left no finite logit to choose. Allow a token."
                )
        if sampling.is_greedy:
            return best
        ids, scores = candidates(adjusted, float(adjusted[best]), sampling)
        return int(ids[(scores + self.noise.at(len(tokens), ids)).argmax()])

    def _adjust(self, logits: np.ndarray, tokens: list[int]) -> np.ndarray:
        """The logits after penalties, the user's processor and the grammar. With none of those, the same array."""
        if self.has_penalties:
            logits = self.penalizer(tokens, len(logits)).apply(logits, tokens)
        if self.processor is not None:
            result = self.processor(list(tokens), torch.tensor(logits))
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise LitCacheError(
                    f"logits_processor must return a tensor of the shape it is given, {list(logits.shape)}."
                )
            logits = result.detach().float().cpu().numpy()
        return logits if self.grammar is None else self.grammar.restrict(logits)


def candidates(logits: np.ndarray, peak: float, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The ids that top-k, top-p and min-p leave, in that order, and their scaled logits. Ties stay together."""
    floor = max(peak - NOISE_RANGE * sampling.temperature, float(np.finfo(np.float32).min))
    if 0 < sampling.top_k < len(logits):
        floor = max(floor, float(np.partition(logits, -sampling.top_k)[-sampling.top_k]))
    ids = np.flatnonzero(logits >= floor)
    scores = (logits[ids].astype(np.float64) - peak) / sampling.temperature
    lowest = math.log(sampling.min_p) if sampling.min_p else -math.inf
    if sampling.top_p < 1:
        lowest = max(lowest, _nucleus_edge(scores, sampling.top_p))
    kept = scores >= lowest
    return ids[kept], scores[kept]


def _nucleus_edge(scores: np.ndarray, top_p: float) -> float:
    """The lowest score among the fewest tokens that reach top_p. Sorts only about as many as that takes."""
    needed = top_p * np.exp(scores).sum()
    count = 64
    while True:
        count = min(count, len(scores))
        top = np.sort(np.partition(scores, -count)[-count:])[::-1]
        edge = int(np.searchsorted(np.exp(top).cumsum(), needed))
        if edge < count or count == len(scores):
            return float(top[min(edge, count - 1)])
        count *= 16


def token_logprob(logits: np.ndarray, token: int, alternatives: int) -> TokenLogprob:
    logprobs = torch.from_numpy(logits).log_softmax(-1)
    top = logprobs.topk(min(alternatives, len(logits)))
    return TokenLogprob(
        token, float(logprobs[token]), dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    )
