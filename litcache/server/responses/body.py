"""The body of /v1/responses and of /v1/responses/input_tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field

from litcache.server.bodies import (
    UNTIL_THE_CONTEXT_IS_FULL,
    ClosedObject,
    ListOf,
    OpenObject,
    TokenCount,
    text_as_list,
)
from litcache.server.choices import schema_of
from litcache.server.conversation import Conversation, ConversationBody, named_choice
from litcache.server.refusals import Refusal
from litcache.server.responses.history import as_json, whole_input
from litcache.server.responses.items import InputItem, ItemReference, ToolsItem
from litcache.server.responses.tools import ResponsesTool, ToolAddress
from litcache.server.responses.writer import ResponseWriter
from litcache.server.served import ServedModel
from litcache.server.store import StoredResponse
from litcache.server.writers import JsonObject, ReplyWriter
from litcache.text.effort import Effort


class _Reasoning(ClosedObject):
    """The field `reasoning`. Thinking is given in full, never as a summary, and the template chooses its `context`."""

    effort: Effort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class _TextFormat(OpenObject):
    """The field `text.format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: JsonObject | None = Field(default=None, alias="schema")


class _TextConfig(ClosedObject):
    """The field `text`."""

    format: _TextFormat | None = None
    verbosity: str | None = None  # a hint


class _NamedTool(ClosedObject):
    """A `tool_choice` that names a tool."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def translated(self) -> JsonObject:
        return named_choice(ToolAddress(self.name, self.namespace).function_name)


class ResponsesBody(ConversationBody):
    """The body of either route."""

    hints = (*ConversationBody.hints, "client_metadata", "max_tool_calls", "stream_options")
    neutral_values = {"background": (False,), "context_management": ([],), "top_logprobs": (0,)}

    input: Annotated[ListOf[InputItem], text_as_list("content", role="user")] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenCount | None = None
    tools: ListOf[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _TextConfig = _TextConfig()
    truncation: Literal["auto", "disabled"] | None = None
    include: ListOf[str] = []
    metadata: dict[str, str] | None = None

    def writer(self, served: ServedModel) -> ReplyWriter:
        if "message.output_text.logprobs" in self.include:  # its other values name things that no response has
            raise Refusal.unsupported("include", "For log-probabilities, use /v1/chat/completions.")
        items = whole_input(served.store, self.previous_response_id, self.input)
        conversation, addresses = self._conversation(items)
        job = self.job(served, conversation)

        input_json = as_json(items) if self.store else None

        def keep(response_id: str, response_json: str) -> None:
            if input_json is not None:
                served.store.put(response_id, StoredResponse(input_json, response_json))

        settings = self._settings() | {"truncation": "auto" if job.options.truncate else "disabled"}
        return ResponseWriter(served.name_of(self.model), job, conversation.omissions, settings, addresses, keep)

    def count_tokens(self, served: ServedModel) -> JsonObject:
        conversation, _ = self._conversation(whole_input(served.store, self.previous_response_id, self.input))
        return {"object": "response.input_tokens", "input_tokens": self.prompt_length(served, conversation)}

    def own_options(self) -> dict[str, Any]:
        choice = self.tool_choice
        text_format = self.text.format or _TextFormat()
        options: dict[str, Any] = {
            "max_new_tokens": self.max_output_tokens or UNTIL_THE_CONTEXT_IS_FULL,
            "tool_choice": choice if isinstance(choice, str) else choice.translated(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "json_schema": schema_of(text_format.type, text_format.json_schema, "text"),
            "reasoning_effort": self.reasoning.effort,
        }
        if self.truncation is not None:
            options["truncate"] = self.truncation == "auto"
        return options

    def _conversation(self, items: list[InputItem]) -> tuple[Conversation, list[ToolAddress]]:
        """The conversation that these items make, and the address of each tool that it offers."""
        conversation = Conversation()
        tools = list(self.tools)
        if self.instructions:
            conversation.add_text("system", self.instructions)
        for item in items:
            assert not isinstance(item, ItemReference)
            if isinstance(item, ToolsItem):
                tools += item.tools
            else:
                item.add_to(conversation)
        if not conversation.messages:
            raise Refusal("input is empty. Give a text, or a list of messages.", "input")
        return conversation, [address for tool in tools for address in tool.add_to(conversation)]

    def _settings(self) -> JsonObject:
        """What a response repeats of its call. Its `tools` are those that the model was offered."""
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
        repeated |= {"reasoning", "store", "temperature", "text", "tool_choice", "top_p"}
        tools = [tool.model_dump(exclude_unset=True) for tool in self.tools if not tool.is_hosted]
        return self.model_dump(include=repeated, by_alias=True) | {"tools": tools}
