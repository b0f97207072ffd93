"""Replies in OpenAI's shapes, whole or as chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.server.parsing import ReplyParser
from litcache.server.worker import Progress

Json = dict[str, Any]

_LOWEST = -9999.0  # JSON has no minus infinity


class Reply(ABC):
    prefix: str
    objects: tuple[str, str]  # whole, and as a chunk

    def __init__(self, model: str, requests: Sequence[Request], samples: int, spell: Callable[[int], bytes]) -> None:
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._requests, self._samples, self._spell = requests, samples, spell

    @abstractmethod
    def choices(self, progress: Progress) -> Iterator[Json]:
        """Of a stream's chunks."""

    @abstractmethod
    def _joined(self, index: int, parts: Sequence[Json]) -> Json: ...

    def chunk(self, choices: list[Json], **extra: Any) -> Json:
        return self._head | {"object": self.objects[1], "choices": choices} | extra

    def whole(self, parts: Sequence[Json]) -> Json:
        choices = []
        for index in range(len(self._requests)):
            own = [part for part in parts if part["index"] == index]
            logprobs = [part["logprobs"] for part in own if part["logprobs"]]
            merged = {key: [x for some in logprobs for x in some[key]] for key in logprobs[0]} if logprobs else None
            ending = {"index": index, "logprobs": merged, "finish_reason": own[-1]["finish_reason"]}
            choices.append(self._joined(index, own) | ending)
        return self._head | {"object": self.objects[0], "choices": choices, "usage": self.usage()}

    def usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = self._requests[:: self._samples]
        prompt = sum(request.prompt_length for request in firsts)
        new = sum(len(request.tokens) - request.prompt_length for request in self._requests)
        details = {"prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens or 0 for request in firsts)}}
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new} | details

    def _text_of(self, token: int) -> str:
        return self._spell(token).decode(errors="backslashreplace")

    def _shown(self, progress: Progress) -> Sequence[TokenLogprob] | None:
        request = self._requests[progress.choice]
        shown = [entry for entry in progress.logprobs if entry.token_id not in request.stop_ids]
        return None if request.alternatives is None else shown


class TextReply(Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets = [0] * len(self._requests)

    def choices(self, progress: Progress) -> Iterator[Json]:
        logprobs: Json | None = None
        if (shown := self._shown(progress)) is not None:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            for entry in shown:
                top = {self._text_of(token): max(x, _LOWEST) for token, x in entry.alternatives.items()}
                values = self._text_of(entry.token_id), max(entry.logprob, _LOWEST), top, self._offsets[progress.choice]
                for column, value in zip(logprobs.values(), values, strict=True):
                    column.append(value)
                self._offsets[progress.choice] += sum(byte & 0xC0 != 0x80 for byte in self._spell(entry.token_id))
        yield {
            "index": progress.choice,
            "text": progress.text,
            "logprobs": logprobs,
            "finish_reason": progress.finish_reason,
        }

    def _joined(self, index: int, parts: Sequence[Json]) -> Json:
        return {"text": "".join(part["text"] for part in parts)}


class ChatReply(Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, *arguments: Any, parser: Callable[[], ReplyParser]) -> None:
        super().__init__(*arguments)
        self._new_parser, self._parsers = parser, dict[int, ReplyParser]()

    def choices(self, progress: Progress) -> Iterator[Json]:
        index, reason, deltas = progress.choice, progress.finish_reason, list[Json]()
        if index not in self._parsers:
            self._parsers[index] = self._new_parser()
            deltas.append({"role": "assistant", "content": ""})
        deltas += self._parsers[index].push(progress.text, last=reason is not None)
        shown = self._shown(progress)
        logprobs = None if shown is None else {"content": list(map(self._entry, shown))}
        deltas = deltas or [{}] * bool(shown)
        for delta in deltas:
            own = logprobs if delta is deltas[-1] else None
            yield {"index": index, "delta": delta, "logprobs": own, "finish_reason": None}
        if reason is not None:
            reason = "tool_calls" if reason == "stop" and self._parsers[index].calls else reason
            yield {"index": index, "delta": {}, "logprobs": None, "finish_reason": reason}

    def _entry(self, entry: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._text_of(token), "logprob": max(logprob, _LOWEST), "bytes": list(self._spell(token))}

        top = [described(*alternative) for alternative in entry.alternatives.items()]
        return described(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _joined(self, index: int, parts: Sequence[Json]) -> Json:
        deltas = [part["delta"] for part in parts]
        content, thinking = ("".join(x.get(field, "") for x in deltas) for field in ("content", "reasoning_content"))
        calls = [{k: v for k, v in call.items() if k != "index"} for x in deltas for call in x.get("tool_calls", ())]
        message = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        extras = {"reasoning_content": thinking, "tool_calls": calls}
        return {"message": message | {name: value for name, value in extras.items() if value}}
