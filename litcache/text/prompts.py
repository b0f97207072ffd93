"""From a prompt as the user gave it to token ids."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from litcache.caches.history import common_length
from litcache.errors import LitCacheError, OptionError, PromptTooLongError
from litcache.files import plain_data
from litcache.text.calls.fitting import ConversationFitter
from litcache.text.calls.probes import probe
from litcache.text.messages import USUAL_ROLES, Message, read_messages
from litcache.text.template import render
from litcache.text.tokenizer import Tokenizer
from litcache.text.windows import TooManyTokensError

# Each message that the template drops costs a search to the end of the text. After so many, searches go only so far.
_FULL_SEARCHES = 32
_SHORT_SEARCH = 2**14

# This is appended to a message that is to be continued, and the prompt is cut there. So no template can close it.
END_OF_PROMPT = "END_OF_THE_PROMPT"

_PLACEHOLDER = "A user's text"
_ENDINGS = ("", " A", "\nA", "\n\nA")  # the ways in which a later prompt may carry a text on


class Question(str):
    """A document and then a question: one text, which remembers where the part worth keeping ends."""

    document: str

    def __new__(cls, document: str, question: str) -> "Question":
        text = super().__new__(cls, f"{document.rstrip()}\n\n{question}")
        text.document = document.rstrip()
        return text

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.document, self.removeprefix(f"{self.document}\n\n")


class Encoded(NamedTuple):
    """A prompt as token ids."""

    ids: list[int]
    boundaries: Sequence[int] = ()  # the lengths at which its messages and documents end
    continued: bool = False  # whether the reply carries the same text on, rather than starting a message


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Message],
    sys_prompt: str | None,
    raw: bool,
    template_kwargs: Mapping[str, Any] | None,
    max_seq_length: int | None = None,
    reply: str = "",
    *,
    tools: Sequence[dict[str, Any]] = (),
    continues: bool = False,
) -> Encoded:
    """Renders and tokenises a prompt. One far longer than `max_seq_length` is refused before all of it is read.

    Args:
        reply: Text that follows the prompt, and is tokenised together with it.
        tools: Their definitions, in OpenAI's form.
        continues: Whether the prompt ends inside the last message, for the model to carry that on.
    """
    if prompt == "":
        raise LitCacheError("The prompt is empty. Give some text.")
    try:
        if raw or not tokenizer.chat_template:
            text = _plain_text(prompt, sys_prompt, template_kwargs, raw=raw)
            marks = [len(text.document)] if isinstance(text, Question) else []
            ids, boundaries = tokenizer.encode_marked(text + reply, True, marks, max_seq_length)
            return Encoded(ids, boundaries, continued=True)
        conversation = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text, marks = _render_conversation(tokenizer, conversation, sys_prompt, template_kwargs or {}, tools, continues)
        ids, boundaries = tokenizer.encode_escaped(text + tokenizer.escape(reply), marks, max_seq_length)
        return Encoded(ids, boundaries, continued=continues)
    except TooManyTokensError as error:
        raise PromptTooLongError(
            f"The prompt has about {error.estimate} tokens, which leaves no room for a reply in a context of "
            f"{max_seq_length} (max_seq_length). Shorten it."
        ) from None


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


def escaped_messages(conversation: Sequence[Message], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The messages in the common form, with the text of special tokens escaped."""
    messages = read_messages(conversation, template=tokenizer.chat_template or "")
    return [_escaped(message, tokenizer) for message in messages]


def render_messages(tokenizer: Tokenizer, messages: list[dict[str, Any]], extras: Mapping[str, Any]) -> str:
    """What the chat template makes of `escaped_messages`. `extras` are its other variables."""
    return _render(tokenizer, tokenizer.template_for(extras), messages, extras)


def _render(
    tokenizer: Tokenizer,
    template: str,
    messages: list[dict[str, Any]],
    extras: Mapping[str, Any],
    escaped_tools: list[dict[str, Any]] | None = None,
) -> str:
    """Gives the template all its variables. `escaped_tools` take the place of any tools among the `extras`."""
    variables: dict[str, Any] = {
        "add_generation_prompt": True,
        "tools": None,
        "documents": None,
        **tokenizer.named_tokens,
    }
    variables |= plain_data(extras, "template_kwargs")
    for name in ("tools", "documents"):
        variables[name] = _escaped(variables[name], tokenizer)
    if escaped_tools is not None:
        variables["tools"] = escaped_tools
    variables["messages"] = [probe(template).reshaped(message) for message in messages]
    return render(template, variables)


def _plain_text(
    prompt: str | Sequence[Message], sys_prompt: str | None, template_kwargs: Mapping[str, Any] | None, *, raw: bool
) -> str:
    """Returns a prompt that goes through no chat template, and refuses whatever would need one."""
    if not isinstance(prompt, str):
        if raw:
            raise LitCacheError("raw is for a string; a conversation needs the chat template. Leave raw out.")
        raise LitCacheError("This model has no chat template, so it cannot take a conversation. Give it a string.")
    if sys_prompt is not None or template_kwargs:
        cause = "raw skips the chat template" if raw else "this model has no chat template"
        raise LitCacheError(f"sys_prompt and template_kwargs cannot be used, because {cause}. Put it in the prompt.")
    return prompt


def _render_conversation(
    tokenizer: Tokenizer,
    conversation: Sequence[Message],
    sys_prompt: str | None,
    extras: Mapping[str, Any],
    tools: Sequence[dict[str, Any]],
    continues: bool,
) -> tuple[str, list[int]]:
    """Returns the rendered text, still escaped, and the offsets in it at which whole messages end."""
    messages = escaped_messages(conversation, tokenizer)
    if sys_prompt is not None:
        if messages[0]["role"] == "system":
            raise LitCacheError("The conversation has a system message, and sys_prompt gives another. Leave one out.")
        system = {"role": "system", "content": sys_prompt}
        conversation = [system, *conversation]
        messages = escaped_messages([system], tokenizer) + messages
    render_fitted = partial(_render_fitted, tokenizer, tools)
    if not continues:
        text = render_fitted(messages, extras)
        return text, _message_ends(tokenizer, text, conversation, messages)

    *earlier, last = messages
    if last["role"] != "assistant" or last.get("tool_calls"):
        problem = "continue_final_message needs a last message that is the assistant's text. Add one, or leave it out."
        raise OptionError(problem, "continue_final_message")
    begun = last | {"content": last["content"] + END_OF_PROMPT}
    rendered = render_fitted([*earlier, begun], {**extras, "add_generation_prompt": False})
    text, found, _ = rendered.rpartition(END_OF_PROMPT)
    if not found:
        problem = "The chat template leaves out the last message, so it cannot be continued."
        raise OptionError(problem, "continue_final_message")
    return text, _message_ends(tokenizer, text, conversation[:-1], earlier)


def _render_fitted(
    tokenizer: Tokenizer, tools: Sequence[dict[str, Any]], messages: list[dict[str, Any]], extras: Mapping[str, Any]
) -> str:
    """As `render_messages`, with whatever the template has no place for rewritten."""
    template = tokenizer.template_for({**extras, "tools": tools} if tools else extras)
    messages, shown_tools = ConversationFitter(tokenizer, template).fit(messages, _escaped(list(tools), tokenizer))
    return _render(tokenizer, template, messages, extras, shown_tools)


def _message_ends(
    tokenizer: Tokenizer, text: str, conversation: Sequence[Message], messages: list[dict[str, Any]]
) -> list[int]:
    """Where in the rendered text each message ends, and the document of each Question."""
    marks = []
    position = 0
    misses = 0
    for given, message in zip(conversation, messages, strict=True):
        content = message["content"].strip()
        if not content:
            continue
        reach = len(text) if misses < _FULL_SEARCHES else position + len(content) + _SHORT_SEARCH
        start = text.find(content, position, reach)
        if start < 0:  # a template may drop or rewrite a message
            misses += 1
            if message["role"] not in USUAL_ROLES:
                warnings.warn(f"The chat template leaves out messages with the role {message['role']!r}.", stacklevel=2)
            continue
        if isinstance(question := given.get("content"), Question):
            marks.append(start + len(tokenizer.escape(question.document.strip())))
        position = start + len(content)
        marks.append(position)
    return marks


def _escaped(value: Any, tokenizer: Tokenizer) -> Any:
    """A copy of plain data, with the special tokens in every string escaped."""
    if isinstance(value, dict):
        return {tokenizer.escape(key): _escaped(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, tokenizer) for item in value]
    return tokenizer.escape(value) if isinstance(value, str) else value
