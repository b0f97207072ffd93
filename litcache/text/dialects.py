"""Messages in the form that a particular chat template reads.

Most templates read the common form of `messages.py`. Some want a tool call in another, and fail on the common one or
drop it. Which form a template wants is found by rendering a sample call in each.
"""

import functools
import itertools
import json
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.text.messages import REASONING_FIELDS
from litcache.text.template import render

_NAME, _ARGUMENT, _VALUE = "sample_function", "sample_argument", "sample_value"
_SAMPLE_CALL = {"id": "012345678", "type": "function", "function": {"name": _NAME, "arguments": {_ARGUMENT: _VALUE}}}
_SAMPLE = (
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL]},
)


class CallForm(NamedTuple):
    """How a message with tool calls differs from the common form."""

    flat: bool = False  # a call has its name and arguments itself, not under `function`
    no_content: bool = False  # empty content is None
    arguments_as_text: bool = False


def fit_to_template(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """Copies of those messages that this template needs in another form, and the others as they are."""
    fitted = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            message = message | {name: reasoning for name in REASONING_FIELDS if name in template}
        if message.get("tool_calls"):
            message = _in_form(message, _call_form(template))
        fitted.append(message)
    return fitted


def _in_form(message: dict[str, Any], form: CallForm) -> dict[str, Any]:
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        if form.arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        outer = {name: value for name, value in call.items() if name != "function"}
        calls.append(outer | (function if form.flat else {"function": function}))
    content = None if form.no_content and not message["content"] else message["content"]
    return message | {"content": content, "tool_calls": calls}


@functools.lru_cache(maxsize=8)
def _call_form(template: str) -> CallForm:
    """The form nearest the common one in which the template shows a call; the common one if it shows none."""
    forms = itertools.starmap(CallForm, itertools.product((False, True), repeat=len(CallForm._fields)))
    return next((form for form in forms if _shows_call(template, form)), CallForm())


def _shows_call(template: str, form: CallForm) -> bool:
    question, reply = _SAMPLE
    variables = {"bos_token": "", "eos_token": "", "tools": None, "add_generation_prompt": False}
    try:
        text = render(template, variables | {"messages": [question, _in_form(reply, form)]})
    except LitCacheError:
        return False
    as_python_shows_it = f"{{'{_ARGUMENT}'" in text
    return _NAME in text and _VALUE in text and not as_python_shows_it
