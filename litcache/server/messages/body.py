"""The body of /v1/messages and of /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field

from litcache.server.bodies import (
    UNTIL_THE_CONTEXT_IS_FULL,
    ClosedObject,
    ListOf,
    OpenObject,
    StopStrings,
    TokenCount,
)
from litcache.server.conversation import Conversation, ConversationBody, named_choice
from litcache.server.messages.blocks import TEXT_AS_BLOCK, AnthropicMessage, AnthropicTool, TextBlock
from litcache.server.messages.writer import MessageWriter
from litcache.server.served import ServedModel
from litcache.server.writers import JsonObject, ReplyWriter
from litcache.text.effort import Effort


class _AnthropicChoice(ClosedObject):
    """The field `tool_choice`."""

    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def translated(self) -> str | JsonObject:
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class _Thinking(OpenObject):
    """The field `thinking`. Thinking is shown whatever `display` says, so that a client can send it back."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None


class _OutputFormat(ClosedObject):
    """The JSON schema that a reply must follow."""

    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class _OutputConfig(ClosedObject):
    """The field `output_config`."""

    effort: Effort | None = None
    format: _OutputFormat | None = None


class _ContextManagement(ClosedObject):
    """The field `context_management`, which asks the service to shorten a history."""

    edits: ListOf[JsonObject] = []


class MessagesBody(ConversationBody):
    """The body of either route."""

    hints = (*ConversationBody.hints, "cache_control", "diagnostics", "inference_geo", "speed")
    neutral_values = {"mcp_servers": ([],)}

    messages: Annotated[ListOf[AnthropicMessage], Field(min_length=1)]
    system: Annotated[ListOf[TextBlock], TEXT_AS_BLOCK] = []
    max_tokens: TokenCount = UNTIL_THE_CONTEXT_IS_FULL
    stop_sequences: StopStrings | None = None
    tools: ListOf[AnthropicTool] = []
    tool_choice: _AnthropicChoice = _AnthropicChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # where earlier clients put `output_config.format`
    context_management: _ContextManagement = _ContextManagement()

    def writer(self, served: ServedModel) -> ReplyWriter:
        conversation = self._conversation()
        return MessageWriter(served.name_of(self.model), self.job(served, conversation), conversation.omissions)

    def count_tokens(self, served: ServedModel) -> JsonObject:
        return {"input_tokens": self.prompt_length(served, self._conversation())}

    def own_options(self) -> dict[str, Any]:
        output_format = self.output_config.format or self.output_format
        return {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tool_choice": self.tool_choice.translated(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "json_schema": None if output_format is None else output_format.json_schema,
            "reasoning_effort": self._effort(),
            "continue_final_message": self.messages[-1].role == "assistant",
        }

    def _conversation(self) -> Conversation:
        conversation = Conversation()
        for tool in self.tools:
            tool.add_to(conversation)
        for block in self.system:
            if block.text:
                block.add_to(conversation, "system")
        last_of_user = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=0)
        for place, message in enumerate(self.messages):
            if message.clear_at != "next_user_message" or place > last_of_user:
                message.add_to(conversation)

        if self.thinking.budget_tokens is not None:
            conversation.omissions.add("thinking_budget")
        if any(edit.get("keep") != "all" for edit in self.context_management.edits):
            conversation.omissions.add("context_edits")
        return conversation

    def _effort(self) -> Effort:
        """The effort that the call gave last. In this API, a model thinks only if it is asked to."""
        if self.thinking.type == "disabled":
            return "none"
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        efforts = [config.effort for config in configs if config is not None and config.effort is not None]
        return efforts[-1] if efforts else "medium"
