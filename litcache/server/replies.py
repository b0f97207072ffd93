"""Replies in OpenAI's shapes, whole or as a stream of chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from litcache.generate.grammar import vocabulary
from litcache.generate.job import Job
from litcache.generate.sampling import TokenLogprob
from litcache.server.parsing import ContentPart, ReplyParser, ReplyPart, ThinkingPart
from litcache.server.refusals import Refusal
from litcache.server.worker import ChoiceProgress
from litcache.text.messages import THINK

JsonObject = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
_PROMPT_ENDING_TOKENS = 16  # enough to hold a spelled-out <think>, and white space after it


class TokenSpeller:
    """Gives a token's bytes, which may be part of a character. Making the first one for a model takes a moment."""

    def __init__(self, job: Job) -> None:
        self._special_tokens = job.assets.require_tokenizer().special_tokens
        self._vocabulary = vocabulary(job.assets, job.vocab_size)

    def as_bytes(self, token: int) -> bytes:
        if token in self._special_tokens:
            return self._special_tokens[token].encode()
        return self._vocabulary.decode_bytes([token])

    def as_text(self, token: int) -> str:
        return self.as_bytes(token).decode(errors="backslashreplace")

    def character_count(self, token: int) -> int:
        """How many characters begin in the token."""
        return len([byte for byte in self.as_bytes(token) if not _continues_a_character(byte)])


class ReplyWriter(ABC):
    """Writes the response to one call. A whole response is the chunks of its stream, joined.

    Attributes:
        requests: Those of the job, one for each of the response's choices.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str, job: Job) -> None:
        self.requests = list(job)
        self._samples = job.options.num_samples
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._speller = None if job.options.logprobs is None else TokenSpeller(job)

    @abstractmethod
    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        """The choice of each chunk that this progress makes."""

    @abstractmethod
    def _joined(self, chunks: Sequence[JsonObject]) -> JsonObject:
        """The text or the message that one choice's chunks add up to."""

    async def events(self, updates: AsyncIterator[ChoiceProgress], with_usage: bool) -> AsyncIterator[str]:
        """The response as server-sent events. An error is one of them, since the status has been sent."""
        head = self._head | {"object": self.chunk_object}
        if with_usage:
            head["usage"] = None
        try:
            async for progress in updates:
                for choice in self.choices(progress):
                    yield _event(head | {"choices": [choice]})
            if with_usage:
                yield _event(head | {"choices": [], "usage": self._usage()})
        except Refusal as refusal:
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"

    def whole(self, chunks: Sequence[JsonObject]) -> JsonObject:
        """The response, from all that `choices` has given."""
        by_choice: list[list[JsonObject]] = [[] for _ in self.requests]
        for chunk in chunks:
            by_choice[chunk["index"]].append(chunk)
        choices = []
        for index, own in enumerate(by_choice):
            ending = {"index": index, "logprobs": _joined_logprobs(own), "finish_reason": own[-1]["finish_reason"]}
            choices.append(self._joined(own) | ending)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> JsonObject:
        first_samples = self.requests[:: self._samples]  # a prompt counts once, however many samples it has
        prompt_tokens = sum(request.prompt_length for request in first_samples)
        cached_tokens = sum(request.cached_tokens or 0 for request in first_samples)
        new_tokens = sum(len(request.tokens) - request.prompt_length for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }

    def _shown_logprobs(self, progress: ChoiceProgress) -> list[TokenLogprob]:
        """The log-probabilities of the new tokens, leaving out an end-of-sequence token."""
        stop_ids = self.requests[progress.choice].stop_ids
        return [entry for entry in progress.logprobs if entry.token_id not in stop_ids]


class TextWriter(ReplyWriter):
    """Writes the response of /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model_name: str, job: Job) -> None:
        super().__init__(model_name, job)
        self._text_offsets = [0] * len(self.requests)

    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        yield {
            "index": progress.choice,
            "text": progress.text,
            "logprobs": None if self._speller is None else self._logprob_columns(progress, self._speller),
            "finish_reason": progress.finish_reason,
        }

    def _logprob_columns(self, progress: ChoiceProgress, speller: TokenSpeller) -> JsonObject:
        columns: JsonObject = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in self._shown_logprobs(progress):
            top = {speller.as_text(token): _finite(logprob) for token, logprob in entry.alternatives.items()}
            columns["tokens"].append(speller.as_text(entry.token_id))
            columns["token_logprobs"].append(_finite(entry.logprob))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._text_offsets[progress.choice])
            self._text_offsets[progress.choice] += speller.character_count(entry.token_id)
        return columns

    def _joined(self, chunks: Sequence[JsonObject]) -> JsonObject:
        return {"text": "".join(chunk["text"] for chunk in chunks)}


class ChatWriter(ReplyWriter):
    """Writes the response of /v1/chat/completions. `functions` and `several_calls` are those of `ReplyParser`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, job: Job, functions: Mapping[str, Any], several_calls: bool) -> None:
        super().__init__(model_name, job)
        last_tokens = self.requests[0].tokens[-_PROMPT_ENDING_TOKENS:]
        prompt_ending = job.assets.require_tokenizer().decode(last_tokens, skip_special_tokens=False)
        thinking = prompt_ending.rstrip().endswith(THINK) and job.options.json_schema is None
        self._parsers = [ReplyParser(thinking, functions, several_calls) for _ in self.requests]
        self._begun: set[int] = set()

    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        index = progress.choice
        parser = self._parsers[index]
        deltas: list[JsonObject] = []
        if index not in self._begun:
            self._begun.add(index)
            deltas.append({"role": "assistant", "content": ""})
        deltas += map(_delta, parser.push(progress.text, last=progress.finish_reason is not None))

        logprobs = None if self._speller is None else {"content": self._logprob_entries(progress, self._speller)}
        if not deltas and logprobs and logprobs["content"]:  # the parser holds their text back
            deltas.append({})
        for delta in deltas[:-1]:
            yield _chat_choice(index, delta)
        if deltas:
            yield _chat_choice(index, deltas[-1], logprobs)

        if progress.finish_reason == "stop" and parser.calls > 0:
            yield _chat_choice(index, {}, finish_reason="tool_calls")
        elif progress.finish_reason is not None:
            yield _chat_choice(index, {}, finish_reason=progress.finish_reason)

    def _logprob_entries(self, progress: ChoiceProgress, speller: TokenSpeller) -> list[JsonObject]:
        def described(token: int, logprob: float) -> JsonObject:
            return {"token": speller.as_text(token), "logprob": _finite(logprob), "bytes": [*speller.as_bytes(token)]}

        entries = []
        for entry in self._shown_logprobs(progress):
            top = [described(token, logprob) for token, logprob in entry.alternatives.items()]
            entries.append(described(entry.token_id, entry.logprob) | {"top_logprobs": top})
        return entries

    def _joined(self, chunks: Sequence[JsonObject]) -> JsonObject:
        deltas = [chunk["delta"] for chunk in chunks]
        content = "".join(delta.get("content", "") for delta in deltas)
        thinking = "".join(delta.get("reasoning_content", "") for delta in deltas)
        calls = []
        for delta in deltas:
            for call in delta.get("tool_calls", ()):
                calls.append({name: value for name, value in call.items() if name != "index"})

        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if thinking:
            message["reasoning_content"] = thinking
        if calls:
            message["tool_calls"] = calls
            message["content"] = content or None
        return {"message": message}


def _delta(part: ReplyPart) -> JsonObject:
    if isinstance(part, ThinkingPart):
        return {"reasoning_content": part.text}
    if isinstance(part, ContentPart):
        return {"content": part.text}
    function = {"name": part.name, "arguments": part.arguments}
    call = {"index": part.number, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
    return {"tool_calls": [call]}


def _chat_choice(
    index: int, delta: JsonObject, logprobs: JsonObject | None = None, finish_reason: str | None = None
) -> JsonObject:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _joined_logprobs(chunks: Sequence[JsonObject]) -> JsonObject | None:
    """On either route, a chunk's `logprobs` are lists by name, to which the next chunk's are appended."""
    joined: JsonObject = defaultdict(list)
    for chunk in chunks:
        for name, values in (chunk["logprobs"] or {}).items():
            joined[name] += values
    return joined or None


def _event(content: JsonObject) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def _continues_a_character(byte: int) -> bool:
    """In UTF-8, such a byte begins with the bits 10."""
    return byte >> 6 == 0b10
