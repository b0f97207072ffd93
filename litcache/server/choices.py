"""What /v1/completions and /v1/chat/completions share: replies are choices, and a stream is chunks of them."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from litcache.generate.job import Job
from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.server.bodies import MAX_CHOICES, ClosedObject, GeneratingBody, StopString, StopStrings
from litcache.server.logprobs import ShownLogprobs, TokenSpeller
from litcache.server.refusals import Refusal
from litcache.server.worker import ChoiceProgress
from litcache.server.writers import JsonObject, Omission, ReplyWriter, new_key


class _StreamOptions(ClosedObject):
    """The field `stream_options`."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding, which changes no reply


class _ResponseFormat(ClosedObject):
    """The field `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonObject | None = None

    def wanted_schema(self) -> JsonObject | None:
        return schema_of(self.type, (self.json_schema or {}).get("schema"), "response_format")


def schema_of(format_type: str, schema: object, param: str) -> JsonObject | None:
    """The JSON schema that one of OpenAI's three formats comes to."""
    if format_type == "text":
        return None
    if format_type == "json_object":
        return {"type": "object"}
    if not isinstance(schema, dict):
        raise Refusal(f"{param} of the type json_schema needs a schema, as an object.", param)
    return schema


class ChoicesBody(GeneratingBody):
    """The fields that both routes have."""

    stop: StopString | StopStrings | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: _ResponseFormat | None = None
    stream_options: _StreamOptions | None = None

    @property
    def wants_usage(self) -> bool:
        """Whether a stream ends with a chunk that counts the tokens."""
        return self.stream_options is not None and bool(self.stream_options.include_usage)

    def choice_options(self) -> dict[str, Any]:
        """The fields of `GenerationOptions` that these come to."""
        schema = None if self.response_format is None else self.response_format.wanted_schema()
        return {"stop": self.stop, "num_samples": self.n, "json_schema": schema}


class ChoicesWriter(ReplyWriter):
    """Writes the response of either route."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    end_of_stream = "data: [DONE]\n\n"

    def __init__(
        self,
        model_name: str,
        job: Job,
        requests: Sequence[Request],
        with_usage: bool,
        omissions: Collection[Omission] = (),
    ) -> None:
        super().__init__(model_name, job, requests, omissions)
        self._head = {"id": f"{self.id_prefix}-{new_key()}", "created": int(time.time()), "model": model_name}
        self._with_usage = with_usage
        self.speller: TokenSpeller | None = None
        self._shown: list[ShownLogprobs] = []
        if job.options.logprobs is not None:
            self.speller = TokenSpeller(job)
            self._shown = [ShownLogprobs(self.speller, job.options.stops, request.stop_ids) for request in requests]

    @abstractmethod
    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        """The choice of each chunk that this progress makes."""

    @abstractmethod
    def joined(self, index: int, chunks: Sequence[JsonObject]) -> JsonObject:
        """The text or the message that one choice's chunks add up to."""

    def shown_logprobs(self, progress: ChoiceProgress) -> list[TokenLogprob]:
        """The log-probabilities that go with this progress, without those of the tokens that end a reply."""
        stop_string = self.requests[progress.choice].stop_string
        return self._shown[progress.choice].push(progress.logprobs, progress.finish_reason is not None, stop_string)

    def opening(self) -> Iterator[JsonObject]:
        yield from ()

    def events(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        for choice in self.choices(progress):
            yield self._chunk([choice])

    def closing(self) -> Iterator[JsonObject]:
        if self._with_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def keep_alive(self) -> None:
        return None

    def failure(self, refusal: Refusal) -> JsonObject:
        return refusal.for_openai

    def whole(self, updates: Sequence[ChoiceProgress]) -> JsonObject:
        by_choice: list[list[JsonObject]] = [[] for _ in self.requests]
        for progress in updates:
            by_choice[progress.choice] += self.choices(progress)
        choices = []
        for index, own in enumerate(by_choice):
            ending = {"index": index, "logprobs": _joined_logprobs(own), "finish_reason": own[-1]["finish_reason"]}
            choices.append(self.joined(index, own) | ending)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[JsonObject]) -> JsonObject:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._with_usage else chunk

    def _usage(self) -> JsonObject:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.new,
            "total_tokens": usage.prompt + usage.new,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _joined_logprobs(chunks: Sequence[JsonObject]) -> JsonObject | None:
    """Joins the `logprobs` of one choice's chunks. On either route, those are lists by name."""
    joined: JsonObject = defaultdict(list)
    for chunk in chunks:
        for name, values in (chunk["logprobs"] or {}).items():
            joined[name] += values
    return joined or None
