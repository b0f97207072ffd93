"""Finds out what a chat template does with tools, calls and roles, by rendering small conversations."""

import functools
import itertools
import json
from typing import Any, Literal, NamedTuple

from litcache.errors import LitCacheError
from litcache.text.messages import REASONING_FIELDS
from litcache.text.parts import ToolCall
from litcache.text.template import render

IdStyle = Literal["any", "nine_characters", "name_and_number"]

SAMPLE_CALL = ToolCall("sample_function", {"first_argument": "sample value", "second_argument": 7})
SAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {
        "first_argument": {"type": "string", "description": "Some text"},
        "second_argument": {"type": "integer", "description": "A number"},
    },
    "required": ["first_argument"],
}

_FUNCTION = {"name": "offered_function", "description": "Does something", "parameters": SAMPLE_PARAMETERS}
_QUESTION = {"role": "user", "content": "sample question"}
_VALUE = "sample value"
_RESULT = "sample result"
_SAMPLE_IDS: dict[IdStyle, str] = {
    "any": "call_of_any_length",
    "nine_characters": "abcdefghi",  # Mistral
    "name_and_number": f"functions.{SAMPLE_CALL.name}:0",  # Kimi, where only the id names the function
}


class CallShape(NamedTuple):
    """How a template wants a message with tool calls to differ from the common form of `messages.py`."""

    flat: bool = False  # a call has its name and arguments itself, not under `function`
    no_content: bool = False  # empty content is None
    arguments_as_text: bool = False

    def applied_to(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = []
        for call in message["tool_calls"]:
            function = dict(call["function"])
            if self.arguments_as_text and not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            outer = {name: value for name, value in call.items() if name != "function"}
            calls.append(outer | (function if self.flat else {"function": function}))
        content = None if self.no_content and not message["content"] else message["content"]
        return message | {"content": content, "tool_calls": calls}


@functools.lru_cache(maxsize=8)
def probe(template: str) -> "TemplateProbe":
    """The probe of a template. It is kept, and so are its answers."""
    return TemplateProbe(template)


class TemplateProbe:
    """Answers questions about one template, each when it is first asked. In its docstrings, "it" is the template."""

    def __init__(self, template: str) -> None:
        self._template = template
        self._roles: dict[tuple[str, ...], str] = {}

    def reshaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with its reasoning and its calls in the fields where it looks for them."""
        if reasoning := message.get("reasoning_content"):
            message = message | {name: reasoning for name in REASONING_FIELDS if name in self._template}
        return self._call_shape.applied_to(message) if message.get("tool_calls") else message

    def takes_roles(self, *roles: str) -> bool:
        """Whether it shows every message of a conversation with these roles. True if it shows no plain question."""
        text = self._render_roles(*roles)
        return all(f"text {number}" in text for number in range(len(roles))) or not self._shows_a_question

    def refuses_roles(self, *roles: str) -> bool:
        """Whether it raises an error for these roles, rather than only leaving a message out."""
        return not self._render_roles(*roles) and self._shows_a_question

    @functools.cached_property
    def drops_system_prompt(self) -> bool:
        """Whether it shows a conversation without the system message at its start."""
        text = self._render_roles("system", "user")
        return "text 1" in text and "text 0" not in text

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "offered_function" in self._render_as_given([_QUESTION], _FUNCTION)

    @functools.cached_property
    def needs_descriptions(self) -> bool:
        """Whether it fails on a function that has only a name."""
        return self.shows_tools and not self._render_as_given([_QUESTION], {"name": "f"})

    @functools.cached_property
    def shows_references(self) -> bool:
        """Whether it shows what an argument's `$ref` points to."""
        parameters = {
            "type": "object",
            "properties": {"argument": {"$ref": "#/$defs/Choice"}},
            "$defs": {"Choice": {"type": "string", "enum": [_VALUE]}},
        }
        return _VALUE in self._render_as_given([_QUESTION], _FUNCTION | {"parameters": parameters})

    @functools.cached_property
    def field_for_tools(self) -> str | None:
        """The field of the system message in which it wants the tools as text, as Phi-4's does."""
        for name in ("tools", "functions"):
            if "offered" in self._render([{"role": "system", "content": "text", name: "offered"}, _QUESTION]):
                return name
        return None

    @functools.cached_property
    def id_style(self) -> IdStyle:
        """The kind of id that a call must have for it to show the function's name."""
        for style, call_id in _SAMPLE_IDS.items():
            if SAMPLE_CALL.name in self._render([_QUESTION, _reply(call_id)], prompting=False):
                return style
        return "any"

    @functools.cached_property
    def sample_reply(self) -> str | None:
        """What it writes for a reply that is `SAMPLE_CALL`; None if that does not name the function."""
        prompt = self._render([_QUESTION])
        text = self._render([_QUESTION, self._call_message()], prompting=False)
        reply = text.removeprefix(prompt).rpartition(_QUESTION["content"])[2]
        return reply if SAMPLE_CALL.name in reply else None

    @functools.cached_property
    def shows_calls(self) -> bool:
        """Whether it reads `tool_calls` without failing. It is then trusted with them, even if it shows only a part."""
        text = self._render([_QUESTION, self._call_message()], prompting=False)
        return bool(text) and "tool_calls" in self._template

    @functools.cached_property
    def shows_calls_beside_content(self) -> bool:
        return self._shows_call_with(content="text")

    @functools.cached_property
    def shows_calls_beside_content_and_reasoning(self) -> bool:
        return self._shows_call_with(content="text", reasoning_content="thought")

    @functools.cached_property
    def shows_several_calls(self) -> bool:
        calls = self._call_message()["tool_calls"]
        return self._render([_QUESTION, self._call_message(tool_calls=calls * 2)], prompting=False).count(_VALUE) > 1

    @functools.cached_property
    def escapes_backslashes(self) -> bool:
        """Whether it escapes a backslash in a string argument."""
        (call,) = self._call_message()["tool_calls"]
        call = call | {"function": {"name": SAMPLE_CALL.name, "arguments": {"first_argument": "back\\slash"}}}
        return "back\\slash" not in self._render([_QUESTION, self._call_message(tool_calls=[call])], prompting=False)

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether it shows a tool's result.

        It must also mention tools. Some templates write out any role, though their model has never seen this one.
        """
        return "tool" in self._template and _RESULT in self._render(self._round_of_tools())

    @functools.cached_property
    def refuses_user_after_result(self) -> bool:
        return self.shows_results and not self._render([*self._round_of_tools(), _QUESTION])

    @functools.cached_property
    def _call_shape(self) -> CallShape:
        """The shape nearest the common form in which it shows a call. If it shows none, that is the common form."""
        reply = _reply(_SAMPLE_IDS["nine_characters"])
        for choices in itertools.product((False, True), repeat=len(CallShape._fields)):
            shape = CallShape(*choices)
            text = self._render_as_given([_QUESTION, shape.applied_to(reply)], function=None, prompting=False)
            shows_a_python_dict = "{'first_argument'" in text
            if SAMPLE_CALL.name in text and _VALUE in text and not shows_a_python_dict:
                return shape
        return CallShape()

    @property
    def _shows_a_question(self) -> bool:
        return "text 0" in self._render_roles("user")

    def _round_of_tools(self) -> list[dict[str, Any]]:
        reply = self._call_message() if self.shows_calls else {"role": "assistant", "content": "A call"}
        result = {"role": "tool", "tool_call_id": _SAMPLE_IDS[self.id_style], "name": "f", "content": _RESULT}
        return [_QUESTION, reply, result]

    def _render_roles(self, *roles: str) -> str:
        if roles not in self._roles:
            self._roles[roles] = self._render([{"role": role, "content": f"text {i}"} for i, role in enumerate(roles)])
        return self._roles[roles]

    def _shows_call_with(self, **fields: str) -> bool:
        return _VALUE in self._render([_QUESTION, self._call_message(**fields)], prompting=False)

    def _call_message(self, **fields: Any) -> dict[str, Any]:
        return _reply(_SAMPLE_IDS[self.id_style]) | fields

    def _render(self, messages: list[dict[str, Any]], *, prompting: bool = True) -> str:
        """Renders messages that are in the common form."""
        function = _FUNCTION if self.shows_tools else None  # some templates fail without tools, and others with them
        return self._render_as_given([self.reshaped(message) for message in messages], function, prompting=prompting)

    def _render_as_given(
        self, messages: list[dict[str, Any]], function: dict[str, Any] | None, *, prompting: bool = True
    ) -> str:
        """The text of the messages, with this function on offer. It is empty if the template fails."""
        tools = None if function is None else [{"type": "function", "function": function}]
        variables = {"bos_token": "", "eos_token": "", "tools": tools, "documents": None}
        try:
            return render(self._template, variables | {"messages": messages, "add_generation_prompt": prompting})
        except LitCacheError:
            return ""


def _reply(call_id: str) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": vars(SAMPLE_CALL)}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
