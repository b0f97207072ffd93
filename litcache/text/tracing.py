"""Finds each part of a conversation in what a chat template makes of it.

A template may drop, move or rewrite any part. So the conversation is rendered a second time with a numbered mark at
the end of each passage of text, and a passage is present only if all of it stands before its own mark.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from litcache.text.messages import END_THINK, THINK
from litcache.text.prompts import render_messages
from litcache.text.tokenizer import Tokenizer

# Two noncharacters, other than those of escaping.py, enclose a passage's number. ASCII JSON spells them out.
_MARK = re.compile(r"(?:\ufdd2|\\ufdd2)(\d+)(?:\ufdd3|\\ufdd3)")
_THINKING_TAG = re.compile(f"({THINK}|{END_THINK})")
_CONTENT_NAMES = {"system": "a system message", "user": "a user's message", "tool": "a tool's result"}
_REPLY_TEXT = "a reply's text"
_REASONING = "reasoning"
# These fields are traced in their own way, or only label a message.
_KNOWN_FIELDS = ("role", "content", "reasoning_content", "tool_calls", "weight", "tool_call_id", "id", "name", "type")


class Passage(NamedTuple):
    """A run of a message's text that a template would keep or drop as a whole."""

    message: int
    name: str  # what to call it when it is missing
    text: str


class TracedConversation:
    """A conversation as its template renders it, in `text`, with the place of each part that is there."""

    def __init__(self, tokenizer: Tokenizer, messages: list[dict[str, Any]], tools: Any) -> None:
        self._tokenizer = tokenizer
        self._messages = messages
        self._tools = tools
        self._passages: list[Passage] = []
        self._marked = [self._with_marks(message, number) for number, message in enumerate(messages)]
        self.text, self._ends = _without_marks(self._render(self._marked))
        self.is_reliable = self.text == self._render(messages)  # the marks have not changed what the template does
        self._spans: list[list[range]] = [[] for _ in messages]  # for each message, where its passages are
        self._dropped: list[str] = []
        for index, passage in enumerate(self._passages):
            span = self._span(passage, self._ends[index]) if index in self._ends else None
            if span is not None:
                self._spans[passage.message].append(span)
            if not span:  # it is missing, or rewritten
                self._dropped.append(passage.name)

    def dropped(self) -> list[str]:
        """Names each kind of thing that the conversation has and the text lacks, apart from calls."""
        names = list(self._dropped)
        if self._tools and not self._shows_tools():
            names.append("a tool's definition")
        for message in self._messages:
            for field, value in message.items():
                if field not in _KNOWN_FIELDS and not self._shows(value):
                    names.append(f"a message's field {field!r}")
        return list(dict.fromkeys(names))

    def spans(self, number: int) -> list[range]:
        """Where the passages of this message are."""
        return self._spans[number]

    def room(self, number: int) -> range:
        """The part of the text in which a message must lie: between the nearest passages of the messages around it."""
        earlier = self._first_spans(reversed(range(number)))
        later = self._first_spans(range(number + 1, len(self._spans)))
        start = max((span.stop for span in earlier), default=0)
        stop = min((span.start for span in later), default=len(self.text))
        return range(start, stop)

    def end_of_calls(self, number: int, start: int) -> int | None:
        """Where the last name or argument of a reply's calls ends, or None if one is missing after `start`."""
        stop = self.room(number).stop
        text = self.text[start:stop]
        for span in self._spans[number]:  # the reply's own text may mention what it calls
            if start <= span.start and span.stop <= stop:
                text = text[: span.start - start] + "\0" * len(span) + text[span.stop - start :]
        wanted: list[Any] = []
        for call in self._messages[number]["tool_calls"]:
            wanted += [call["function"]["name"], *_values(call["function"]["arguments"], with_keys=True)]
        end = _end_of_all(wanted, text)
        return None if end is None else start + end

    def end_of_prompt(self, number: int) -> tuple[int, bool]:
        """Where the prompt for this reply ends in the text, and whether the text has all of that prompt's ending.

        A template may rewrite earlier turns, so a shorter rendering is no prefix of the whole. But what it puts
        between the last passage and a new reply is the same as in the whole, up to where that reply begins.
        """
        return self._end_of_shared(self._render(self._marked[:number], add_generation_prompt=True))

    def end_of_turn(self, number: int) -> int:
        """Where the text would end if this message were the last."""
        end, _ = self._end_of_shared(self._render(self._marked[: number + 1]))
        return end

    def _first_spans(self, numbers: Iterable[int]) -> list[range]:
        """The spans of the first of these messages that has any."""
        return next((self._spans[number] for number in numbers if self._spans[number]), [])

    def _end_of_shared(self, marked: str) -> tuple[int, bool]:
        """Compares a shorter, marked rendering with `text`, from the last passage that both have.

        Returns where in `text` they stop agreeing, and whether that is the end of the shorter one.
        """
        shorter, ends = _without_marks(marked)
        last = max(ends.keys() & self._ends.keys(), key=ends.__getitem__, default=None)
        position = 0 if last is None else self._ends[last]
        ending = shorter if last is None else shorter[ends[last] :]
        shared = _shared_length(ending, self.text[position : position + len(ending)])
        return position + shared, shared == len(ending)

    def _render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        variables = {"tools": self._tools, "add_generation_prompt": False} | variables
        return render_messages(self._tokenizer, messages, variables)

    def _with_marks(self, message: dict[str, Any], number: int) -> dict[str, Any]:
        marked = dict(message)
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._mark(message["reasoning_content"], number, _REASONING)
        if message["role"] != "assistant":
            marked["content"] = self._mark(message["content"], number, _CONTENT_NAMES.get(message["role"], "a message"))
            return marked
        # Templates take a reply apart at its thinking tags, so each side of them is a passage.
        pieces = _THINKING_TAG.split(message["content"])
        for index in range(0, len(pieces), 2):
            is_reasoning = pieces[index + 1 : index + 2] == [END_THINK]
            pieces[index] = self._mark(pieces[index], number, _REASONING if is_reasoning else _REPLY_TEXT)
        marked["content"] = "".join(pieces)
        return marked

    def _mark(self, text: str, number: int, name: str) -> str:
        """Notes a passage, and returns it with its mark. That goes before trailing space, which templates may trim."""
        body = text.rstrip()
        if not body:
            return text
        self._passages.append(Passage(number, name, body.lstrip()))
        return f"{body}\ufdd2{len(self._passages) - 1}\ufdd3{text[len(body) :]}"

    def _span(self, passage: Passage, end: int) -> range:
        """Where a passage is, given where its mark was. The range is empty if the template has rewritten it."""
        for spelling in _spellings(passage.text):
            if self.text.endswith(spelling, 0, end):
                return range(end - len(spelling), end)
        return range(end, end)  # which still tells where the message lies

    def _shows(self, value: Any) -> bool:
        """Whether the text has all of a value. A flag or a number would be found by chance, so it counts as absent."""
        return isinstance(value, str | list | dict) and _end_of_all(_values(value), self.text) is not None

    def _shows_tools(self) -> bool:
        """Whether the text describes the tools. Only the stretch that they add counts, since calls name them too."""
        without = self._render(self._messages, tools=None)
        start = _shared_length(without, self.text)
        from_end = _shared_length(without[start:][::-1], self.text[start:][::-1])
        added = self.text[start : len(self.text) - from_end]
        wanted = {self._tokenizer.escape(text) for text in _described(self._tools)}
        return bool(added) and _end_of_all(list(wanted), added) is not None


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    """Returns the plain text, and where in it each marked passage ends."""
    first, *rest = _MARK.split(marked)
    pieces = [first]
    ends = {}
    length = len(first)
    for number, piece in zip(rest[::2], rest[1::2], strict=True):
        ends[int(number)] = length
        pieces.append(piece)
        length += len(piece)
    return "".join(pieces), ends


def _shared_length(one: str, other: str) -> int:
    for index, (ours, theirs) in enumerate(zip(one, other, strict=False)):
        if ours != theirs:
            return index
    return min(len(one), len(other))


def _spellings(value: Any) -> Iterator[str]:
    """The ways in which a template may write a value: as it is, as JSON, or as Python shows it."""
    if not isinstance(value, str):
        yield from (json.dumps(value), str(value))
        return
    text = value.strip()
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _values(data: Any, *, with_keys: bool = False) -> list[Any]:
    """All the strings, numbers and the like inside plain data."""
    if not isinstance(data, dict | list):
        return [data]
    found = list(data) if with_keys and isinstance(data, dict) else []
    for item in data.values() if isinstance(data, dict) else data:
        found += _values(item, with_keys=with_keys)
    return found


def _described(schema: Any) -> Iterator[str]:
    """The names and descriptions in tools' definitions. Templates reword the rest, such as the types."""
    if isinstance(schema, list):
        for item in schema:
            yield from _described(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("name", "description") and isinstance(value, str):
                yield value
            elif key == "properties" and isinstance(value, dict):
                yield from value
                yield from _described(list(value.values()))
            else:
                yield from _described(value)


def _end_of_all(values: Sequence[Any], text: str) -> int | None:
    """The length of the shortest beginning of the text that holds each value as often as it is listed, or None."""
    end = 0
    for spellings, count in Counter(tuple(_spellings(value)) for value in values).items():
        position = 0
        for _ in range(count):
            starts = {spelling: text.find(spelling, position) for spelling in set(spellings)}
            ends = [start + len(spelling) for spelling, start in starts.items() if start >= 0]
            if not ends:
                return None
            position = min(ends)
        end = max(end, position)
    return end
