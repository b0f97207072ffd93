"""The formats that a tokenizer's `response_template` declares, in transformers' notation.

They are translated into entries like those of `formats.py`, so their calls stream and can be enforced like any others.
The checkpoint's regular expressions are never run. One with more than text, white space and named groups is not used.
"""

import re
from collections.abc import Mapping
from typing import Any

from litcache.text.calls.formats import JSON, PYTHON, Bracketed, CallFormat, Tagged, ThinkingFormat, split_pattern
from litcache.text.messages import REASONING_FIELDS

_LONGEST_PATTERN = 500
# The pieces of a checkpoint's regular expression that can be translated.
_PIECE = re.compile(
    r"""
      \(\?P<(?P<group>\w+)>[^()]*\)     # a named group
    | (?P<space>\\[sn][*+?]?)           # white space
    | \\(?P<sign>\W)                    # an escaped sign
    | (?P<plain>[^\\()\[\]{}|*+?.^$])   # a character that stands for itself
    """,
    re.VERBOSE,
)


def declared_thinking(response_template: Any) -> ThinkingFormat | None:
    """The tags that a response_template declares around thinking, or None if it has none that can be used."""
    for name in REASONING_FIELDS:
        field = _section(response_template, "fields", name)
        opening = _anchor(field, "open").strip()
        closing = _anchor(field, "close").strip()
        if opening and closing and len(split_pattern(opening + closing)) == 1:
            return ThinkingFormat(opening, closing)
    return None


def declared_calls(response_template: Any) -> CallFormat | None:
    """The format that a response_template declares for calls, or None if it has none that can be used."""
    field = _section(response_template, "fields", "tool_calls")
    head = _anchor(field, "open").lstrip()
    closing = _anchor(field, "close").strip()
    # A call is known by its first tag.
    opening = re.split(r"(?<=[>\]])|\s|\{name\}|\{id\}", head, maxsplit=1)[0]
    head = head.removeprefix(opening)
    if not opening or len(split_pattern(opening + closing)) > 1:
        return None
    if "{name}" in head:
        arguments = _argument_syntax(field)
        return None if arguments is None else CallFormat(opening, head + "{arguments}", closing, arguments)
    if field.get("content") == "python-call-list":
        return CallFormat(opening, "{name}{arguments}", "]" + closing, PYTHON, lead=head + "[", separator=", ")
    if field.get("content") != "json":
        return None
    if field.get("transform_each"):
        return CallFormat(opening, closing="]" + closing, lead=head + "[", separator=", ")
    return CallFormat(opening, closing=closing, lead=head)


def _argument_syntax(field: Mapping[str, Any]) -> Bracketed | Tagged | None:
    options = _section(field, "content_args")
    if field.get("content") == "xml-inline":
        pattern = _as_pattern(options.get("tag_pattern"))
        pieces = split_pattern(pattern)
        is_usable = pieces[1::2] == ["{key}", "{value}"] and all(literal.strip() for literal in pieces[::2])
        return Tagged(pattern + "\n") if is_usable else None
    if field.get("content") != "json":
        return None
    match options.get("string_delims"):
        case [[str(quote), closing]] if quote == closing:
            return Bracketed("{", "}", ":", ",", quote)
        case None | []:
            return JSON
    return None


def _anchor(field: Mapping[str, Any], name: str) -> str:
    """A field's `open` or `close` as a pattern of ours; empty if it has none that can be used."""
    literal = field.get(name)
    if isinstance(literal, list) and literal:
        literal = literal[0]
    if isinstance(literal, str) and len(literal) <= _LONGEST_PATTERN:
        return literal
    return _as_pattern(field.get(f"{name}_pattern"))


def _as_pattern(expression: Any) -> str:
    """A regular expression as a pattern of ours; empty if any of it cannot be translated."""
    if not isinstance(expression, str) or len(expression) > _LONGEST_PATTERN or _PIECE.sub("", expression):
        return ""
    return _PIECE.sub(_translated, expression)


def _translated(piece: re.Match[str]) -> str:
    if piece["group"]:
        return "{" + (piece["group"] if piece["group"] in ("name", "key", "value") else "id") + "}"
    return "\n" if piece["space"] else piece["sign"] or piece["plain"]


def _section(value: Any, *path: str) -> Mapping[str, Any]:
    """The object under these keys. It is empty if there is none."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
