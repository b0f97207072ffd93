"""What a function's JSON schema says about the types of its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

JsonSchema = Mapping[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id", "$defs", "definitions"}
)

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_BRANCHES = 256  # references may form a circle


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def branches(schema: Any, root: JsonSchema) -> list[JsonSchema]:
    """The alternatives that a schema allows, with references followed.

    Keywords beside a reference or a union go to each branch. If the two clash, the branch also gets an `allOf`.
    """
    found: list[JsonSchema] = []
    waiting = [_as_mapping(schema)]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return found
        keywords = dict(waiting.pop(0))
        if isinstance(keywords.get("$ref"), str):
            inner = [referred_to(keywords.pop("$ref"), root)]
        elif union := next((name for name in ("anyOf", "oneOf", "allOf") if _is_union(keywords, name)), None):
            inner = keywords.pop(union)
        else:
            found.append(keywords)
            continue
        waiting += [_merged(keywords, _as_mapping(each)) for each in inner]
    return [{}]


def types_of(schema: Any, root: JsonSchema) -> set[str]:
    """The names of the types that a value may have."""
    names: set[str] = set()
    for branch in branches(schema, root):
        declared = branch.get("type")
        if (values := listed_values(branch)) is not None:
            names.update(map(type_name, values))
        elif declared:
            names.update(map(str, declared if isinstance(declared, list) else [declared]))
        else:
            names.update(_TYPE_NAMES.values())
        if branch.get("nullable") is True:  # OpenAPI's word, which transformers writes too
            names.add("null")
    if names & {"integer", "number"}:
        names |= {"integer", "number"}
    return names


def listed_values(branch: JsonSchema) -> list[Any] | None:
    """The values of a schema's `const` or `enum`, or None if it has neither."""
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def is_plain_text(schema: Any, root: JsonSchema) -> bool:
    """Whether a grammar can enforce the schema without JSON's quotes: any string or listed ones, and perhaps null."""
    types = types_of(schema, root)
    if types - {"null"} != {"string"}:
        return False
    return all(_is_plain(branch) for branch in branches(schema, root))


def argument_schema(key: str, objects: Sequence[JsonSchema]) -> Any:
    """The schema that these branches of the parameters give an argument. If none gives it one, it is a string."""
    named = [each["properties"][key] for each in objects if key in _as_mapping(each.get("properties"))]
    others = [each["additionalProperties"] for each in objects if isinstance(each.get("additionalProperties"), dict)]
    options = named or others or [{"type": "string"}]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _is_plain(branch: JsonSchema) -> bool:
    keywords = branch.keys() - ANNOTATIONS - {"type"}
    if keywords not in (set(), {"enum"}, {"const"}):
        return False
    declared = branch.get("type", ["string", "null"])
    return all(type_name(value) in declared for value in listed_values(branch) or ())


def _is_union(keywords: JsonSchema, name: str) -> bool:
    options = keywords.get(name)
    return isinstance(options, list) and (name != "allOf" or len(options) == 1)


def _merged(outer: JsonSchema, inner: JsonSchema) -> JsonSchema:
    clashes = any(outer[name] != inner[name] for name in (outer.keys() & inner.keys()) - ANNOTATIONS)
    return {**outer, **inner, **({"allOf": [outer, inner]} if clashes else {})}


def referred_to(reference: str, root: JsonSchema) -> JsonSchema:
    """What a reference within the schema points to. Any other allows anything."""
    place: Any = root if reference.startswith("#") else {}
    for step in reference.split("/")[1:]:
        by_step = {str(index): item for index, item in enumerate(place)} if isinstance(place, list) else place
        place = _as_mapping(by_step).get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return _as_mapping(place)


def _as_mapping(schema: Any) -> JsonSchema:
    return schema if isinstance(schema, dict) else {}
