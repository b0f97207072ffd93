"""The part of a JSON schema that llguidance can enforce, and the names of the rest."""

import json
from collections.abc import Callable
from typing import Any

from litcache.generate.grammar import grammar_problem
from litcache.text.calls.schemas import JsonSchema

# With free whitespace, a small model may never write anything else.
_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAX_SEARCHED = 2**18  # characters; llguidance is asked about each doubtful keyword

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMAS = ("items", "additionalProperties", "additionalItems")

# Keywords that llguidance lacks, or has for some values only. Leaving one out only allows more.
_DOUBTFUL = (
    *("format", "pattern", "multipleOf", "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
)
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_PATTERNS = {f"uuid{version}": _UUID.format(version=version) for version in range(1, 9)}  # Pydantic's formats


def json_rule(schema: JsonSchema) -> str:
    """The schema in llguidance's Lark syntax. Its own "x-guidance" options win over the defaults for whitespace."""
    options = schema.get("x-guidance", {})
    if isinstance(options, dict):
        options = _WHITESPACE | options
    return "%json " + json.dumps({**schema, "x-guidance": options})


def enforceable(schema: JsonSchema, owner: str) -> tuple[JsonSchema, list[str]]:
    """The schema without what cannot be enforced, and each such keyword with its field, as in "f.tags: uniqueItems".

    A schema that is wrong, or very long, stays as it is, for the grammar to refuse.
    """
    dropped: list[str] = []

    def without_doubtful(part: dict[str, Any], field: str) -> dict[str, Any]:
        if isinstance(part.get("format"), str) and part["format"] in _PATTERNS and "pattern" not in part:
            part["pattern"] = _PATTERNS[part.pop("format")]
        for keyword in _DOUBTFUL:
            if keyword in part and schema_problem(_alone(part, keyword)):
                asks_nothing = part.pop(keyword) is False and keyword == "uniqueItems"
                if not asks_nothing:
                    dropped.append(f"{field}: {keyword}")
        return part

    def without_one_of(part: dict[str, Any], field: str) -> dict[str, Any]:
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
            dropped.append(f"{field}: that only one of its oneOf matches")
        return part

    if schema_problem(schema) and len(json.dumps(schema)) <= _MAX_SEARCHED:
        schema = rewritten(schema, without_doubtful, owner)
        if "coerce_one_of" in schema_problem(schema):
            schema = rewritten(schema, without_one_of, owner)
    return schema, list(dict.fromkeys(dropped))


def rewritten(schema: Any, change: Callable[[dict[str, Any], str], dict[str, Any]], field: str = "") -> Any:
    """A copy with `change` applied to each part, outermost first. It is also given the name of the part's field."""
    if not isinstance(schema, dict):
        return schema
    result = change(dict(schema), field)
    for keyword, value in result.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            result[keyword] = {key: rewritten(each, change, f"{field}.{key}") for key, each in value.items()}
        elif keyword in _SCHEMA_LISTS and isinstance(value, list):
            result[keyword] = [rewritten(each, change, field) for each in value]
        elif keyword in _SCHEMAS:
            result[keyword] = rewritten(value, change, field)
    return result


def _alone(part: JsonSchema, keyword: str) -> JsonSchema:
    """A schema with this keyword alone, to ask llguidance about it.

    Whether it can limit the number of properties depends on which are required, so those come along.
    """
    if keyword not in ("minProperties", "maxProperties") or not isinstance(part.get("properties"), dict):
        return {keyword: part[keyword]}
    properties = dict.fromkeys(part["properties"], True)
    return {keyword: part[keyword], "properties": properties, "required": part.get("required", [])}


def schema_problem(schema: JsonSchema) -> str:
    """Why llguidance refuses a schema; empty if it does not."""
    return grammar_problem(f"start: {json_rule(schema)}")
