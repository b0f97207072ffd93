"""The loss mask: which tokens of a rendered conversation are the assistant's, and what the template has left out."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.text.messages import THINKING_TAGS, Message
from litcache.text.prompts import escaped_messages, render_messages
from litcache.text.tokenizer import Tokenizer
from litcache.text.tracing import TracedConversation

_SAMPLE_REPLY = "sample_reply"
_SAMPLE = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": _SAMPLE_REPLY})
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_LONGEST_TAG = 64
_CHARACTERS_PER_TOKEN = 16  # more than most text has
_SPARE_TOKENS = 256  # the last tokens of a text that is cut may differ from those of the whole


class EncodedReplies(NamedTuple):
    """A conversation as token ids, with the ranges of them that are trained on."""

    ids: list[int]
    replies: list[range]  # each with the token that ends its turn, if it has one
    problems: list[str]  # each is worded to follow "3 of 50 rows"
    is_whole: bool = True  # false if the ids stop short, some way past the limit
    is_closed: bool = False  # whether the last reply has a token that ends its turn


class _ReplyPlace(NamedTuple):
    """Where a reply is: first as offsets into the rendered text, and then as indices of tokens."""

    start: int
    end: int  # after all that the message holds
    end_of_turn: int  # after the tags that close its calls, too
    limit: int  # where the next message's text starts


def enough_characters(tokenizer: Tokenizer, text: str, tokens: int) -> int:
    """Returns the length of a beginning of the text that holds its first `tokens` tokens, or else of all of it."""
    wanted = tokens + _SPARE_TOKENS
    length = wanted * _CHARACTERS_PER_TOKEN
    while length < len(text) and len(tokenizer.encode_escaped(text[:length], [])[0]) < wanted:
        length *= 2
    return min(length, len(text))


class ReplyEncoder:
    """Encodes conversations for training, under one tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = frozenset(stop_ids)
        special = tokenizer.special_tokens
        before, after = self._around_a_reply()
        # A turn is ended by the stop tokens that follow a reply, or else by the first special token that follows it.
        special_after = [token for token in after if token in special]
        self._turn_ends = self._stop_ids.intersection(after) or frozenset(special_after[:1])
        ends = self._stop_ids | self._turn_ends
        self._escaped_ends = [tokenizer.escape(text) for i, text in special.items() if i in ends]
        # In a reply, a token that frames turns can only be a quotation. The model may learn to write any other.
        framing = {*before, *after, *self._stop_ids, tokenizer.bos_id}
        self._writable = {
            tokenizer.escape(text): text for i, text in special.items() if i not in framing or text in THINKING_TAGS
        }

    def encode(self, conversation: Sequence[Message], tools: Any, limit: int) -> EncodedReplies:
        """Encodes one conversation. However long that is, little more than its first `limit` tokens is tokenised."""
        messages, problems = self._prepared(conversation)
        traced = TracedConversation(self._tokenizer, messages, tools)
        if not traced.is_reliable:
            return EncodedReplies([], [], ["have a message whose end the chat template changes"])
        problems += [f"have {name} that the chat template drops or changes" for name in traced.dropped()]
        reach = enough_characters(self._tokenizer, traced.text, limit)
        places = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or traced.room(number).start > reach:
                continue
            place = self._place(traced, number, message, problems, is_last=number == len(messages) - 1)
            if place is not None and number > 0 and message.get("weight") != 0:
                places.append(place)

        marks = [offset for place in places for offset in place]
        ids, lengths = self._tokenizer.encode_escaped(traced.text[:reach], marks)
        token_at = dict(zip(marks, lengths, strict=True))
        replies = []
        closer = None
        for place in places:
            tokens = _ReplyPlace(*(token_at[offset] for offset in place))
            closer = self._closing_token(ids, tokens)
            replies.append(range(tokens.start, tokens.end_of_turn if closer is None else closer + 1))
        if ids[:2] == [self._tokenizer.bos_id] * 2:
            problems.append("begin with the first token twice, as the chat template has it")
        is_whole = reach == len(traced.text)
        return EncodedReplies(ids, replies, list(dict.fromkeys(problems)), is_whole, is_closed=closer is not None)

    def _around_a_reply(self) -> tuple[list[int], list[int]]:
        """The ids that the template puts before and after a sample reply; none if it refuses the sample."""
        try:
            text = render_messages(self._tokenizer, list(_SAMPLE), {"add_generation_prompt": False})
        except LitCacheError:
            return [], []
        before, _, after = text.partition(_SAMPLE_REPLY)
        return self._tokenizer.encode(before, False), self._tokenizer.encode(after, False)

    def _prepared(self, conversation: Sequence[Message]) -> tuple[list[dict[str, Any]], list[str]]:
        """Returns the messages as the template is to see them, and the problems that they show by themselves."""
        messages = escaped_messages(conversation, self._tokenizer)
        problems = []
        for message in messages:
            if message["role"] == "assistant":
                message["content"] = self._with_own_tokens(self._without_end_token(message["content"]))
                if "reasoning_content" in message:
                    message["reasoning_content"] = self._with_own_tokens(message["reasoning_content"])
                if message.get("weight", 1) not in (0, 1):
                    problems.append("have a weight other than 0 or 1, which counts as 1")
            if self._tokenizer.has_escapes(repr(message)):
                problems.append("quote a special token, which is spelled out as text, as it would be in a prompt")
        if messages[0]["role"] == "assistant" and messages[0].get("weight") != 0:
            problems.append("begin with a reply, which has no prompt and is not trained on")
        if messages[-1]["role"] != "assistant":
            problems.append("end with a message that has no reply, and so teaches nothing")
        return messages, problems

    def _without_end_token(self, escaped: str) -> str:
        """Removes a token that ends the turn from the end of a reply, since the template will add one."""
        for ending in self._escaped_ends:
            if escaped.rstrip().endswith(ending):
                return escaped.rstrip().removesuffix(ending)
        return escaped

    def _with_own_tokens(self, escaped: str) -> str:
        """Makes each special token that a reply may write, such as one that the user has added, one token again."""
        if self._tokenizer.has_escapes(escaped):
            for escape, text in self._writable.items():
                escaped = escaped.replace(escape, text)
        return escaped

    def _place(
        self, traced: TracedConversation, number: int, message: dict[str, Any], problems: list[str], is_last: bool
    ) -> _ReplyPlace | None:
        """Finds a reply in the text, and adds to `problems`. Returns None if nothing of it is there to train on."""
        room = traced.room(number)
        spans = [span for span in traced.spans(number) if room.start <= span.start and span.stop <= room.stop]
        if len(spans) < len(traced.spans(number)):
            problems.append("have a reply's text that the chat template moves out of its turn, so it is not trained on")
        start, shows_prompt = traced.end_of_prompt(number) if number > 0 else (room.start, True)
        if not shows_prompt:
            # The two may part inside a tag, as <think> and <tool_call> do. All of the tag is then the reply's.
            if tag := _OPEN_TAG.search(traced.text, max(room.start, start - _LONGEST_TAG), start):
                start = tag.start()
            if is_last:
                problems.append("never show the ending that the chat template gives a prompt when generating")
        start = min([start, *(span.start for span in spans)])
        ends = [span.stop for span in spans]
        end_of_turn = 0
        if "tool_calls" in message:
            end_of_calls = traced.end_of_calls(number, start)
            if end_of_calls is None:
                problems.append("have a tool call that the chat template drops or changes")
            else:
                ends.append(end_of_calls)
                end_of_turn = min(traced.end_of_turn(number), room.stop)
        if not ends:
            return None
        return _ReplyPlace(start, max(ends), max(end_of_turn, *ends), room.stop)

    def _closing_token(self, ids: list[int], reply: _ReplyPlace) -> int | None:
        """The index of the token that ends a reply's turn: a stop token, the template's usual one, or a special one."""
        searches = (
            (self._stop_ids, reply.end),
            (self._turn_ends, reply.end),
            (self._tokenizer.special_tokens, reply.end_of_turn),
        )
        for closers, start in searches:
            for index in range(start, reply.limit):
                if ids[index] in closers:
                    return index
        return None
