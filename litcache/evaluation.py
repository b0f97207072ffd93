"""A loaded model as lm-eval sees it. Texts are tokenised, cut and windowed as in lm-eval's transformers backend."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from litcache.compression.base import Compressor
from litcache.compression.selection import Keep
from litcache.errors import LitCacheError
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Completion, Request
from litcache.generate.scoring_job import Score
from litcache.session import Session
from litcache.text.messages import read_messages
from litcache.text.prompts import END_OF_PROMPT, render_messages

_SAMPLING_OPTIONS = ("top_k", "top_p", "min_p", "repetition_penalty")


class ContextCompression(NamedTuple):
    """How each context is compressed before anything is scored or generated after it."""

    compressor: Compressor
    keep: Keep


@dataclass
class EvaluationTally:
    """Counts over all the requests of a run, for its last line."""

    requests: int = 0
    context_tokens: int = 0
    cached_tokens: int = 0
    compressed_tokens: int = 0
    cut_contexts: int = 0  # those that lost their beginning in order to fit


class _Case(NamedTuple):
    """One of lm-eval's requests as token ids."""

    context: list[int]
    continuation: list[int]  # empty if it is to be generated


AnyResult = TypeVar("AnyResult", Score, Completion)


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Answers lm-eval's three kinds of request through the decode loop, and so through the model's caches."""

    def __init__(
        self,
        session: Session,
        adapter: str | None = None,
        compression: ContextCompression | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._session = session
        self._adapter = adapter
        self._compression = compression
        self._template_kwargs = dict(template_kwargs or {})
        self._tokenizer = session.assets_of(adapter).require_tokenizer()
        self.max_length = session.max_seq_length()
        self.tally = EvaluationTally()

    # Text

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        token = self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id
        if token is None:
            raise LitCacheError("The tokenizer has no bos_token and no eos_token to put before a text. Name one.")
        return token

    @property
    def tokenizer_name(self) -> str:
        return "litcache"  # it is only a key to lm-eval's cache of requests, which is not used

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            first_token = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = not string.startswith(first_token)
        return self._tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders messages. With no generation prompt, the last one begins the reply, and is left open."""
        template = self._tokenizer.chat_template
        if not template:
            raise LitCacheError("This model has no chat template. Leave --apply_chat_template out.")
        extras = self._template_kwargs | {"add_generation_prompt": add_generation_prompt}
        messages = read_messages(chat_history, template=template)
        if add_generation_prompt:
            return render_messages(self._tokenizer, messages, extras)
        messages[-1]["content"] += f"{END_OF_PROMPT} "
        text, found, rest = render_messages(self._tokenizer, messages, extras).rpartition(END_OF_PROMPT)
        if not found:
            raise LitCacheError("The chat template leaves out the task's gen_prefix. Leave --apply_chat_template out.")
        template_trims = not rest.startswith(" ")
        return text.rstrip() if template_trims else text  # as transformers does

    # lm-eval's requests

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        cases = [self._fitted(context, continuation) for _, context, continuation in requests]
        return [(score.logprob, score.is_greedy) for score in self._run(cases, self._score, self._compression)]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        if self._compression is not None:
            warnings.warn("A perplexity task has no context, so none of it is compressed.", stacklevel=2)
        windows_by_text = [self._windows(request.args[0]) for request in requests]
        cases = [window for windows in windows_by_text for window in windows]
        scores = iter(self._run(cases, self._score, compression=None))
        return [sum(next(scores).logprob for _ in windows) for windows in windows_by_text]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        places_by_settings = defaultdict(list)
        for place, request in enumerate(requests):
            places_by_settings[repr(request.args[1])].append(place)
        texts: dict[int, str] = {}
        for places in places_by_settings.values():
            contexts = [requests[place].args[0] for place in places]
            texts.update(zip(places, self._generate(contexts, settings=requests[places[0]].args[1]), strict=True))
        return [texts[place] for place in range(len(requests))]

    # Scoring

    def _fitted(self, context: list[int], continuation: list[int]) -> _Case:
        """The case with its context cut, if need be, so that all of the continuation fits."""
        if not continuation:
            raise LitCacheError("The task has a continuation with no token to score. Check its choices and targets.")
        room = self.max_length + 1 - len(continuation)  # the last token is scored, but not read
        return _Case(self._cut(context, room), continuation)

    def _windows(self, text: str) -> list[_Case]:
        """Contexts and continuations that score each token of a text once."""
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return [_Case(*make_disjoint_window(window)) for window in windows]

    def _score(self, cases: Sequence[_Case]) -> Iterator[Score]:
        contexts = [case.context for case in cases]
        continuations = [case.continuation for case in cases]
        job = self._session.scoring_job(contexts, continuations, GenerationOptions(adapter=self._adapter))
        return self._session.scores(job)

    # Generating

    def _generate(self, contexts: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
        """The replies to contexts that have the same `generation_kwargs`."""
        options = self._generation_options(settings)
        room = self.max_length - options.max_new_tokens
        cases = [_Case(self._cut(self.tok_encode(text) or [self.prefix_token_id], room), []) for text in contexts]
        # A reply's text leaves out special tokens, so those that are stop strings are watched for by their ids.
        special_stops = {token for token, text in self._tokenizer.special_tokens.items() if text in options.stops}

        def with_special_stops(request: Request) -> Request:
            request.stop_ids = special_stops.union(request.stop_ids)
            return request

        def complete(some: Sequence[_Case]) -> Iterator[Completion]:
            job = self._session.job([case.context for case in some], options)
            return self._session.loop.completions(map(with_special_stops, job))

        return [reply.text for reply in self._run(cases, complete, self._compression)]

    def _generation_options(self, settings: Mapping[str, Any]) -> GenerationOptions:
        unread = dict(normalize_gen_kwargs(settings))
        temperature = unread.pop("temperature", 1.0)
        options = GenerationOptions(
            max_new_tokens=unread.pop("max_gen_toks"),
            stop=[stop for stop in unread.pop("until") if stop],
            temperature=temperature if unread.pop("do_sample") else 0.0,
            adapter=self._adapter,
            **{name: unread.pop(name) for name in _SAMPLING_OPTIONS if name in unread},
        )
        if unread:
            warnings.warn(f"These generation_kwargs are not used: {', '.join(unread)}.", stacklevel=2)
        return options

    # All kinds

    def _cut(self, context: list[int], room: int) -> list[int]:
        """As much of the context's end as fits."""
        if room < 1:
            raise LitCacheError(
                f"The task has a continuation or a max_gen_toks that leaves no room for its context in "
                f"{self.max_length} tokens. Raise --max_seq_length, or lower max_gen_toks in --gen_kwargs."
            )
        if len(context) <= room:
            return context
        self.tally.cut_contexts += 1
        return context[-room:]

    def _run(
        self,
        cases: Sequence[_Case],
        compute: Callable[[Sequence[_Case]], Iterable[AnyResult]],
        compression: ContextCompression | None,
    ) -> list[AnyResult]:
        """The result of each case. They are computed in sorted order, which keeps shared beginnings together."""
        order = sorted(range(len(cases)), key=cases.__getitem__)
        in_order = [cases[place] for place in order]
        if compression is None:
            results = compute(in_order) if cases else []
        else:
            results = self._after_compressing(in_order, compute, compression)
        by_place = {}
        for place, result in zip(order, tqdm(results, "Evaluating", len(cases), disable=None), strict=True):
            by_place[place] = result
            self.tally.requests += 1
            self.tally.context_tokens += len(cases[place].context)
            self.tally.cached_tokens += result.cached_tokens
            self.tally.compressed_tokens += result.compressed_tokens
        return [by_place[place] for place in range(len(cases))]

    def _after_compressing(
        self,
        cases: Sequence[_Case],
        compute: Callable[[Sequence[_Case]], Iterable[AnyResult]],
        compression: ContextCompression,
    ) -> Iterator[AnyResult]:
        """Takes one context at a time, so that no case is served by another's compression."""
        for context, sharers in groupby(cases, key=lambda case: case.context):
            with self._compressed(context[:-1], compression):  # the last token's logits are needed
                results = list(compute(list(sharers)))
            yield from results

    @contextmanager
    def _compressed(self, ids: list[int], compression: ContextCompression) -> Iterator[None]:
        if not ids:
            yield
            return
        prefix = self._session.pin(ids, compression.compressor, compression.keep, self._adapter)
        try:
            yield
        finally:
            prefix.release()
