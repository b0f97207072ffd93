"""Parts of prompts as token ids: the beginning that later ones will share, and what comes before a reply."""

from collections.abc import Mapping, Sequence
from typing import Any

from litcache.caches.history import common_length
from litcache.text.messages import Message
from litcache.text.prompts import Question, encode_prompt, escaped_messages, render_messages
from litcache.text.tokenizer import Tokenizer

_PLACEHOLDER = "A user's text"
_ENDINGS = ("", " A", "\nA", "\n\nA")


def reply_opening(tokenizer: Tokenizer) -> list[int]:
    """What the chat template puts between the end of a user's text and the reply, with no thinking; or a line break."""
    if not tokenizer.chat_template:
        return tokenizer.encode("\n", add_special_tokens=False)
    messages = escaped_messages([{"role": "user", "content": _PLACEHOLDER}], tokenizer)
    rendered = render_messages(tokenizer, messages, {"enable_thinking": False})
    return tokenizer.encode(rendered.rpartition(_PLACEHOLDER)[2], add_special_tokens=False)


def shared_beginning(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Message],
    sys_prompt: str | None,
    raw: bool,
    template_kwargs: Mapping[str, Any] | None,
    max_seq_length: int,
) -> list[int]:
    """The ids that every later prompt begins with, if it carries on from this text or adds to this conversation.

    The last tokens of a text may merge with what follows it, and a template may change its own end, so the prompt is
    encoded with several continuations.
    """
    continued: list[str | Sequence[Message]]
    if isinstance(prompt, str):
        continued = [*(prompt + ending for ending in _ENDINGS), Question(prompt, "A")]
    elif escaped_messages(prompt, tokenizer)[-1]["role"] in ("user", "tool"):
        continued = [prompt, [*prompt, {"role": "assistant", "content": "A"}, {"role": "user", "content": "B"}]]
    else:
        continued = [[*prompt, {"role": "user", "content": text}] for text in ("A", "B")]
    first, *others = [
        encode_prompt(tokenizer, each, sys_prompt, raw, template_kwargs, max_seq_length).ids for each in continued
    ]
    shared = min(common_length(first, other) for other in others)
    return first[: min(shared, len(first) - 1)]  # a prompt always feeds its last token, for the logits
