"""The tools of a call. A chat template knows only functions with plain names, so the other kinds become those."""

from typing import NamedTuple

from litcache.server.bodies import ListOf, OpenObject
from litcache.server.conversation import Conversation
from litcache.server.refusals import Refusal
from litcache.server.writers import JsonObject

_DEFAULT_NAMESPACE = "functions"

# A custom tool takes free text, which the model gives as this one argument.
CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class ToolAddress(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        """How the model knows it."""
        return self.name if self.namespace in (None, _DEFAULT_NAMESPACE) else f"{self.namespace}__{self.name}"


class _CustomFormat(OpenObject):
    """What a custom tool's text must look like."""

    syntax: str = ""
    definition: str | None = None


class ResponsesTool(OpenObject):
    """A function, a custom tool, or a namespace of those. Any other type is run or defined by OpenAI's service."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: _CustomFormat | None = None
    tools: ListOf["ResponsesTool"] = []
    function: JsonObject | None = None  # where a chat completion has the rest; it is read only to be refused

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom", "namespace")

    def add_to(self, conversation: Conversation, namespace: "ResponsesTool | None" = None) -> list[ToolAddress]:
        """Offers the model its functions, and returns their addresses."""
        if self.is_hosted:
            conversation.omissions.add("hosted_tools")
            return []
        if self.type == "namespace":
            return [address for tool in self.tools for address in tool.add_to(conversation, self)]

        if self.function is not None and not self.name:
            form = '{"type": "function", "name": ..., "parameters": ...}'
            raise Refusal(f"A tool has the form of a chat completion's. Here, write {form}.", "tools")
        address = ToolAddress(self.name, namespace.name if namespace else None, self.type == "custom")
        paragraphs = [self.description]
        if namespace is not None and self is namespace.tools[0]:
            paragraphs.insert(0, namespace.description)
        if self.format is not None and self.format.definition is not None:
            paragraphs.append(f"The input must follow this {self.format.syntax} grammar:\n{self.format.definition}")
            conversation.omissions.add("tool_grammar")
        parameters = _CUSTOM_PARAMETERS if address.is_custom else self.parameters
        description = "\n\n".join(filter(None, paragraphs))
        conversation.add_tool(address.function_name, description, parameters, self.strict or address.is_custom)
        return [address]
