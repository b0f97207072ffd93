"""From the texts of one `LLM.score` call to requests, and from their results to scores."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from litcache.caches.history import common_length
from litcache.errors import LitCacheError, PromptTooLongError, is_integer, token_list
from litcache.generate.job import AssetsOf, as_list, is_conversation, is_single, is_text
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Completion
from litcache.generate.sampling import Sampler, Sampling
from litcache.generate.scoring import ScoredCompletion, ScoringRequest
from litcache.text.assets import TextAssets
from litcache.text.prompts import Encoded, encode_prompt

Continuation = str | Sequence[int] | Tensor


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely a model finds a text. Logarithms are natural.

    Attributes:
        token_ids: The tokens that were scored.
        token_logprobs: The log-probability of each, given all that comes before it.
        is_greedy: Whether each was the likeliest token.
        cached_tokens: How many tokens of the prompt were not computed again.
        compressed_tokens: How many of those were compressed. If any were, the score is approximate.
    """

    token_ids: list[int]
    token_logprobs: list[float]
    is_greedy: bool
    cached_tokens: int
    compressed_tokens: int

    @property
    def logprob(self) -> float:
        """The log-probability of all the tokens together."""
        return sum(self.token_logprobs)

    @property
    def perplexity(self) -> float:
        """The exponential of the mean negative log-probability. If that overflows, it is infinite."""
        return float(torch.tensor(-self.logprob / len(self.token_logprobs), dtype=torch.float64).exp())


def scores_of(completions: Iterable[Completion]) -> Iterator[Score]:
    """A score for each of a `ScoringJob`'s pairs, given what its requests have become."""
    for completion in completions:
        assert isinstance(completion, ScoredCompletion)
        # `scored` has the tokens that the request's pairs share, and then the last token of each pair.
        shared = len(completion.scored) - completion.rival_count - 1
        for ending in range(shared, len(completion.scored)):
            places = [*range(shared), ending]
            is_rival = ending > shared  # the first pair has computed its prompt for it
            yield Score(
                token_ids=[completion.scored[place].token_id for place in places],
                token_logprobs=[completion.scored[place].logprob for place in places],
                is_greedy=all(completion.was_likeliest[place] for place in places),
                cached_tokens=completion.prompt_tokens - shared if is_rival else completion.cached_tokens,
                compressed_tokens=completion.compressed_tokens,
            )


class _ScoredPair(NamedTuple):
    """A prompt and its continuation as token ids."""

    context: list[int]
    targets: list[int]
    boundaries: Sequence[int]
    adapter: str | None


class ScoringJob:
    """The prompts and continuations of one call, all checked. Iterating makes the requests.

    Neighbours that differ only in their last token, such as the letters of a multiple choice, share one request.
    Of the `options`, it reads `sys_prompt`, `raw` and `adapter`.

    Attributes:
        gives_one: Whether the caller expects one score, rather than a list.
    """

    def __init__(
        self,
        prompt: Any,
        continuation: Any,
        options: GenerationOptions,
        assets_of: AssetsOf,
        vocab_size: int,
        max_seq_length: int,
        long_rope_after: int | None,
    ) -> None:
        self._options = options
        self._vocab_size = vocab_size
        self._max_seq_length = max_seq_length
        self._long_rope_after = long_rope_after

        prompt = as_list(prompt)
        continuation = as_list(continuation)
        count = _batch_size(prompt, continuation, options.adapter)
        self.gives_one = count is None
        count = count or 1
        prompts = [prompt] * count if is_single(prompt) else prompt
        continuations = [continuation] * count if _is_one_continuation(continuation) else continuation
        adapters = [options.adapter] * count if isinstance(options.adapter, str | None) else options.adapter

        self._pairs: list[_ScoredPair] = []
        for index, adapter in enumerate(adapters):
            assets = assets_of(adapter)
            try:
                self._pairs.append(self._pair(as_list(prompts[index]), as_list(continuations[index]), adapter, assets))
            except LitCacheError as error:
                if not self.gives_one:
                    error.args = (f"Text {index + 1}: {error}",)
                raise

    def __iter__(self) -> Iterator[ScoringRequest]:
        for _, (pair, *others) in groupby(self._pairs, lambda pair: (pair.context, pair.targets[:-1], pair.adapter)):
            tokens = pair.context + pair.targets[:-1]  # no logits are needed after the last one
            yield ScoringRequest(
                tokens=tokens,
                max_length=len(tokens),
                boundaries=[length for length in pair.boundaries if length < len(pair.context)],
                adapter=pair.adapter,
                targets=pair.targets,
                first_position=len(pair.context) - 1,
                rivals=[other.targets[-1] for other in others],
                long_rope_after=self._long_rope_after,
                wants_reply=False,
                stop_ids=(),
                sampler=Sampler(Sampling(), seed=0, sample=0, processor=None),
                text=None,
                alternatives=None,
            )

    def _pair(self, prompt: Any, continuation: Any, adapter: str | None, assets: TextAssets) -> _ScoredPair:
        if not is_single(prompt) or not _is_one_continuation(continuation):
            raise LitCacheError("Batches do not nest. Give a list of prompts, a list of continuations, or both.")
        if continuation is None:
            whole = self._encode_alone(prompt, assets)
            start = 1
        else:
            whole, start = self._encode_with(prompt, continuation, assets)
        if start >= len(whole.ids):
            raise LitCacheError("There is no token to score. Give a continuation, or a text of at least two tokens.")
        if len(whole.ids) > self._max_seq_length + 1:
            raise PromptTooLongError(
                f"The text has {len(whole.ids)} tokens, and with a max_seq_length of {self._max_seq_length}, at most "
                f"{self._max_seq_length + 1} can be scored at once. Cut it into windows."
            )
        ids = token_list(whole.ids, self._vocab_size, "The text")
        return _ScoredPair(ids[:start], ids[start:], whole.boundaries, adapter)

    def _encode_alone(self, prompt: Any, assets: TextAssets) -> Encoded:
        """Encodes a text that is scored itself. A string gets no template, and a conversation no opening of a reply."""
        if not is_text(prompt):
            return self._encode(prompt, assets)
        if is_conversation(prompt):
            return self._encode(prompt, assets, template_kwargs={"add_generation_prompt": False})
        if self._options.sys_prompt is not None:
            raise LitCacheError("With no continuation, a string is scored as it is. Leave sys_prompt out.")
        tokenizer = assets.require_tokenizer()
        return encode_prompt(
            tokenizer, prompt, sys_prompt=None, raw=True, template_kwargs=None, max_seq_length=self._max_seq_length
        )

    def _encode_with(self, prompt: Any, continuation: Any, assets: TextAssets) -> tuple[Encoded, int]:
        """The ids of both together, and where the continuation starts. A token that spans the two is part of it."""
        context = self._encode(prompt, assets)
        if isinstance(continuation, str) and is_text(prompt):
            whole = self._encode(prompt, assets, reply=continuation)
            start = common_length(context.ids, whole.ids)
            if start == 0:
                raise LitCacheError("The prompt's only token merges with the continuation. Give a longer prompt.")
            return whole, start
        if isinstance(continuation, str):
            continuation = assets.require_tokenizer().encode(continuation, add_special_tokens=False)
        return context._replace(ids=[*context.ids, *continuation]), len(context.ids)

    def _encode(
        self, prompt: Any, assets: TextAssets, reply: str = "", template_kwargs: Mapping[str, Any] | None = None
    ) -> Encoded:
        options = self._options
        if not is_text(prompt):
            if options.sys_prompt is not None:
                raise LitCacheError("sys_prompt cannot be added to token ids. Give the prompt as text.")
            return Encoded(prompt)
        tokenizer = assets.require_tokenizer()
        return encode_prompt(
            tokenizer, prompt, options.sys_prompt, options.raw, template_kwargs, self._max_seq_length, reply=reply
        )


def _is_one_continuation(continuation: Any) -> bool:
    if isinstance(continuation, str | None):
        return True
    if not isinstance(continuation, list | tuple):
        kind = type(continuation).__name__
        raise LitCacheError(f"A continuation is a string or a list of token ids, not {kind}.")
    return all(map(is_integer, continuation))


def _batch_size(prompt: Any, continuation: Any, adapter: Any) -> int | None:
    """How many scores there will be; None for just one that is in no list. What is no list goes with each."""
    lengths = {}
    if not is_single(prompt):
        lengths["prompts"] = len(prompt)
    if not _is_one_continuation(continuation):
        lengths["continuations"] = len(continuation)
    if not isinstance(adapter, str | None):
        if not lengths:
            raise LitCacheError("A list of adapters goes with a list of texts. For one text, give one name.")
        lengths["adapters"] = len(adapter)
    if len(set(lengths.values())) > 1:
        counts = " and ".join(f"{length} {name}" for name, length in lengths.items())
        raise LitCacheError(f"There are {counts}. Give as many of each, or one that is in no list.")
    return next(iter(lengths.values()), None)
