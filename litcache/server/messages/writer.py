"""The response of /v1/messages."""

import json
from collections.abc import Collection, Iterator

from litcache.generate.job import Job
from litcache.server.refusals import Refusal
from litcache.server.writers import BlockWriter, JsonObject, Omission, ReplyBlock

_SIGNATURE = "unsigned"  # it is never checked, but some clients send no thinking back without one

# For each kind of block, the type of its deltas and the field that has their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Writes a message, or the events that build one."""

    def __init__(self, model_name: str, job: Job, omissions: Collection[Omission]) -> None:
        super().__init__(model_name, job, omissions)
        self._max_tokens = job.options.max_new_tokens

    def opening(self) -> Iterator[JsonObject]:
        usage = {"input_tokens": self.usage.prompt, "output_tokens": 0}  # how many are cached is told at the end
        yield {"type": "message_start", "message": self._empty_message() | {"usage": usage}}

    def opened(self, block: ReplyBlock) -> Iterator[JsonObject]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def grown(self, block: ReplyBlock, text: str) -> Iterator[JsonObject]:
        delta_type, field = _DELTAS[block.kind]
        yield _block_delta(block, {"type": delta_type, field: text})

    def closed(self, block: ReplyBlock) -> Iterator[JsonObject]:
        if block.kind == "thinking":
            yield _block_delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[JsonObject]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> JsonObject:
        return {"type": "ping"}

    def failure(self, refusal: Refusal) -> JsonObject:
        return refusal.for_anthropic

    def finished(self) -> JsonObject:
        content = [self._content(block) for block in self.blocks]
        return self._empty_message() | self._ending() | {"content": content, "usage": self._usage()}

    def _empty_message(self) -> JsonObject:
        head = {"id": f"msg_{self.key}", "type": "message", "role": "assistant", "model": self.model_name}
        return {**head, "content": [], "stop_reason": None, "stop_sequence": None}

    def _content(self, block: ReplyBlock) -> JsonObject:
        """A block that is whole, or that has only just opened."""
        if block.kind == "thinking":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": f"toolu_{self.key}{block.index}", "name": block.name, "input": arguments}

    def _ending(self) -> JsonObject:
        if self.request.finish_reason == "length":
            reason = "max_tokens" if self.usage.new >= self._max_tokens else "model_context_window_exceeded"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        elif self.request.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.request.stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> JsonObject:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # unlike OpenAI's, it leaves out those that were cached
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.new,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _block_delta(block: ReplyBlock, delta: JsonObject) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
