"""Checks what the server sends against the types of the `openai` and `anthropic` clients, which do not check it.

It needs nothing else, so that benchmarks/frameworks.py can use it from an environment without litcache.
"""

import functools
import json

import anthropic.types
import openai.types
import pydantic
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import InputTokenCountResponse, Response, ResponseStreamEvent

# For each route, the type of a whole response and that of an event.
TYPES = {
    "/v1/completions": (openai.types.Completion, openai.types.Completion),
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/responses/input_tokens": (InputTokenCountResponse, None),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    "/v1/messages/count_tokens": (anthropic.types.MessageTokensCount, None),
}


@functools.cache
def _adapter(kind):
    return pydantic.TypeAdapter(kind)


def check(kind, value):
    _adapter(kind).validate_json(json.dumps(value), strict=True)


def checked(route, text):
    """The response as plain data, or a stream as the list of its events. It raises if one is not of its type."""
    whole_type, event_type = TYPES[route]
    if text.startswith("{"):
        check(whole_type, _as_typed(json.loads(text)))
        return json.loads(text)
    events = []
    for block in filter(None, text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields.get("data", "[DONE]") != "[DONE]":  # a comment has none
            event = json.loads(fields["data"])
            assert fields.get("event") == event.get("type")
            if event != {"type": "ping"}:  # the client drops it before it has a type
                check(event_type, _as_typed(json.loads(fields["data"])))
            events.append(event)
    return events


def _as_typed(value):
    """OpenAI's /v1/completions has nulls that its type leaves out: in a stream, and for a prompt's first token."""
    if value.get("object") == "text_completion":
        for choice in value["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            columns = choice["logprobs"] or {}
            if columns.get("token_logprobs", [])[:1] == [None]:
                choice["logprobs"] = {name: column[1:] for name, column in columns.items()}
    return value
