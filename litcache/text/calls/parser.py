"""Sorts a reply, as it streams, into thinking, content and tool calls."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from litcache.text.calls.cursor import WHITE_SPACE, Cursor, MalformedCallError, Reading, Write
from litcache.text.calls.formats import HARMONY_CALL, HARMONY_THINKING, JSON, CallFormat, ThinkingFormat
from litcache.text.calls.marks import TagMarks
from litcache.text.calls.reading import CallReader
from litcache.text.calls.schemas import JsonSchema
from litcache.text.parts import CallArguments, ContentPart, ReplyPart, ThinkingPart

_RECIPIENT = re.compile(rf"to=functions\.({HARMONY_CALL.name_pattern.pattern})")


class Stage(enum.Enum):
    """Where a prompt leaves its reply."""

    OPEN = enum.auto()  # the reply may begin with thinking
    THINKING = enum.auto()  # the prompt has opened the thinking
    ANSWER = enum.auto()  # the prompt has closed the thinking
    CONTENT = enum.auto()  # the reply carries content on, so no thinking can come


@dataclass(frozen=True)
class ReplyFormat:
    """How one model writes its replies."""

    thinking: ThinkingFormat
    can_think: bool  # whether the template or the tokenizer has those tags
    calls: tuple[CallFormat, ...]  # the model's own, then any that it may slip into; empty if there are no tools
    marks: TagMarks

    @property
    def is_harmony(self) -> bool:
        return self.thinking == HARMONY_THINKING

    def stage_after(self, prompt_ending: str) -> Stage:
        """The stage of a reply that starts a new message, after a prompt with this ending."""
        ending = prompt_ending.rstrip()
        if ending.endswith(self.thinking.opening):
            return Stage.THINKING
        return Stage.ANSWER if ending.endswith(self.thinking.closing) and not self.is_harmony else Stage.OPEN

    def stage_within(self, message: str) -> Stage:
        """The stage of a reply that carries on a message, which so far has this text."""
        is_thinking = message.rfind(self.thinking.opening) > message.rfind(self.thinking.closing)
        return Stage.THINKING if is_thinking else Stage.CONTENT


@dataclass(frozen=True)
class ReplyRules:
    """What one reply may hold."""

    functions: Mapping[str, JsonSchema] = field(default_factory=dict)  # the parameters of each that may be called
    several_calls: bool = True
    is_enforced: bool = False  # a grammar keeps its calls to those schemas
    is_json: bool = False  # its content follows a schema, so no call can come inside that


def new_parser(reply_format: ReplyFormat, rules: ReplyRules, stage: Stage) -> "ReplyParser":
    return (HarmonyParser if reply_format.is_harmony else ReplyParser)(reply_format, rules, stage)


class ReplyParser:
    """Parses one reply. One with neither thinking nor calls passes unchanged, as does a malformed or cut-off call.

    White space beside a tag belongs to the tag, and is dropped with it.

    Attributes:
        is_thinking: Whether the text so far ends inside thinking.
        is_finished: Whether the reply has made the only call that it may, and should end.
    """

    def __init__(self, reply_format: ReplyFormat, rules: ReplyRules, stage: Stage) -> None:
        self.is_thinking = stage == Stage.THINKING
        self.is_finished = False
        self.rules = rules
        self.marks = reply_format.marks
        self._format = reply_format
        self._cursor = Cursor(reply_format.marks)
        self._parts: list[ReplyPart] = []
        self._calls = 0
        self._call_opening = reply_format.calls[0].opening if reply_format.calls else None
        self._reading = self._read(stage)

    def push(self, text: str, last: bool) -> list[ReplyPart]:
        """The parts that this marked text settles. After the `last` text, nothing is held back."""
        self._cursor.text += text
        self._cursor.has_ended = last
        next(self._reading, None)
        parts = _with_arguments_joined(self._parts)
        self._parts.clear()
        return parts

    def _read(self, stage: Stage) -> Reading[None]:
        cursor = self._cursor
        thinking = self._format.thinking
        if stage != Stage.CONTENT:
            if self.is_thinking or (yield from cursor.take(thinking.opening)):
                yield from self._read_thinking()
            if thinking.answer_opening and (yield from cursor.take(thinking.answer_opening)):
                yield from cursor.skip_space()
        has_untagged_calls = self._call_opening == ""  # as Llama 3's; it is None where there are no tools
        if has_untagged_calls or (self._call_opening and self.rules.is_json):
            yield from self._read_leading_calls()
        closing = "" if self.rules.is_json else thinking.answer_closing
        while (yield from self._read_text(closing, self._write_content)):
            yield from cursor.skip_space()

    def _read_thinking(self) -> Reading[None]:
        self.is_thinking = True
        yield from self._cursor.skip_space()
        yield from self._read_text(self._format.thinking.closing, self._write_thinking)
        self.is_thinking = False
        yield from self._cursor.skip_space()

    def _read_leading_calls(self) -> Reading[None]:
        """Reads the calls of a reply that can only have them at its beginning."""
        while not self.is_finished and (yield from self._read_section(self._write_content)):
            pass

    def _read_text(self, closing: str, write: Write) -> Reading[bool]:
        """Reads text, with any calls in it, up to a closing tag. Returns whether that came."""
        cursor = self._cursor
        tags = [tag for tag in (closing, None if self.rules.is_json else self._call_opening) if tag]
        while not self.is_finished:
            tag = yield from cursor.until(tags, write, trim=lambda text: text.rstrip(WHITE_SPACE))
            if tag is None:
                break
            if tag == closing:
                yield from cursor.take(closing)
                return True
            yield from self._read_section(write)
        return False

    def _read_section(self, write: Write) -> Reading[bool]:
        """Reads a section of calls, if one comes next, and returns whether it was whole.

        Each of the model's formats is tried in turn. If none fits, what follows the last whole call goes to `write` as
        text, as far as any format has read.
        """
        cursor = self._cursor
        start = furthest = cursor.position  # `start` moves past each whole call
        for call_format in self._format.calls:
            cursor.position = start
            calls_before = self._calls
            try:
                yield from cursor.expect(call_format.opening)
                yield from cursor.expect(call_format.lead)
                yield from self._read_call(call_format)
                start = cursor.position
                while call_format.separator is not None and not self.is_finished:
                    if (yield from cursor.take(call_format.closing)):
                        break
                    yield from cursor.expect(call_format.separator)
                    yield from self._read_call(call_format)
                    start = cursor.position
            except MalformedCallError:
                furthest = max(furthest, cursor.position)
                if self._calls > calls_before:  # it has been sent as a call of this format
                    break
            else:
                if not self.is_finished:
                    yield from cursor.skip_space()
                return True
        cursor.position = furthest
        write(cursor.since(start))
        return False

    def _read_call(self, call_format: CallFormat, name: str | None = None) -> Reading[None]:
        """Reads one call. If a Harmony header has given its `name`, only the arguments are left to read."""
        rules = self.rules
        call = CallReader(self._cursor, self._parts, self._calls, rules.functions, rules.is_enforced)
        call.name = name
        try:
            if name is None:
                yield from call.read(call_format)
            else:
                yield from call.read_arguments(JSON)
            if call_format.separator is None:
                yield from self._cursor.expect(call_format.closing)
        except MalformedCallError:
            call.end(whole=False)
            if call.has_started:
                self._calls += 1
            raise
        call.end(whole=True)
        self._calls += 1
        self.is_finished = not rules.several_calls

    def _write_content(self, text: str) -> None:
        if text:
            self._parts.append(ContentPart(text))

    def _write_thinking(self, text: str) -> None:
        if text:
            self._parts.append(ThinkingPart(text))


class HarmonyParser(ReplyParser):
    """Parses a reply in gpt-oss's format: a row of messages, each with a header for its channel and its recipient."""

    def _read(self, stage: Stage) -> Reading[None]:
        if stage in (Stage.THINKING, Stage.CONTENT):
            yield from self._read_body()
        while not self.is_finished:
            pieces: list[str] = []
            tag = yield from self._cursor.until(["<|message|>"], pieces.append)
            header = "".join(pieces)
            if tag is None:
                if not header.lstrip().startswith(("<|", "to=")):  # the model has not kept to the format
                    self._write_content(header)
                return
            yield from self._cursor.take(tag)
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] and self._format.calls:
                yield from self._read_addressed_body(recipient[1])
            else:
                self.is_thinking = "<|channel|>analysis" in header
                yield from self._read_body()

    def _read_body(self) -> Reading[None]:
        write = self._write_thinking if self.is_thinking else self._write_content
        if tag := (yield from self._cursor.until(["<|end|>", HARMONY_CALL.end_token], write)):
            yield from self._cursor.take(tag)
        self.is_thinking = False

    def _read_addressed_body(self, name: str) -> Reading[None]:
        """Reads a message to a function, which is a call."""
        start = self._cursor.position
        try:
            yield from self._read_call(HARMONY_CALL, name)
        except MalformedCallError:
            self._write_content(self._cursor.since(start))
        if not self.is_finished:
            yield from self._read_body()


def _with_arguments_joined(parts: list[ReplyPart]) -> list[ReplyPart]:
    """Joins neighbouring arguments. They are written a word or a sign at a time, and each part costs an event."""
    joined: list[ReplyPart] = []
    for part in parts:
        if isinstance(part, CallArguments) and joined and isinstance(joined[-1], CallArguments):
            joined[-1] = CallArguments(part.number, joined[-1].text + part.text)
        else:
            joined.append(part)
    return joined
