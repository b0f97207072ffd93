"""The one inner request of the three chat APIs: a `Conversation`, and `GenerationOptions`."""

import re
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import parse_json
from litcache.generate.job import Job
from litcache.generate.options import GenerationOptions
from litcache.server.bodies import UNTIL_THE_CONTEXT_IS_FULL, GeneratingBody
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.writers import JsonObject, Omission
from litcache.text.messages import read_messages

# Claude Code begins its system prompt with a line of `name=value;` pairs, some of which differ from call to call.
_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;){0,32}\s*")

_MEDIA_NOTE = "[An image or a file was left out here, since this model reads only text.]"


@dataclass
class Conversation:
    """Messages and tools, in the form of OpenAI's chat API. The other APIs add theirs piece by piece.

    Pieces that follow each other with the same role make one message, as many templates need.
    """

    messages: list[JsonObject] = field(default_factory=list)
    tools: list[JsonObject] = field(default_factory=list)
    withdrawn_tools: set[str] = field(default_factory=set)  # the names of those that are not offered after all
    omissions: set[Omission] = field(default_factory=set)
    _call_names: dict[str, str] = field(default_factory=dict)

    def add_tool(self, name: str, description: str | None, parameters: JsonObject | None, strict: bool | None) -> None:
        function: JsonObject = {"name": name, "description": description or ""}
        function["parameters"] = parameters or {"type": "object", "properties": {}}
        if strict:
            function["strict"] = True
        self.tools.append({"type": "function", "function": function})

    def add_text(self, role: str, text: str) -> None:
        parts = self._message_of(role)["content"]
        if parts and role != "assistant":  # an assistant's blocks are one text, as the model wrote it
            text = f"\n\n{text}"
        parts.append({"type": "text", "text": text})

    def add_reasoning(self, text: str) -> None:
        self._message_of("assistant")["content"].append({"type": "reasoning", "text": text})

    def add_call(self, call_id: str, name: str, arguments: JsonObject | str) -> None:
        function = {"name": name, "arguments": self.readable_arguments(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        self._message_of("assistant").setdefault("tool_calls", []).append(call)
        self._call_names[call_id] = name

    def add_result(self, call_id: str, texts: list[str]) -> None:
        name = self._call_names.get(call_id)  # which some templates show
        self.messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": "\n\n".join(texts)})

    def media_note(self) -> str:
        """What stands for an image or a file in a tool's result. To refuse it would end the agent's session."""
        self.omissions.add("media")
        return _MEDIA_NOTE

    def readable_arguments(self, arguments: Any) -> Any:
        """The arguments of an earlier tool call, or none if they are not JSON, as when it broke off in a stream."""
        if isinstance(arguments, str) and arguments.strip():
            try:
                parse_json(arguments, "A call")
            except LitCacheError:
                self.omissions.add("broken_arguments")
                return {}
        return arguments

    def offered_tools(self) -> list[JsonObject]:
        if not self.withdrawn_tools:
            return self.tools
        return [tool for tool in self.tools if tool["function"]["name"] not in self.withdrawn_tools]

    def prompt(self) -> list[JsonObject]:
        """Its messages, checked and in the common form."""
        try:
            messages = read_messages(self.messages)
        except LitCacheError as error:
            raise Refusal(str(error), "messages") from error
        if messages[0]["role"] == "system":  # with the stamp, no two prompts would share more than a few tokens
            messages[0]["content"] = _STAMP.sub("", messages[0]["content"])
        return messages

    def _message_of(self, role: str) -> JsonObject:
        """The last message, which is begun here unless it has this role already."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


class ConversationBody(GeneratingBody):
    """The body of a call to one of the three chat APIs."""

    chat_template_kwargs: JsonObject = {}

    @abstractmethod
    def own_options(self) -> dict[str, Any]:
        """The fields of `GenerationOptions` for which each API has words of its own."""

    def job(self, served: ServedModel, conversation: Conversation) -> Job:
        """The requests for the replies to the call's conversation."""
        options = self._chat_options(served, conversation)
        return served.session.job(conversation.prompt(), options, served.max_seq_length)

    def prompt_length(self, served: ServedModel, conversation: Conversation) -> int:
        """How many tokens the prompt of that job has, even if they are too many for the context."""
        options = self._chat_options(served, conversation)
        (request,) = served.session.job(conversation.prompt(), options, UNTIL_THE_CONTEXT_IS_FULL)
        return request.prompt_length

    def _chat_options(self, served: ServedModel, conversation: Conversation) -> GenerationOptions:
        own = {"truncate": served.truncate} | self.own_options()
        variables = self.chat_template_kwargs
        if own["json_schema"] is not None and own["reasoning_effort"] is None:  # a call for JSON wants it at once
            variables = {"enable_thinking": False} | variables
        tools = conversation.offered_tools() or None
        return self.options(served, tools=tools, template_kwargs=variables, content_only=True, **own)


def named_choice(name: str) -> JsonObject:
    """The `tool_choice` that makes the model call this function."""
    return {"type": "function", "function": {"name": name}}
