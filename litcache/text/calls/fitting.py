"""Fits tools and a conversation to what a chat template can show, so that it drops nothing and refuses less.

Whatever a template shows as it is given stays as it is, except that results are put in the order of their calls.
Messages are in the common form, and already escaped.
"""

import hashlib
import itertools
import json
import re
import warnings
from typing import Any

from litcache.text.calls.detection import formats_of
from litcache.text.calls.flattening import SchemaFlattener
from litcache.text.calls.formats import HERMES, PYTHON, CallFormat
from litcache.text.calls.probes import probe
from litcache.text.calls.writing import write_calls
from litcache.text.messages import SYSTEM_ROLES
from litcache.text.tokenizer import Tokenizer

_Messages = list[dict[str, Any]]

_TOOLS_PROMPT = (
    "You can call these functions:\n{functions}\n\nTo call one, write:\n{example}\n\n"
    "When you have its result, or need none, answer in plain words."
)
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}
_RESULT = "<tool_response>\n{}\n</tool_response>"


class ConversationFitter:
    """Rewrites conversations for one template."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._formats = formats_of(tokenizer, template)
        self._probe = probe(template)

    def fit(self, messages: _Messages, tools: list[dict[str, Any]]) -> tuple[_Messages, list[dict[str, Any]] | None]:
        """The messages, and the template's variable `tools`, which is None if they have gone into a message."""
        shown_tools = None
        if tools and self._probe.shows_tools:
            shown_tools = tools if self._probe.shows_references else list(map(SchemaFlattener().tool, tools))
            if self._probe.needs_descriptions:
                shown_tools = [_with_description(tool) for tool in shown_tools]
        elif tools:
            messages = self._with_tools_in_system_message(messages, [tool["function"] for tool in tools])
        if any(message.get("tool_calls") for message in messages):
            messages = self._fit_calls(messages, needs_ids=bool(tools))
        messages = self._fit_roles(messages)
        if messages[0]["role"] == "system" and messages[0]["content"] and self._probe.drops_system_prompt:
            warnings.warn("The chat template leaves out the system prompt. Put it in a user's message.", stacklevel=2)
        return messages, shown_tools

    @property
    def _call_format(self) -> CallFormat:
        reply_format = self._formats.with_tools
        return HERMES if reply_format is None else reply_format.calls[0]

    def _with_tools_in_system_message(self, messages: _Messages, functions: list[dict[str, Any]]) -> _Messages:
        if messages[0]["role"] not in SYSTEM_ROLES:
            messages = [{"role": "system", "content": ""}, *messages]
        system, *others = messages
        if field := self._probe.field_for_tools:
            return [system | {"role": "system", field: json.dumps(functions, ensure_ascii=False)}, *others]
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        prompt = _TOOLS_PROMPT.format(functions=listed, example=write_calls(self._call_format, [_EXAMPLE]))
        role = system["role"] if self._probe.takes_roles(system["role"], "user") else "user"
        return [system | {"role": role, "content": _paragraphs(system["content"], prompt)}, *others]

    def _fit_calls(self, messages: _Messages, *, needs_ids: bool) -> _Messages:
        if needs_ids or self._probe.id_style != "any":
            messages = self._with_ids(messages)
        messages = _results_in_order_of_calls(messages)
        if self._probe.shows_calls and not self._probe.shows_several_calls:
            messages = _one_call_a_turn(messages)
        return [self._fit_call_or_result(message) for message in messages]

    def _with_ids(self, messages: _Messages) -> _Messages:
        """Gives each call an id that the template takes, and each result its call's id and name."""
        fitted = []
        numbers = itertools.count()
        unanswered: list[tuple[Any, dict[str, Any]]] = []  # each call's id as it was given, and the call
        for message in messages:
            if given := message.get("tool_calls"):
                calls = [call | {"id": self._id_for(call, next(numbers))} for call in given]
                unanswered = [(old.get("id"), call) for old, call in zip(given, calls, strict=True)]
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool" and unanswered:
                ids = [given_id for given_id, _ in unanswered]
                wanted = message.get("tool_call_id")
                _, call = unanswered.pop(ids.index(wanted) if wanted in ids else 0)
                message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
            fitted.append(message)
        return fitted

    def _id_for(self, call: dict[str, Any], number: int) -> str:
        given = str(call.get("id") or f"call_{number}")
        if self._probe.id_style == "name_and_number":
            return f"functions.{call['function']['name']}:{number}"
        if self._probe.id_style == "nine_characters" and not re.fullmatch("[a-zA-Z0-9]{9}", given):
            return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return given

    def _fit_call_or_result(self, message: dict[str, Any]) -> dict[str, Any]:
        """Writes a result or a message's calls as plain text, if the template would not show them."""
        content = message["content"]
        if message["role"] == "tool" and not self._probe.shows_results:
            return {"role": "user", "content": _RESULT.format(content)}
        if not message.get("tool_calls"):
            return message
        shows_its_calls = self._probe.shows_calls_beside_content if content else self._probe.shows_calls
        if not shows_its_calls:
            written = write_calls(self._call_format, [call["function"] for call in message["tool_calls"]])
            others = {name: value for name, value in message.items() if name != "tool_calls"}
            return others | {"content": _paragraphs(content, written)}
        if self._call_format.arguments == PYTHON and not self._probe.escapes_backslashes:
            message = message | {"tool_calls": [_with_backslashes_escaped(call) for call in message["tool_calls"]]}
        if content and message.get("reasoning_content") and not self._probe.shows_calls_beside_content_and_reasoning:
            return message | {"content": "", "reasoning_content": _paragraphs(message["reasoning_content"], content)}
        return message

    def _fit_roles(self, messages: _Messages) -> _Messages:
        """A message that the template has no place for joins the one before, or else becomes the user's."""
        fitted: _Messages = []
        for message in messages:
            previous = fitted[-1]["role"] if fitted else None
            if message["role"] in SYSTEM_ROLES and self._is_out_of_place(message["role"], previous):
                message = {"role": "user", "content": message["content"]}
            if self._must_join(message["role"], previous):
                fitted[-1] = fitted[-1] | {"content": _paragraphs(fitted[-1]["content"], message["content"])}
            else:
                fitted.append(message)
        return fitted

    def _is_out_of_place(self, system_role: str, previous_role: str | None) -> bool:
        """Whether the template cannot take a system message after this role."""
        if previous_role is None:  # a template that leaves out every system prompt does so on purpose
            return self._probe.refuses_roles(system_role, "user")
        if previous_role in SYSTEM_ROLES:
            return False
        return not self._probe.takes_roles("system", "user", "assistant", system_role, "user")

    def _must_join(self, role: str, previous_role: str | None) -> bool:
        """Whether the template cannot take these two roles in a row."""
        if role in SYSTEM_ROLES and previous_role in SYSTEM_ROLES:
            return not self._probe.takes_roles(previous_role, role, "user")
        if role == "user" and previous_role == "tool":
            return self._probe.refuses_user_after_result
        return role == previous_role == "user" and not self._probe.takes_roles("user", "user")


def _with_their_results(messages: _Messages) -> list[tuple[dict[str, Any], _Messages]]:
    """Each message, with the results that follow it if it has calls."""
    turns: list[tuple[dict[str, Any], _Messages]] = []
    for message in messages:
        if message["role"] == "tool" and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _results_in_order_of_calls(messages: _Messages) -> _Messages:
    """Sorts results by their calls. Most templates show no ids, so a model can match the two only by place."""
    fitted: _Messages = []
    for message, results in _with_their_results(messages):
        calls = message.get("tool_calls") or []
        place = {str(call.get("id")): index for index, call in enumerate(calls)}
        if len(place) == len(calls) and all(str(result.get("tool_call_id")) in place for result in results):
            results.sort(key=lambda result: place[str(result.get("tool_call_id"))])
        fitted += [message, *results]
    return fitted


def _one_call_a_turn(messages: _Messages) -> _Messages:
    """Gives each call a message of its own, which its result follows."""
    fitted: _Messages = []
    for message, results in _with_their_results(messages):
        calls = message.get("tool_calls") or []
        if not calls:
            fitted.append(message)
        for index, call in enumerate(calls):
            turn = message if index == 0 else {"role": "assistant", "content": ""}
            fitted += [turn | {"tool_calls": [call]}, *results[index : index + 1]]
        fitted += results[len(calls) :]
    return fitted


def _with_backslashes_escaped(call: dict[str, Any]) -> dict[str, Any]:
    """Doubles the backslashes of string arguments, for a template that writes Python's strings without escaping."""
    given = call["function"]["arguments"]
    if not isinstance(given, dict):
        return call
    arguments = {key: value.replace("\\", "\\\\") if isinstance(value, str) else value for key, value in given.items()}
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_description(tool: dict[str, Any]) -> dict[str, Any]:
    """Gives the tool an empty description and empty parameters, if it has none."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    if isinstance(parameters, dict):  # anything else has been warned of, and is left for the template to judge
        parameters = {"type": "object", "properties": {}} | parameters
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
