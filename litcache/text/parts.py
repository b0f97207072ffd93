"""The parts of a reply: its thinking, its content and its tool calls, as they stream and when they are whole."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ThinkingPart:
    """Some of the text that the model wrote while thinking."""

    text: str


@dataclass(frozen=True)
class ContentPart:
    """Some of the text that is meant for the user."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """A tool call begins. Until its `CallEnd`, the only parts that come are its arguments."""

    number: int  # among the reply's calls, from 0
    name: str


@dataclass(frozen=True)
class CallArguments:
    """Some of a call's arguments. Joined, they are a JSON object, whose last brace comes only if the call is whole."""

    number: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call has ended. One that is not `whole` was malformed or cut off, and what the model wrote follows as text."""

    number: int
    whole: bool


ReplyPart = ThinkingPart | ContentPart | CallStart | CallArguments | CallEnd


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks to have called."""

    name: str
    arguments: dict[str, Any]


class JoinedParts(NamedTuple):
    """What a reply's parts add up to."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]


def join_parts(parts: Iterable[ReplyPart]) -> JoinedParts:
    """Joins a reply's parts. Calls that are not whole are left out."""
    content = []
    reasoning = []
    calls = []
    name = ""
    arguments: list[str] = []
    for part in parts:
        match part:
            case ContentPart():
                content.append(part.text)
            case ThinkingPart():
                reasoning.append(part.text)
            case CallStart():
                name = part.name
                arguments = []
            case CallArguments():
                arguments.append(part.text)
            case CallEnd(whole=True):
                calls.append(ToolCall(name, json.loads("".join(arguments))))
    return JoinedParts("".join(content), "".join(reasoning), calls)
