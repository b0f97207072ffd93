"""The prompt format that a run trains with, which its result then generates with."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from litcache.errors import LitCacheError
from litcache.files import plain_data
from litcache.finetune.options import DataArgs
from litcache.finetune.rows import RowList
from litcache.progress import say
from litcache.text.prompts import render_messages
from litcache.text.tokenizer import Tokenizer

_PLAIN_TEMPLATE = (
    "{% for message in messages %}### {{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ '### Assistant:\n' if add_generation_prompt }}"
)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SET_FOR_EACH_PROMPT = ("messages", "tools", "documents", "add_generation_prompt", "chat_template")


def tokenizer_for_training(given: Tokenizer, rows: RowList, options: DataArgs, untrained: bool) -> Tokenizer:
    """Returns a copy with the chat template to train with. An `untrained` model knows no format of its own.

    Settings become defaults in the template's own text, so whatever loads the result uses them, transformers included.
    """
    tokenizer = copy.copy(given)
    if options.raw or (untrained and not rows.has_conversations):
        tokenizer.set_bare_template("")
    elif rows.has_conversations and not tokenizer.chat_template:
        tokenizer.set_bare_template(_PLAIN_TEMPLATE)
    settings = plain_data(dict(options.template_kwargs or {}), "template_kwargs")
    if not tokenizer.chat_template:
        if settings:
            raise LitCacheError("template_kwargs cannot be used, because there is no chat template. Leave it out.")
        return tokenizer
    if rows.has_conversations and settings.keys().isdisjoint(_THINKING_SWITCHES):
        settings |= _thinking_setting(tokenizer, rows.has_reasoning)
    tokenizer.chat_template = _with_defaults(tokenizer.chat_template, settings)
    tokenizer.other_templates = {
        name: _with_defaults(text, settings) for name, text in tokenizer.other_templates.items()
    }
    return tokenizer


def _thinking_setting(tokenizer: Tokenizer, has_reasoning: bool) -> dict[str, bool]:
    """Where the template has a switch for thinking, a prompt must ask for it only if the rows teach it."""
    question = [{"role": "user", "content": "Hi"}]
    for name in _THINKING_SWITCHES:
        try:
            default = render_messages(tokenizer, question, {})
            switched = render_messages(tokenizer, question, {name: has_reasoning})
        except LitCacheError:  # the template needs more than a question, and the rows will show whether they suit it
            break
        if switched != default:
            cause = "The rows have reasoning" if has_reasoning else "No row has reasoning"
            say(f"{cause}, so {name} is {str(has_reasoning).lower()} in training, and by default in the result.")
            return {name: has_reasoning}
    return {}


def _with_defaults(template: str, settings: Mapping[str, Any]) -> str:
    """Puts a line for each setting before the template, in place of any that an earlier run has put there."""
    for name, value in settings.items():
        if not name.isidentifier() or name in _SET_FOR_EACH_PROMPT:
            raise LitCacheError(f"template_kwargs cannot set {name!r} for a whole run. Leave it out.")
        opening = f"{{% if {name} is not defined %}}{{% set {name} = "
        closing = " %}{% endif %}{# as in finetuning #}\n"
        template = re.sub(f"{re.escape(opening)}.*{re.escape(closing)}", "", template)
        template = opening + repr(value) + closing + template  # Jinja reads Python's form of plain data
    return template
