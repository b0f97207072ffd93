"""Spells out the schemas of tools, for a chat template that reads only `type`, `enum`, `properties` and `items`.

Pydantic writes each nested model and enum as a `$ref`, and each optional field as an `anyOf`. Such a template shows
those with no type, so the model would have to guess. Only the prompt changes: calls keep to the schema as it was given.
"""

import json
from typing import Any

from litcache.text.calls.schemas import JsonSchema, referred_to

# A few references to each other can stand for a huge schema. Past these limits they stay references.
_MAX_DEPTH = 16
_MAX_COPIED_CHARACTERS = 2**20

_NULL = {"type": "null"}


class SchemaFlattener:
    """Flattens the tools of one prompt, which share the limit on what is copied."""

    def __init__(self) -> None:
        self._characters_left = _MAX_COPIED_CHARACTERS

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """A copy of the tool's definition, with its parameters flattened."""
        function = tool["function"]
        if not (parameters := function.get("parameters")):
            return tool
        return tool | {"function": function | {"parameters": self._flat(parameters, parameters, (), 0)}}

    def _flat(self, schema: Any, root: JsonSchema, enclosing: tuple[str, ...], depth: int) -> Any:
        """A flattened copy of one part of the schema `root`. `enclosing` are the references that led to it."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return schema
        keywords = dict(schema)
        reference = keywords.get("$ref")
        if isinstance(reference, str) and self._characters_left > 0:
            target = referred_to(keywords.pop("$ref"), root)
            if reference in enclosing:  # a model that holds itself is spelled out once
                return {"type": target.get("type", "object")} | keywords
            self._characters_left -= len(json.dumps(target))
            return self._flat({**target, **keywords}, root, (*enclosing, reference), depth + 1)
        if (inner := _take_only_branch(keywords)) is not None:
            return self._flat(inner | keywords, root, enclosing, depth + 1)

        def flat(part: Any) -> Any:
            return self._flat(part, root, enclosing, depth + 1)

        for name, value in keywords.items():
            if name == "properties" and isinstance(value, dict):
                keywords[name] = {key: flat(each) for key, each in value.items()}
            elif name in ("anyOf", "oneOf") and isinstance(value, list):
                keywords[name] = [flat(each) for each in value]
            elif name == "items":
                keywords[name] = flat(value)
        if "const" in keywords:  # Pydantic's form of a Literal with one value
            keywords["enum"] = [keywords.pop("const")]
        if keywords.keys() & {"enum", "oneOf"} and not isinstance(keywords.get("default", ""), str):
            keywords["default"] = json.dumps(keywords["default"])  # gpt-oss's template fails on any but text
        return keywords


def _take_only_branch(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Removes a union of one schema, or of one and null, and returns that schema. `nullable` then stands for null."""
    for union in ("anyOf", "allOf"):
        if isinstance(options := keywords.get(union), list):
            others = [each for each in options if each != _NULL]
            if len(others) == 1 and isinstance(others[0], dict):
                del keywords[union]
                return others[0] | ({"nullable": True} if _NULL in options else {})
    return None
