"""Sorts a chat reply, as it streams, into thinking, content and tool calls."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from litcache.errors import LitCacheError
from litcache.files import parse_json
from litcache.text.messages import END_THINK, THINK

CALL = "<tool_call>"
END_CALL = "</tool_call>"
CALL_TAGS = (CALL, END_CALL)

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates write them


class ThinkingPart(NamedTuple):
    """Some of the text that the model wrote while thinking."""

    text: str


class ContentPart(NamedTuple):
    """Some of the text that is meant for the user."""

    text: str


class CallPart(NamedTuple):
    """A whole tool call."""

    number: int  # among the reply's calls, from 0
    name: str
    arguments: str  # a JSON object


ReplyPart = ThinkingPart | ContentPart | CallPart


class ReplyParser:
    """Parses one reply. One with neither thinking nor calls passes unchanged, as does a malformed or cut-off call.

    White space beside a tag belongs to the tag, and is dropped with it.

    Args:
        thinking: Whether the prompt has already opened the thinking.
        functions: The schema of the parameters of each function that may be called. With none, a call is just text.
        several_calls: If False, calls after the first are dropped.
    """

    def __init__(self, thinking: bool, functions: Mapping[str, Any], several_calls: bool = True) -> None:
        self.calls = 0
        self._functions = functions
        self._several_calls = several_calls
        self._state: Literal["start", "thinking", "content", "call"] = "thinking" if thinking else "start"
        self._held = ""  # text that has come, and whose part is not yet known
        self._follows_tag = thinking

    def push(self, text: str, last: bool) -> Iterator[ReplyPart]:
        """The parts that this text settles. After the `last` text, nothing is held back."""
        self._held += text
        previous_state = None
        while self._state != previous_state:
            previous_state = self._state
            if self._state == "start":
                self._read_start(last)
            elif self._state == "thinking":
                yield from self._read_thinking(last)
            elif self._state == "content":
                yield from self._read_content(last)
            else:
                yield from self._read_call(last)

    def _read_start(self, last: bool) -> None:
        beginning = self._held.lstrip()
        if beginning.startswith(THINK):
            self._skip_tag(THINK)
            self._state = "thinking"
        elif last or not THINK.startswith(beginning):
            self._state = "content"

    def _read_thinking(self, last: bool) -> Iterator[ReplyPart]:
        if text := self._take_text(END_THINK, last):
            yield ThinkingPart(text)
        if END_THINK in self._held:
            self._skip_tag(END_THINK)
            self._state = "content"

    def _read_content(self, last: bool) -> Iterator[ReplyPart]:
        if text := self._take_text(CALL if self._functions else None, last):
            yield ContentPart(text)
        if CALL in self._held:
            self._state = "call"

    def _read_call(self, last: bool) -> Iterator[ReplyPart]:
        written, end_tag, rest = self._held.partition(END_CALL)
        if not end_tag and not last:
            return
        inside = written.lstrip().removeprefix(CALL).strip()
        call = _parse_call(inside, self._functions) if end_tag else None
        self._state = "content"
        self._held = rest
        self._follows_tag = call is not None
        if call is None:
            yield ContentPart(written + end_tag)
        elif self._several_calls or self.calls == 0:
            name, arguments = call
            self.calls += 1
            yield CallPart(self.calls - 1, name, json.dumps(arguments, ensure_ascii=False))

    def _skip_tag(self, tag: str) -> None:
        self._held = self._held.lstrip().removeprefix(tag)
        self._follows_tag = True

    def _take_text(self, tag: str | None, last: bool) -> str:
        """Removes and returns the held text that is sure to come before this tag and its white space."""
        held = self._held.lstrip() if self._follows_tag else self._held
        if tag is not None and tag in held:
            text = held[: held.index(tag)].rstrip()
        elif tag is not None and not last:
            text = _without_start_of(tag, held).rstrip()
        else:
            text = held
        self._held = held[len(text) :]
        if text:
            self._follows_tag = False
        return text


def _without_start_of(tag: str, text: str) -> str:
    """The text, less any ending that more text could make into the tag."""
    for length in range(len(tag), 0, -1):
        if text.endswith(tag[:length]):
            return text[:-length]
    return text


def _parse_call(text: str, functions: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments of a call in either of Qwen's forms; None if it is malformed."""
    xml = _FUNCTION.fullmatch(text)
    if xml is None:
        return _parse_json_call(text)
    name = xml[1].strip()
    parameters = _PARAMETER.findall(xml[2])
    # A lost closing tag leaves text over, or swallows the next parameter. Either way an argument would be wrong.
    if _PARAMETER.sub("", xml[2]).strip() or xml[2].count("<parameter=") != len(parameters):
        return None
    arguments = {}
    for key, written in parameters:
        arguments[key] = written if _is_text(functions.get(name), key) else _json_or_text(written)
    return name, arguments


def _parse_json_call(text: str) -> tuple[str, dict[str, Any]] | None:
    call = _json_or_text(text)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _json_or_text(arguments)
    return (call["name"], arguments) if isinstance(arguments, dict) else None


def _is_text(parameters: Any, key: str) -> bool:
    """Whether a value in the XML form is a string, as it is unless the function's schema says otherwise."""
    try:
        schema = parameters["properties"][key]
        return any("string" in option.get("type", ()) for option in schema.get("anyOf", [schema]))
    except (KeyError, TypeError, AttributeError):
        return True


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(_PYTHON_CONSTANTS.get(text.strip(), text), "")
    except LitCacheError:
        return text
