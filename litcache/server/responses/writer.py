"""The response of /v1/responses."""

import itertools
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from litcache.generate.job import Job
from litcache.server.refusals import Refusal
from litcache.server.responses.tools import CUSTOM_ARGUMENT, ToolAddress
from litcache.server.writers import BlockWriter, JsonObject, Omission, ReplyBlock

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}


class ResponseWriter(BlockWriter):
    """Writes a response, or the events that build one.

    Args:
        settings: The fields that it repeats from the call.
        addresses: How the client knows each tool.
        keep: Stores the finished response, given its id and its JSON. It is called before the client gets that.
    """

    def __init__(
        self,
        model_name: str,
        job: Job,
        omissions: Collection[Omission],
        settings: JsonObject,
        addresses: Sequence[ToolAddress],
        keep: Callable[[str, str], None],
    ) -> None:
        super().__init__(model_name, job, omissions)
        head = {"id": f"resp_{self.key}", "object": "response", "created_at": int(time.time()), "model": model_name}
        nothing_yet: JsonObject = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        self._in_progress = head | settings | nothing_yet | {"status": "in_progress"}
        self._addresses = {address.function_name: address for address in addresses}
        self._keep = keep
        self._sequence_numbers = itertools.count()

    def opening(self) -> Iterator[JsonObject]:
        yield self._event("created", response=self._in_progress)
        yield self.keep_alive()

    def opened(self, block: ReplyBlock) -> Iterator[JsonObject]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield self._event_in(block, "content_part.added", part=_part(block))

    def grown(self, block: ReplyBlock, text: str) -> Iterator[JsonObject]:
        if block.kind == "thinking":
            yield self._event_in(block, "reasoning_text.delta", delta=text)
        elif block.kind == "text":
            yield self._event_in(block, "output_text.delta", delta=text, logprobs=[])
        elif not self._address(block).is_custom:  # a custom tool's text is inside JSON, so it is sent whole
            yield self._event_in(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: ReplyBlock) -> Iterator[JsonObject]:
        if block.kind == "thinking":
            yield self._event_in(block, "reasoning_text.done", text=block.text)
        elif block.kind == "text":
            yield self._event_in(block, "output_text.done", text=block.text, logprobs=[])
        elif self._address(block).is_custom:
            yield self._event_in(block, "custom_tool_call_input.delta", delta=_custom_input(block))
            yield self._event_in(block, "custom_tool_call_input.done", input=_custom_input(block))
        else:
            name = self._address(block).name
            yield self._event_in(block, "function_call_arguments.done", name=name, arguments=block.text)
        if block.kind != "call":
            yield self._event_in(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._closed_item(block))

    def closing(self) -> Iterator[JsonObject]:
        response = self.finished()
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> JsonObject:
        return self._event("in_progress", response=self._in_progress)

    def failure(self, refusal: Refusal) -> JsonObject:
        error = {"code": "server_error" if refusal.status >= 500 else "invalid_prompt", "message": str(refusal)}
        return self._event("failed", response=self._in_progress | {"status": "failed", "error": error})

    def finished(self) -> JsonObject:
        response = self._in_progress | {"output": list(map(self._closed_item, self.blocks)), "usage": self._usage()}
        if self.request.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        self._keep(f"resp_{self.key}", json.dumps(response))
        return response

    def _event(self, event_type: str, **fields: Any) -> JsonObject:
        return {"type": f"response.{event_type}", "sequence_number": next(self._sequence_numbers), **fields}

    def _event_in(self, block: ReplyBlock, event_type: str, **fields: Any) -> JsonObject:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(event_type, item_id=self._item_id(block), output_index=block.index, **fields)

    def _item_id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.key}_{block.index}"

    def _address(self, block: ReplyBlock) -> ToolAddress:
        return self._addresses.get(block.name) or ToolAddress(block.name)

    def _closed_item(self, block: ReplyBlock) -> JsonObject:
        return self._item(block, "incomplete" if block.is_broken else "completed")

    def _item(self, block: ReplyBlock, status: str) -> JsonObject:
        item: JsonObject = {"id": self._item_id(block), "status": status}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}

        address = self._address(block)
        item |= {"call_id": f"call_{self.key}{block.index}", "name": address.name}
        if address.namespace is not None:
            item["namespace"] = address.namespace
        if address.is_custom:
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _usage(self) -> JsonObject:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }


def _part(block: ReplyBlock) -> JsonObject:
    if block.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(block: ReplyBlock) -> str:
    """The text for a custom tool. Its function is strict, so a whole call has that argument."""
    if block.is_broken or not block.pieces:
        return ""
    text: str = json.loads(block.text)[CUSTOM_ARGUMENT]
    return text
