"""Makes a long conversation fit, by dropping its oldest turns."""

import bisect
import json
from collections.abc import Callable, Sequence

from litcache.errors import PromptTooLongError
from litcache.text.messages import SYSTEM_ROLES, Message
from litcache.text.prompts import Encoded, escaped_messages
from litcache.text.tokenizer import Tokenizer


def encode_truncated(
    tokenizer: Tokenizer,
    conversation: Sequence[Message],
    encode: Callable[[Sequence[Message]], Encoded],
    max_seq_length: int,
    max_new_tokens: int,
) -> tuple[Encoded, int]:
    """Returns a prompt that leaves room for a reply, and how many messages were dropped for that.

    System messages and the last turn always stay. A turn is a user's message and all that follows it, so a call is
    never parted from its result.
    """
    quarter_of_context = max_seq_length // 4
    room_for_reply = max(1, min(max_new_tokens, quarter_of_context))
    longest = max_seq_length - room_for_reply

    def if_it_fits(messages: Sequence[Message]) -> Encoded | None:
        try:
            encoded = encode(messages)
        except PromptTooLongError:
            return None
        return encoded if len(encoded.ids) <= longest else None

    if (whole := if_it_fits(conversation)) is not None:
        return whole, 0
    messages = escaped_messages(conversation, tokenizer)

    def kept(cut: int) -> list[Message]:
        return [each for i, each in enumerate(conversation) if i >= cut or messages[i]["role"] in SYSTEM_ROLES]

    cuts = _cuts(tokenizer, messages, spacing=quarter_of_context)
    # Finds the first cut that leaves a prompt which fits, or else the last.
    first = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: if_it_fits(kept(cut)) is not None)
    rest = kept(cuts[first])
    return encode(rest), len(conversation) - len(rest)


def _cuts(tokenizer: Tokenizer, messages: Sequence[Message], spacing: int) -> list[int]:
    """The indices at which the conversation may be cut: about every `spacing` tokens, and near its end at every turn.

    They are counted from the start, so a growing conversation is cut at the same place for a while, and stays cached.
    """
    spaced = []
    later = [0]  # each turn since the last spaced cut
    tokens = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            later.append(index)
            if tokens >= spacing:
                spaced.append(index)
                later = []
                tokens = 0
        if message["role"] not in SYSTEM_ROLES:
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else ""
            tokens += len(tokenizer.encode_array(message["content"] + calls, add_special_tokens=False))
    return spaced + later
