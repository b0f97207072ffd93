"""The items of a call's `input`. Each adds itself to a `Conversation`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from litcache.server.bodies import ListOf, OpenObject, text_as_list
from litcache.server.conversation import Conversation
from litcache.server.responses.tools import CUSTOM_ARGUMENT, ResponsesTool, ToolAddress

_TEXT_AS_PART = text_as_list("text", type="input_text")


class _TextPart(OpenObject):
    """A part of a message, or of reasoning."""

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""


class _MessageItem(OpenObject):
    """A message."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[ListOf[_TextPart], _TEXT_AS_PART]

    def add_to(self, conversation: Conversation) -> None:
        for part in self.content:
            conversation.add_text("system" if self.role == "developer" else self.role, part.text or part.refusal)


class _ReasoningItem(OpenObject):
    """The thinking of an earlier reply. Only the service that encrypted some can read it."""

    type: Literal["reasoning"]
    content: ListOf[_TextPart] | None = None
    summary: ListOf[_TextPart] | None = None

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning("\n\n".join(part.text for part in self.content or self.summary or ()))


class _CallItem(OpenObject):
    """A call in an earlier reply."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def add_to(self, conversation: Conversation) -> None:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        conversation.add_call(self.call_id, ToolAddress(self.name, self.namespace).function_name, arguments)


class _OutputPart(OpenObject):
    """A part of what a tool gave."""

    type: Literal["input_text", "output_text", "input_image", "input_file"]
    text: str | None = None


class _CallOutputItem(OpenObject):
    """What a tool gave."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[ListOf[_OutputPart], _TEXT_AS_PART]

    def add_to(self, conversation: Conversation) -> None:
        texts = [conversation.media_note() if part.text is None else part.text for part in self.output]
        conversation.add_result(self.call_id, texts)


class ToolsItem(OpenObject):
    """Tools beside those of the field `tools`."""

    type: Literal["additional_tools"]
    tools: ListOf[ResponsesTool]


class ItemReference(OpenObject):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(given: Any) -> Any:
    """Messages and references may leave out their type."""
    if isinstance(given, dict) and given.get("type") is None:
        return given | {"type": "item_reference" if given.keys() <= {"id", "type"} else "message"}
    return given


InputItem = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _CallOutputItem | ToolsItem | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
