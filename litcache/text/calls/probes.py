"""What a chat template does with tools, calls and roles. It is asked, by rendering small conversations."""

import functools
from typing import Any, Literal

from litcache.errors import LitCacheError
from litcache.text.dialects import fit_to_template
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


@functools.lru_cache(maxsize=8)
def probe(template: str) -> "TemplateProbe":
    return TemplateProbe(template)


class TemplateProbe:
    """Answers questions about one template, each when it is first asked."""

    def __init__(self, template: str) -> None:
        self._template = template
        self._roles: dict[tuple[str, ...], str] = {}

    def takes_roles(self, *roles: str) -> bool:
        """Whether it shows every message of such a conversation. One that shows no plain question is not judged."""
        text = self._render_roles(*roles)
        return all(f"text {number}" in text for number in range(len(roles))) or not self._shows_a_question

    def refuses_roles(self, *roles: str) -> bool:
        return not self._render_roles(*roles) and self._shows_a_question

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "offered_function" in self._render_with(_FUNCTION, [_QUESTION])

    @functools.cached_property
    def needs_descriptions(self) -> bool:
        """Whether it fails on a function that has only a name."""
        return self.shows_tools and not self._render_with({"name": "f"}, [_QUESTION])

    @functools.cached_property
    def shows_references(self) -> bool:
        """Whether it shows what an argument's `$ref` points to."""
        parameters = {
            "type": "object",
            "properties": {"argument": {"$ref": "#/$defs/Choice"}},
            "$defs": {"Choice": {"type": "string", "enum": [_VALUE]}},
        }
        return _VALUE in self._render_with(_FUNCTION | {"parameters": parameters}, [_QUESTION])

    @functools.cached_property
    def field_for_tools(self) -> str | None:
        """The field of the system message in which it wants the tools as text, as Phi-4's does."""
        for name in ("tools", "functions"):
            if "offered" in self._render([{"role": "system", "content": "text", name: "offered"}, _QUESTION]):
                return name
        return None

    @functools.cached_property
    def id_style(self) -> IdStyle:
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
        """One that reads calls without failing is trusted with them, even if it shows only a part."""
        text = self._render([_QUESTION, self._call_message()], prompting=False)
        return bool(text) and "tool_calls" in self._template

    @functools.cached_property
    def shows_calls_beside_content(self) -> bool:
        return self._shows_call_with(content="text")

    @functools.cached_property
    def shows_calls_beside_both(self) -> bool:
        return self._shows_call_with(content="text", reasoning_content="thought")

    @functools.cached_property
    def shows_several_calls(self) -> bool:
        calls = self._call_message()["tool_calls"]
        return self._render([_QUESTION, self._call_message(tool_calls=calls * 2)], prompting=False).count(_VALUE) > 1

    @functools.cached_property
    def escapes_backslashes(self) -> bool:
        (call,) = self._call_message()["tool_calls"]
        call = call | {"function": {"name": SAMPLE_CALL.name, "arguments": {"first_argument": "back\\slash"}}}
        return "back\\slash" not in self._render([_QUESTION, self._call_message(tool_calls=[call])], prompting=False)

    @functools.cached_property
    def shows_results(self) -> bool:
        """One that shows any role as it is given, and knows nothing of tools, comes with a model that does not."""
        return "tool" in self._template and _RESULT in self._render(self._round_of_tools())

    @functools.cached_property
    def refuses_user_after_result(self) -> bool:
        return self.shows_results and not self._render([*self._round_of_tools(), _QUESTION])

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

    def _render(self, messages: list[dict[str, Any]], prompting: bool = True) -> str:
        """Some templates fail without tools, and others with them."""
        return self._render_with(_FUNCTION if self.shows_tools else None, messages, prompting)

    def _render_with(
        self, function: dict[str, Any] | None, messages: list[dict[str, Any]], prompting: bool = True
    ) -> str:
        """It is empty if the template fails."""
        tools = None if function is None else [{"type": "function", "function": function}]
        variables = {"bos_token": "", "eos_token": "", "tools": tools, "documents": None}
        messages = fit_to_template(messages, self._template)
        try:
            return render(self._template, variables | {"messages": messages, "add_generation_prompt": prompting})
        except LitCacheError:
            return ""


def _reply(call_id: str) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": vars(SAMPLE_CALL)}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
