"""From a prompt as the user gave it to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from litcache.errors import LitCacheError
from litcache.files import plain_data
from litcache.text.messages import Message, read_messages
from litcache.text.template import render
from litcache.text.tokenizer import Tokenizer


class Question(str):
    """A document and then a question: one text, which remembers where the part worth keeping ends."""

    document: str

    def __new__(cls, document: str, question: str) -> "Question":
        text = super().__new__(cls, f"{document.rstrip()}\n\n{question}")
        text.document = document.rstrip()
        return text

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.document, self[len(self.document) + 2 :]


class Encoded(NamedTuple):
    ids: list[int]
    boundaries: Sequence[int] = ()  # the lengths at which its messages and documents end
    continued: bool = False  # whether the reply carries the same text on, rather than starting a message


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Message],
    sys_prompt: str | None,
    raw: bool,
    template_kwargs: Mapping[str, Any] | None,
) -> Encoded:
    if isinstance(prompt, str):
        if not prompt:
            raise LitCacheError("The prompt is empty. Give some text.")
        if raw or not tokenizer.chat_template:
            if sys_prompt is not None or template_kwargs:
                cause = "raw skips the chat template" if raw else "this model has no chat template"
                raise LitCacheError(
                    f"sys_prompt and template_kwargs cannot be used, because {cause}. Put it in the prompt."
                )
            return Encoded(
                *tokenizer.encode_marked(prompt, True, [len(prompt.document)] if isinstance(prompt, Question) else []),
                True,
            )
        prompt = [{"role": "user", "content": prompt}]
    elif raw:
        raise LitCacheError("raw is for a string; a conversation needs the chat template. Leave raw out.")
    if not tokenizer.chat_template:
        raise LitCacheError("This model has no chat template, so it cannot take a conversation. Give it a string.")
    messages = checked_messages(prompt, tokenizer)
    if sys_prompt is not None:
        if messages[0]["role"] == "system":
            raise LitCacheError("The conversation has a system message, and sys_prompt gives another. Leave one out.")
        prompt = [{"role": "system", "content": sys_prompt}, *prompt]
        messages = checked_messages(prompt[:1], tokenizer) + messages
    text = render_messages(tokenizer, messages, template_kwargs or {})

    marks, position = [], 0
    for given, message in zip(prompt, messages, strict=True):
        content = (message.get("content") or "").strip()
        if content and (start := text.find(content, position)) >= 0:  # a template may drop or rewrite a message
            position = start + len(content)
            document = [given["content"].document.strip()] if isinstance(given.get("content"), Question) else []
            marks += [*(start + len(tokenizer.escape(part)) for part in document), position]
    return Encoded(*tokenizer.encode_escaped(text, marks))


def checked_messages(conversation: Sequence[Message], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """The messages in the common form, with the text of special tokens escaped."""
    messages = read_messages(conversation, template=tokenizer.chat_template or "")
    return [_escaped(message, tokenizer) for message in messages]


def render_messages(tokenizer: Tokenizer, messages: list[dict[str, Any]], extras: Mapping[str, Any]) -> str:
    variables = {"add_generation_prompt": True, "tools": None, "documents": None, **tokenizer.named_tokens}
    variables |= plain_data(extras, "template_kwargs") | {"messages": messages}
    variables |= {name: _escaped(variables[name], tokenizer) for name in ("tools", "documents")}
    return render(tokenizer.chat_template or "", variables)


def _escaped(value: Any, tokenizer: Tokenizer) -> Any:
    if isinstance(value, dict):
        return {tokenizer.escape(key): _escaped(item, tokenizer) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item, tokenizer) for item in value]
    return tokenizer.escape(value) if isinstance(value, str) else value
