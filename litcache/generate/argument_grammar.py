"""The grammar of a call's arguments, in any syntax. llguidance itself knows only JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any

from litcache.errors import OptionError
from litcache.generate.enforceable import json_rule, rewritten
from litcache.generate.lark import LarkRules, quoted
from litcache.text.calls.formats import JSON, Bracketed, Tagged
from litcache.text.calls.reading import NULL_WORDS
from litcache.text.calls.schemas import (
    ANNOTATIONS,
    JsonSchema,
    argument_schema,
    branches,
    is_plain_text,
    listed_values,
    types_of,
)

MAX_ARGUMENTS = 256

_OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "x-guidance"}
_FIELD_KEYWORDS = {"properties", "patternProperties", "required", "minProperties"}
_ARRAY_KEYWORDS = ANNOTATIONS | {"type", "items"}


def closed(parameters: JsonSchema) -> JsonSchema:
    """Forbids the fields that a schema does not name, unless it asks for them. A model would invent some."""
    if not parameters or _names_all_fields(parameters):
        parameters = {"additionalProperties": False, **parameters}
    parameters = {"type": "object", **parameters}
    is_composed = False

    def close(part: dict[str, Any], field: str) -> dict[str, Any]:
        nonlocal is_composed
        is_composed |= _is_composed(part)
        return {"additionalProperties": False, **part} if part.get("properties") and _names_all_fields(part) else part

    closed_throughout: JsonSchema = rewritten(parameters, close)
    return parameters if is_composed else closed_throughout


def _names_all_fields(schema: JsonSchema) -> bool:
    """Whether it is the plain schema of an object, whose `properties` has every field that it requires."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _OBJECT_KEYWORDS):
        return False
    return all(str(key) in properties for key in required)


def _is_composed(schema: JsonSchema) -> bool:
    """Whether an object's fields may come from several schemas. To close one would forbid those of the others."""
    sources = len(schema.keys() & {"$ref", "anyOf", "oneOf"})
    if isinstance(schema.get("allOf"), list):
        sources += len(schema["allOf"])
    if schema.keys() & _FIELD_KEYWORDS:
        sources += 1
    return sources > 1


class ArgumentGrammar:
    """Writes the rules for functions' arguments.

    Attributes:
        unenforced: What a syntax cannot express, by field.
    """

    def __init__(self, rules: LarkRules) -> None:
        self.unenforced: list[str] = []
        self._rules = rules

    def of_function(self, syntax: Bracketed | Tagged, name: str, parameters: JsonSchema) -> str:
        """The rule for all the arguments of one function."""
        if syntax == JSON:
            return self._rules.rule(json_rule(parameters))
        # Other syntaxes get a rule for each argument, so a keyword about several together cannot be enforced.
        first, *others = branches(parameters, parameters) or [{}]
        self.unenforced += [f"{name}: {keyword}" for keyword in sorted(first.keys() - _OBJECT_KEYWORDS)]
        if others:
            self.unenforced.append(f"{name}: anyOf, of which only the first can be written")
        return self._object(syntax, first, parameters)

    def _object(self, syntax: Bracketed | Tagged, schema: JsonSchema, root: JsonSchema) -> str:
        """The rule for an object's members: those that it names, in order, and then any others that it allows."""
        required = dict.fromkeys(schema.get("required") or ())
        properties = {key: argument_schema(key, [schema]) for key in [*(schema.get("properties") or {}), *required]}
        if len(properties) > MAX_ARGUMENTS:
            raise OptionError(f"This model's calls can be enforced for up to {MAX_ARGUMENTS} arguments.", "tools")
        keys = [key for key, each in properties.items() if each is not False]
        if isinstance(syntax, Bracketed) and syntax.quote:  # Gemma's template sorts them
            keys.sort(key=str.lower)
        members = [
            (self._member(syntax, self._key(syntax, key), properties[key], root), key in required) for key in keys
        ]
        extra = None
        allows_others = schema["additionalProperties"] is not False if "additionalProperties" in schema else not keys
        if allows_others:
            other_key = " & ".join(["/[a-zA-Z_][a-zA-Z0-9_]{0,63}/", *(f"~{quoted(key)}" for key in properties)])
            others = argument_schema("", [{"additionalProperties": schema.get("additionalProperties")}])
            extra = self._member(syntax, self._rules.terminal(other_key), others, root)
        if isinstance(syntax, Tagged):
            return self._in_order(members, extra, separator="")
        inside = self._in_order(members, extra, quoted(syntax.separator))
        return self._rules.rule(f"{quoted(syntax.opening)} {inside} {quoted(syntax.closing)}")

    def _in_order(self, members: Sequence[tuple[str, bool]], extra: str | None, separator: str) -> str:
        """The rule for the members in their order, and then any number of `extra` ones.

        Each member comes with whether it is required. The rule is built from the last member backwards.
        """
        later = f"({separator} {extra})*" if extra else ""  # what may follow a member
        first = f"({extra} {later})?" if extra else '""'  # what may stand if none has come yet
        for member, is_required in reversed(members):
            first = self._rules.rule(f"{member} {later}" if is_required else f"{member} {later} | {first}")
            later = self._rules.rule(
                f"{separator} {member} {later}" if is_required else f"({separator} {member})? {later}"
            )
        return first

    def _key(self, syntax: Bracketed | Tagged, key: str) -> str:
        needs_quotes = isinstance(syntax, Bracketed) and not re.fullmatch(r"[\w.$@-]+", key)
        return quoted(json.dumps(key, ensure_ascii=False) if needs_quotes else key)

    def _member(self, syntax: Bracketed | Tagged, key: str, schema: Any, root: JsonSchema) -> str:
        """The rule for one argument, given the expression for its key."""
        if isinstance(syntax, Bracketed):
            return self._rules.rule(f"{key} {quoted(syntax.assignment)} {self._value(syntax, schema, root)}")
        before, between, after = syntax.literals
        # A line break beside the value is always written, since the parser takes one as the tag's.
        opening = self._rules.layout(between.removesuffix("\n")) + (' "\\n"' if between.endswith("\n") else "")
        closing = after.rstrip()
        if is_plain_text(schema, root):
            value = self._plain_text(schema, root, closing)
            if "null" in types_of(schema, root):
                nulls = [self._rules.literal(closing, text=word) for word in NULL_WORDS]
                value = self._rules.rule(" | ".join([value, *nulls]))
        else:
            value = f"{self._rules.json(schema, root)} {self._rules.literal(closing)}"
        return self._rules.rule(
            f"{self._rules.layout(before)} {key} {opening} {value} {self._rules.layout(after[len(closing) :])}"
        )

    def _value(self, syntax: Bracketed, schema: Any, root: JsonSchema) -> str:
        """The rule for a value between brackets.

        That is JSON, which the parser takes in any syntax. If the syntax has a tag for its quotes, as Gemma's does, the
        strings of simple schemas get that tag.
        """
        if not syntax.quote or not isinstance(schema, dict):
            return self._rules.json(schema, root)
        if is_plain_text(schema, root):
            text = f"{self._rules.literal(syntax.quote)} {self._plain_text(schema, root, syntax.quote)}"
            return self._rules.rule(f'{text} | "null" | "None"' if "null" in types_of(schema, root) else text)
        if schema.get("type") == "array" and schema.keys() <= _ARRAY_KEYWORDS and isinstance(schema.get("items"), dict):
            item = self._value(syntax, schema["items"], root)
            return self._rules.rule(f'"[" ({item} ({quoted(syntax.separator)} {item})*)? "]"')
        if schema.get("type") == "object" and schema.keys() <= _OBJECT_KEYWORDS and schema.get("properties"):
            return self._object(syntax, schema, root)
        return self._rules.json(schema, root)

    def _plain_text(self, schema: Any, root: JsonSchema, closing: str) -> str:
        """The rule for a string with no quotes of JSON's, and for the tag that ends it."""
        options = []
        for branch in branches(schema, root):
            values = listed_values(branch)
            if values is not None:
                options += [self._rules.literal(closing, text=value) for value in values if isinstance(value, str)]
            elif "string" in types_of(branch, root):
                return self._rules.text_through(closing)
        return self._rules.rule(" | ".join(options))
