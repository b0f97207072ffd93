"""The messages, content blocks and tools of a call. Each adds itself to a `Conversation`."""

from typing import Annotated, Literal

from pydantic import Field

from litcache.server.bodies import ListOf, OpenObject, text_as_list
from litcache.server.conversation import Conversation
from litcache.server.refusals import Refusal
from litcache.server.writers import JsonObject
from litcache.text.effort import Effort

TEXT_AS_BLOCK = text_as_list("text", type="text")


class AnthropicTool(OpenObject):
    """A tool. One with a `type` of its own is run or defined by Anthropic's service."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: ListOf[JsonObject] | None = None
    strict: bool | None = None
    parameters: JsonObject | None = None  # OpenAI's word, which is read only to be refused

    def add_to(self, conversation: Conversation) -> None:
        if self.type == "function" or (self.parameters and self.input_schema is None):
            raise Refusal('A tool has OpenAI\'s form. Here, write {"name": ..., "input_schema": ...}.', "tools")
        if self.type not in (None, "custom"):
            conversation.omissions.add("hosted_tools")
            return
        examples = {"examples": self.input_examples} if self.input_examples else {}
        conversation.add_tool(self.name, self.description, (self.input_schema or {}) | examples, self.strict)


class TextBlock(OpenObject):
    """A block of text."""

    type: Literal["text"]
    text: str

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_text(role, self.text)


class _ThinkingBlock(OpenObject):
    """The thinking of an earlier reply. Only the service that redacted some can read it."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_reasoning(self.thinking)


class _ToolUseBlock(OpenObject):
    """A call in an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject

    def add_to(self, conversation: Conversation, role: str) -> None:
        conversation.add_call(self.id, self.name, self.input)


class _ResultPart(OpenObject):
    """A part of what a tool gave."""

    type: Literal["text", "tool_reference", "image", "document"]
    text: str = ""
    tool_name: str = ""

    def as_text(self, conversation: Conversation) -> str:
        if self.type == "tool_reference":  # what a search for tools finds; no tool is deferred here
            return f"The tool {self.tool_name} can be called."
        return self.text if self.type == "text" else conversation.media_note()


class _ToolResultBlock(OpenObject):
    """What a tool gave."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[ListOf[_ResultPart] | None, TEXT_AS_BLOCK] = None
    is_error: bool | None = None
    status: str | None = None

    def add_to(self, conversation: Conversation, role: str) -> None:
        texts = [part.as_text(conversation) for part in self.content or ()]
        has_failed = self.is_error or self.status == "failed"
        conversation.add_result(self.tool_use_id, ["The call failed.", *texts] if has_failed else texts)


class _ChangedTool(OpenObject):
    """The name of one of the call's tools, or a new one."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: AnthropicTool | None = None


class _ToolChangeBlock(OpenObject):
    """A tool that is offered, or withdrawn, in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool

    def add_to(self, conversation: Conversation, role: str) -> None:
        if self.tool.definition is not None:
            self.tool.definition.add_to(conversation)
        elif self.type == "tool_removal":
            conversation.withdrawn_tools.add(self.tool.name)
        else:
            conversation.withdrawn_tools.discard(self.tool.name)


_ContentBlock = Annotated[
    TextBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock | _ToolChangeBlock, Field(discriminator="type")
]


class _TurnConfig(OpenObject):
    """The settings that a system message changes from there on."""

    effort: Effort | None = None


class AnthropicMessage(OpenObject):
    """One of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[_ContentBlock], TEXT_AS_BLOCK] = []
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None

    def add_to(self, conversation: Conversation) -> None:
        for block in self.content:
            if isinstance(block, _ThinkingBlock | _ToolUseBlock) and self.role != "assistant":
                raise Refusal(f"Only the assistant's messages may have a block of the type {block.type}.", "messages")
            block.add_to(conversation, self.role)
