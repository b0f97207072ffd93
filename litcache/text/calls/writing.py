"""Writes tool calls as a model would, for a chat template that does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from litcache.text.calls.formats import JSON, Bracketed, CallFormat, Tagged, split_pattern


def write_calls(call_format: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """The text of calls, each of which is a name and its arguments."""
    calls = []
    for number, function in enumerate(functions):
        arguments = _write_arguments(call_format.arguments, function["arguments"])
        calls.append(_filled(call_format.call, name=function["name"], id=str(number), arguments=arguments))
    if call_format.separator is not None:
        calls = [call_format.separator.join(calls)]
    return "\n".join(call_format.opening + call_format.lead + inside + call_format.closing for inside in calls)


def _write_arguments(syntax: Bracketed | Tagged, arguments: Any) -> str:
    if isinstance(arguments, str):  # they were not JSON
        return arguments
    if syntax == JSON or not isinstance(arguments, dict):
        return _as_json(arguments)
    if isinstance(syntax, Tagged):
        texts = {key: value if isinstance(value, str) else _as_json(value) for key, value in arguments.items()}
        return "".join(_filled(syntax.pattern, key=key, value=text) for key, text in texts.items())
    members = [key + syntax.assignment + _write_value(syntax, value) for key, value in arguments.items()]
    return syntax.opening + syntax.separator.join(members) + syntax.closing


def _write_value(syntax: Bracketed, value: Any) -> str:
    return syntax.quote + value + syntax.quote if syntax.quote and isinstance(value, str) else _as_json(value)


def _filled(pattern: str, **fields: str) -> str:
    by_field = {f"{{{name}}}": text for name, text in fields.items()}
    return "".join(by_field.get(piece, piece) for piece in split_pattern(pattern))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
