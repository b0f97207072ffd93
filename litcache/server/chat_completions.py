"""OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from litcache.generate.job import Job
from litcache.server.bodies import UNTIL_THE_CONTEXT_IS_FULL, ListOf, TokenCount
from litcache.server.choices import ChoicesBody, ChoicesWriter
from litcache.server.conversation import Conversation, ConversationBody
from litcache.server.logprobs import TokenSpeller, finite
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.worker import ChoiceProgress
from litcache.server.writers import JsonObject, Omission, ReplyWriter, new_key
from litcache.text.effort import Effort
from litcache.text.parts import CallArguments, CallEnd, CallStart, ContentPart, ReplyPart, ThinkingPart


class ChatBody(ChoicesBody, ConversationBody):
    """The body of /v1/chat/completions."""

    hints = (*ConversationBody.hints, "prediction", "store", "verbosity")
    neutral_values = {"modalities": (["text"],)}

    messages: Annotated[ListOf[JsonObject], Field(min_length=1)]
    max_tokens: TokenCount = UNTIL_THE_CONTEXT_IS_FULL
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: ListOf[JsonObject] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off beside continue_final_message

    def writer(self, served: ServedModel) -> ReplyWriter:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
        opens_a_new_message = not self.continue_final_message
        if self.add_generation_prompt not in (None, opens_a_new_message):
            raise Refusal.unsupported("add_generation_prompt")

        conversation = Conversation(self.messages, self.tools)
        for function in self._called_functions():
            function["arguments"] = conversation.readable_arguments(function["arguments"])
        job = self.job(served, conversation)
        return ChatWriter(served.name_of(self.model), job, self.wants_usage, conversation.omissions)

    def own_options(self) -> dict[str, Any]:
        return self.choice_options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "continue_final_message": self.continue_final_message,
        }

    def _called_functions(self) -> Iterator[JsonObject]:
        """The `function` of each call in the history. What has another shape is left for the reader of messages."""
        for message in self.messages:
            calls = message.get("tool_calls")
            if not isinstance(calls, list):
                continue
            for call in calls:
                function = call.get("function") if isinstance(call, dict) else None
                if isinstance(function, dict) and "arguments" in function:
                    yield function


class ChatWriter(ChoicesWriter):
    """Writes the response of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model_name: str, job: Job, with_usage: bool, omissions: Collection[Omission]) -> None:
        super().__init__(model_name, job, list(job), with_usage, omissions)
        self._begun: set[int] = set()  # the choices whose first chunk has been sent
        self._whole_calls: defaultdict[int, list[int]] = defaultdict(list)  # each choice's, by number

    def choices(self, progress: ChoiceProgress) -> Iterator[JsonObject]:
        index = progress.choice
        deltas: list[JsonObject] = []
        if index not in self._begun:
            self._begun.add(index)
            deltas.append({"role": "assistant", "content": ""})
        deltas += filter(None, map(_delta, progress.parts))
        self._whole_calls[index] += [part.number for part in progress.parts if isinstance(part, CallEnd) and part.whole]

        logprobs = None if self.speller is None else {"content": self._logprob_entries(progress, self.speller)}
        if not deltas and logprobs and logprobs["content"]:  # these tokens are a tag, or their text is held back
            deltas.append({})
        for delta in deltas[:-1]:
            yield _choice(index, delta)
        if deltas:
            yield _choice(index, deltas[-1], logprobs)

        if progress.finish_reason == "stop" and self._whole_calls[index]:
            yield _choice(index, {}, finish_reason="tool_calls")
        elif progress.finish_reason is not None:
            yield _choice(index, {}, finish_reason=progress.finish_reason)

    def joined(self, index: int, chunks: Sequence[JsonObject]) -> JsonObject:
        deltas = [chunk["delta"] for chunk in chunks]
        content = "".join(delta.get("content", "") for delta in deltas)
        thinking = "".join(delta.get("reasoning_content", "") for delta in deltas)
        pieces_of_calls: defaultdict[int, list[JsonObject]] = defaultdict(list)
        for delta in deltas:
            for piece in delta.get("tool_calls", ()):
                pieces_of_calls[piece["index"]].append(piece)
        calls = [_joined_call(pieces_of_calls[number]) for number in self._whole_calls[index]]

        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if thinking:
            message["reasoning_content"] = thinking
        if calls:
            message["tool_calls"] = calls
            message["content"] = content or None
        return {"message": message}

    def _logprob_entries(self, progress: ChoiceProgress, speller: TokenSpeller) -> list[JsonObject]:
        def described(token: int, logprob: float) -> JsonObject:
            return {"token": speller.as_text(token), "logprob": finite(logprob), "bytes": [*speller.as_bytes(token)]}

        entries = []
        for entry in self.shown_logprobs(progress):
            top = [described(token, logprob) for token, logprob in entry.alternatives.items()]
            entries.append(described(entry.token_id, entry.logprob) | {"top_logprobs": top})
        return entries


def _delta(part: ReplyPart) -> JsonObject | None:
    """A part as a chunk's `delta`. The end of a call has none."""
    if isinstance(part, ThinkingPart):
        return {"reasoning_content": part.text}
    if isinstance(part, ContentPart):
        return {"content": part.text}
    if isinstance(part, CallStart):
        function = {"name": part.name, "arguments": ""}
        call = {"index": part.number, "id": f"call_{new_key()}", "type": "function", "function": function}
        return {"tool_calls": [call]}
    if isinstance(part, CallArguments):
        return {"tool_calls": [{"index": part.number, "function": {"arguments": part.text}}]}
    return None


def _joined_call(pieces: Sequence[JsonObject]) -> JsonObject:
    first = pieces[0]
    arguments = "".join(piece["function"]["arguments"] for piece in pieces)
    return {"id": first["id"], "type": "function", "function": first["function"] | {"arguments": arguments}}


def _choice(
    index: int, delta: JsonObject, logprobs: JsonObject | None = None, finish_reason: str | None = None
) -> JsonObject:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
