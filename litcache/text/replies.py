"""Which tokens of a rendered conversation are the assistant's."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from litcache.errors import LitCacheError
from litcache.text.messages import Message
from litcache.text.prompts import checked_messages, render_messages
from litcache.text.tokenizer import Tokenizer

# Two more of Unicode's noncharacters. They enclose the number of a message, at the end of its content.
_MARK = re.compile("\ufdd2(\\d+)\ufdd3")


def encode_replies(
    tokenizer: Tokenizer, conversation: Sequence[Message], extras: Mapping[str, Any], stop_ids: Collection[int]
) -> tuple[list[int], list[range]]:
    """The ids of the whole conversation, and those of each reply with the token that ends its turn.

    A template may rewrite earlier turns, so a shorter rendering is no prefix of the whole. But what it puts between
    the last message and a new reply is the same as in the whole, up to where that reply begins.
    """
    messages = checked_messages(conversation, tokenizer)
    marked = [_with_mark(message, number) for number, message in enumerate(messages)]
    extras = {**extras, "add_generation_prompt": False}
    text, ends = _without_marks(render_messages(tokenizer, marked, extras))
    if text != render_messages(tokenizer, messages, extras):
        raise LitCacheError("The chat template changes how a message ends, so its reply cannot be found. Use raw.")
    marks: list[int] = []
    for number, message in enumerate(messages):
        wanted = message["role"] == "assistant" and message.get("weight") != 0  # OpenAI's mark for a bad example
        if not wanted or not number or not (number in ends or message.get("tool_calls")):
            continue
        asking = render_messages(tokenizer, marked[:number], extras | {"add_generation_prompt": True})
        prompt, prompt_ends = _without_marks(asking)
        last = max(prompt_ends.keys() & ends.keys(), default=None)
        there, here = (0, 0) if last is None else (prompt_ends[last], ends[last])
        start = here + len(os.path.commonprefix([prompt[there:], text[here:]]))  # noqa: RUF071  (not of paths)
        end, content = ends.get(number, start), (message.get("content") or "").strip()
        start = min(start, end - len(content) if text.endswith(content, 0, end) else end)
        marks += [start, end, min((later for later in ends.values() if later > end), default=len(text))]
    ids, lengths = tokenizer.encode_escaped(text, marks)
    replies = []
    for start, end, limit in zip(lengths[::3], lengths[1::3], lengths[2::3], strict=True):
        following = range(end, limit)
        closers = [i for i in following if ids[i] in stop_ids] or [
            i for i in following if ids[i] in tokenizer.special_tokens
        ]
        replies.append(range(start, closers[0] + 1 if closers else end))
    return ids, replies


def _with_mark(message: dict[str, Any], number: int) -> dict[str, Any]:
    """Before trailing space, so that a template that trims still can."""
    content = message.get("content") or ""
    body = content.rstrip()
    return message | {"content": f"{body}\ufdd2{number}\ufdd3{content[len(body) :]}"} if body else message


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    first, *rest = _MARK.split(marked)
    pieces, ends, length = [first], {}, len(first)
    for number, piece in zip(rest[::2], rest[1::2], strict=True):
        ends[int(number)] = length
        pieces.append(piece)
        length += len(piece)
    return "".join(pieces), ends
