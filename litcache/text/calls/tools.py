"""The tools that a request offers the model, checked and in one form."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from litcache.errors import OptionError, suggestion
from litcache.files import as_path, parse_json, plain_data, read_text
from litcache.text.calls.formats import CallFormat
from litcache.text.calls.schemas import JsonSchema

MAX_TOOLS = 512

_SCHEMA_NAMES = ("input_schema", "inputSchema")  # Anthropic's and MCP's words for `parameters`
_OBJECT_TYPES = ("object", "dict", "OBJECT")  # the last two are BFCL's and Gemini's, which cannot be enforced
_RESULT_NAMES = ("return", "returns", "response", "output_schema", "outputSchema")
_OBJECT_KEYWORDS = {"properties", "additionalProperties", "propertyNames", "unevaluatedProperties"}

ToolDefinitions = Sequence[Mapping[str, Any]] | str | Path
ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True)
class Toolbox:
    """The tools of one request, and what the reply may do with them."""

    definitions: list[dict[str, Any]]  # all of them, in OpenAI's form, for the chat template
    functions: dict[str, JsonSchema]  # the parameters of those that may be called
    is_required: bool = False  # the reply is nothing but calls, after any thinking
    is_strict: bool = False  # any call that it makes keeps to its schema
    several_calls: bool = True

    def check_names(self, call_format: CallFormat) -> None:
        """Reports each name that the format cannot hold. It is not quoted, since a warning may go to a server's log."""
        if call_format.is_object:  # a JSON string holds any name
            return
        for number, tool in enumerate(self.definitions, start=1):
            name = tool["function"]["name"]
            if name in self.functions and not call_format.name_pattern.fullmatch(name):
                self.report(f"This model cannot call tool {number} by its name. Use letters, digits, _ and -.")

    def report(self, flaw: str) -> None:
        """Raises an error for a flaw if calls are enforced. Otherwise it warns, and the tools are shown as they are."""
        if self.is_required or self.is_strict:
            raise OptionError(flaw, "tools")
        warnings.warn(flaw, stacklevel=2)


def read_toolbox(tools: ToolDefinitions | None, choice: ToolChoice, several_calls: bool = True) -> Toolbox | None:
    """Reads `tools` and `tool_choice`. Returns None if no tool is on offer.

    `choice` is auto, none, required, or a function's name, perhaps in OpenAI's form.
    """
    definitions = [] if tools is None else _read_definitions(tools)
    functions = {tool["function"]["name"]: _object_schema(tool) or {} for tool in definitions}
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise OptionError("tool_choice asks for a call, but there are no tools. Give some.", "tool_choice")
    if choice not in ("auto", "required"):
        name = _chosen_name(choice, functions)
        functions = {name: functions[name]}
        several_calls = False
    is_strict = any(tool["function"].get("strict") for tool in definitions)
    toolbox = Toolbox(
        definitions, functions, is_required=choice != "auto", is_strict=is_strict, several_calls=several_calls
    )
    for flaw in _flaws(definitions):
        toolbox.report(flaw)
    return toolbox


def _flaws(definitions: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Yields whatever would keep calls from being enforced, each time with its remedy."""
    if len(definitions) > MAX_TOOLS:
        yield f"There are {len(definitions)} tools, and the limit for enforcing calls is {MAX_TOOLS}. Offer fewer."
    if len({tool["function"]["name"] for tool in definitions}) < len(definitions):
        yield "Two of the tools have the same name. Give each its own."
    for number, tool in enumerate(definitions, start=1):
        if _object_schema(tool) is None:
            yield f"The parameters of tool {number} must be the JSON schema of an object."
        elif problem := _misplaced_schema(tool):
            yield f'Tool {number} {problem}. Write "parameters": {{"type": "object", "properties": {{...}}}}.'


def _object_schema(tool: dict[str, Any]) -> JsonSchema | None:
    """The tool's parameters, or None if they are not the schema of an object."""
    parameters = tool["function"].get("parameters") or {}
    if not isinstance(parameters, dict):
        return None
    kind = parameters.get("type", "object")
    if isinstance(kind, list) and "object" in kind:  # a call's arguments are never the others, such as null
        return parameters | {"type": "object"}
    return parameters if kind in _OBJECT_TYPES else None


def _read_definitions(tools: ToolDefinitions) -> list[dict[str, Any]]:
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        tools = parse_json(tools, "tools")
    elif isinstance(tools, str | Path):
        tools = parse_json(read_text(as_path(tools)), str(tools))
    if not isinstance(tools, list | tuple):
        raise OptionError("tools must be a list of functions' descriptions, its JSON text, or a file.", "tools")
    if any(map(callable, tools)):
        example = '{"name": "f", "description": "...", "parameters": Model.model_json_schema()}'
        raise OptionError(f"A tool is a description, not a Python function or class. Write {example}.", "tools")
    return [_read_definition(tool, number) for number, tool in enumerate(plain_data(tools, "tools"), start=1)]


def _read_definition(tool: Any, number: int) -> dict[str, Any]:
    if isinstance(tool, dict) and "function" not in tool:  # the function alone
        tool = {"type": tool.pop("type", "function"), "function": tool}
    function = tool["function"] if isinstance(tool, dict) and tool.get("type", "function") == "function" else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        example = '{"name": "now", "description": "The time", "parameters": {"type": "object"}}'
        raise OptionError(f"Tool {number} must be a function with a name, as in {example}.", "tools")
    if not function["name"].isprintable():
        raise OptionError(f"The name of tool {number} has a character that cannot be written. Rename it.", "tools")
    for name in _SCHEMA_NAMES:
        if name in function and "parameters" not in function:
            function["parameters"] = function.pop(name)
    return {"type": "function", **tool}


def _misplaced_schema(tool: dict[str, Any]) -> str | None:
    """Says what is wrong, if the tool describes its arguments in a place where nothing would read them."""
    function = tool["function"]
    if parameters := function.get("parameters"):
        lists_arguments = all(map(_has_a_type, parameters.values())) and not parameters.keys() & _OBJECT_KEYWORDS
        return "lists its arguments with no schema around them" if lists_arguments else None
    others = [*tool.items(), *function.items()]
    has_schema = any(
        name == "properties" or (name not in _RESULT_NAMES and isinstance(value, dict) and "properties" in value)
        for name, value in others
    )
    return "has a schema, but not as its function's parameters" if has_schema else None


def _has_a_type(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _chosen_name(choice: Any, functions: Mapping[str, Any]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if not isinstance(name, str) or name not in functions:
        hint = suggestion(str(name)[:100], [*functions, "auto", "none", "required"])
        raise OptionError(
            f"tool_choice must be auto, none, required or one of the tools, not {name!r:.60}.{hint}", "tool_choice"
        )
    return name
