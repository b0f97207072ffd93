"""Sorts a chat reply, as it streams, into thinking, content and tool calls."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import parse_json

Delta = dict[str, Any]

THINK, _END_THINK, _CALL, _END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ReplyParser:
    """A reply with neither thinking nor calls passes unchanged. So does a call that is malformed or cut off."""

    def __init__(self, thinking: bool, functions: Mapping[str, Any], several_calls: bool = True) -> None:
        self.calls = 0
        self._functions, self._several_calls = functions, several_calls
        self._state = "thinking" if thinking else "start"
        self._held, self._after_markup = "", thinking

    def push(self, text: str, last: bool) -> Iterator[Delta]:
        self._held += text
        if self._state == "start":
            beginning = self._held.lstrip()
            if beginning.startswith(THINK):
                self._state, self._held, self._after_markup = "thinking", beginning.removeprefix(THINK), True
            elif last or not THINK.startswith(beginning):
                self._state = "content"
        while self._state != "start":
            state = self._state
            if state == "call":
                yield from self._read_call(last)
            elif state == "thinking":
                yield from self._read_text("reasoning_content", _END_THINK, "content", last)
            else:
                yield from self._read_text("content", _CALL if self._functions else "", "call", last)
            if self._state == state:
                return

    def _read_text(self, field: str, tag: str, following: str, last: bool) -> Iterator[Delta]:
        held = self._held.lstrip() if self._after_markup else self._held
        if tag and tag in held:
            end = len(held[: held.index(tag)].rstrip())
            text, self._held, self._state = held[:end], held[end:], following
            if following == "content":
                self._held = self._held.lstrip().removeprefix(tag)
        else:
            partial = next((n for n in range(len(tag), 0, -1) if held.endswith(tag[:n])), 0)
            end = len(held[: len(held) - partial].rstrip()) if tag and not last else len(held)
            text, self._held = held[:end], held[end:]
        self._after_markup = (self._state == "content" and field != "content") or (self._after_markup and not text)
        if text:
            yield {field: text}

    def _read_call(self, last: bool) -> Iterator[Delta]:
        before, closed, rest = self._held.partition(_END_CALL)
        if not closed and not last:
            return
        call = _parse_call(before.lstrip().removeprefix(_CALL).strip(), self._functions) if closed else None
        self._state, self._held, self._after_markup = "content", rest, call is not None
        if call is None:
            yield {"content": before + closed}
        elif self._several_calls or not self.calls:
            identity = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            self.calls += 1
            yield {"tool_calls": [identity | {"function": call}]}


def _parse_call(text: str, functions: Mapping[str, Any]) -> dict[str, str] | None:
    """Qwen's JSON form, or its XML form, whose values are text unless the schema says otherwise."""
    if xml := _FUNCTION.fullmatch(text):
        name = xml[1].strip()
        pairs = _PARAMETER.findall(xml[2])
        arguments: Any = {key: x if _is_text(functions.get(name), key) else _value(x) for key, x in pairs}
    else:
        call = _value(text)
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _value(arguments) if isinstance(arguments, str) else arguments
    return (
        {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)} if isinstance(arguments, dict) else None
    )


def _is_text(parameters: Any, key: str) -> bool:
    try:
        schema = parameters["properties"][key]
        return any("string" in option.get("type", ()) for option in schema.get("anyOf", [schema]))
    except (KeyError, TypeError, AttributeError):
        return True


def _value(text: str) -> Any:
    """Templates write booleans as Python does."""
    try:
        return parse_json({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text), "")
    except LitCacheError:
        return text
