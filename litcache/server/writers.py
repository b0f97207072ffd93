"""What writes the response to a call, whole or as server-sent events."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from litcache.generate.job import Job
from litcache.generate.request import Request
from litcache.server.refusals import Refusal
from litcache.server.worker import ChoiceProgress
from litcache.text.parts import CallArguments, CallEnd, CallStart, ThinkingPart

JsonObject = dict[str, Any]
BlockKind = Literal["thinking", "text", "call"]

# What a call asks for and does not get, where to refuse it would stop an agent. The log and a header name each.
Omission = Literal[
    "broken_arguments",
    "call_parsing",
    "context_edits",
    "hosted_tools",
    "media",
    "old_messages",
    "schema_keywords",
    "thinking_budget",
    "tool_grammar",
]


class Usage(NamedTuple):
    """The tokens of one call."""

    prompt: int
    cached: int  # among those of the prompt
    new: int
    reasoning: int  # among the new ones


class ReplyWriter(ABC):
    """Puts the replies of one call into the shape of its API. It is used for a stream or for `whole`, not both.

    Attributes:
        requests: One for each reply. A prompt's samples are next to each other.
        unenforced: The keywords of the call's schemas that are not enforced, each with its field.
    """

    end_of_stream: ClassVar[str] = ""

    def __init__(self, model_name: str, job: Job, requests: Sequence[Request], omissions: Collection[Omission]) -> None:
        self.model_name = model_name
        self.requests = requests
        self.prompts = requests[:: job.options.num_samples]  # a prompt counts once, however many samples it has
        self.omissions = set(omissions)
        if any(request.dropped_messages for request in requests):
            self.omissions.add("old_messages")
        if job.leaves_calls_unparsed:
            self.omissions.add("call_parsing")
        self.unenforced = job.unenforced
        if job.unenforced:
            self.omissions.add("schema_keywords")

    @abstractmethod
    def opening(self) -> Iterator[JsonObject]:
        """The events that come before the model has read the prompt."""

    @abstractmethod
    def events(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        """The events that this progress makes."""

    @abstractmethod
    def closing(self) -> Iterator[JsonObject]:
        """The events that come once every reply has finished."""

    @abstractmethod
    def keep_alive(self) -> JsonObject | None:
        """An event that says nothing, if the API has one."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> JsonObject:
        """The event for an error that comes after a stream's status has been sent."""

    @abstractmethod
    def whole(self, updates: Sequence[ChoiceProgress]) -> JsonObject:
        """The response, from all the progress that the replies have made."""

    def is_slow(self, progress: ChoiceProgress) -> bool:
        """Whether its `events` may take too long to make in the event loop."""
        return False

    @property
    def is_finished(self) -> bool:
        return all(request.finish_reason for request in self.requests)

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt=sum(request.prompt_length for request in self.prompts),
            cached=sum(request.cached_tokens or 0 for request in self.prompts),
            new=sum(len(request.tokens) - request.prompt_length for request in self.requests),
            reasoning=sum(request.reasoning_tokens for request in self.requests),
        )


@dataclass
class ReplyBlock:
    """A run of a reply's parts of one kind. Anthropic calls it a content block, and OpenAI an output item."""

    kind: BlockKind
    index: int
    name: str = ""  # of a call's function
    pieces: list[str] = field(default_factory=list)
    is_broken: bool = False  # a call that was cut off or malformed; what the model wrote for it follows as text

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ReplyWriter):
    """Writes one reply as a list of blocks, each of which opens, grows and closes before the next."""

    def __init__(self, model_name: str, job: Job, omissions: Collection[Omission]) -> None:
        super().__init__(model_name, job, list(job), omissions)
        (self.request,) = self.requests
        self.key = new_key()  # all the response's ids are made from it
        self._blocks: list[ReplyBlock] = []
        self._open: ReplyBlock | None = None

    @abstractmethod
    def opened(self, block: ReplyBlock) -> Iterator[JsonObject]:
        """The events with which a block begins."""

    @abstractmethod
    def grown(self, block: ReplyBlock, text: str) -> Iterator[JsonObject]:
        """The events for more of its text, or of its arguments."""

    @abstractmethod
    def closed(self, block: ReplyBlock) -> Iterator[JsonObject]:
        """The events with which it ends."""

    @abstractmethod
    def finished(self) -> JsonObject:
        """The response, once the reply has ended."""

    @property
    def blocks(self) -> list[ReplyBlock]:
        """The blocks so far, without the broken calls."""
        return [block for block in self._blocks if not block.is_broken]

    def events(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        for part in progress.parts:
            if isinstance(part, CallStart):
                yield from self._begin("call", part.name)
            elif isinstance(part, CallEnd):
                self._blocks[-1].is_broken = not part.whole
                yield from self._end()
            elif isinstance(part, CallArguments):
                yield from self._add("call", part.text)
            else:
                yield from self._add("thinking" if isinstance(part, ThinkingPart) else "text", part.text)
        if progress.finish_reason is not None:
            if not self._blocks:  # clients take the first block without looking
                yield from self._begin("text")
            yield from self._end()

    def whole(self, updates: Sequence[ChoiceProgress]) -> JsonObject:
        for progress in updates:
            list(self.events(progress))  # which fills the blocks
        return self.finished()

    def _begin(self, kind: BlockKind, name: str = "") -> Iterator[JsonObject]:
        yield from self._end()
        self._open = ReplyBlock(kind, len(self._blocks), name)
        self._blocks.append(self._open)
        yield from self.opened(self._open)

    def _add(self, kind: BlockKind, text: str) -> Iterator[JsonObject]:
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        self._blocks[-1].pieces.append(text)
        yield from self.grown(self._blocks[-1], text)

    def _end(self) -> Iterator[JsonObject]:
        if self._open is not None:
            yield from self.closed(self._open)
        self._open = None


def new_key() -> str:
    """The random part of an id."""
    return secrets.token_hex(12)


def server_sent(event: JsonObject | None) -> str:
    """An event as it is sent, under the name of its type if it has one. None makes a comment, which clients skip."""
    if event is None:
        return ": keep-alive\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
