"""A checkpoint's tokenizer, with its special tokens and chat templates."""

import re
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from litcache.errors import LitCacheError, check_choice, first_line, is_integer
from litcache.files import read_json_object, read_text
from litcache.text import tokenizer_config
from litcache.text.escaping import Escaper
from litcache.text.tokenizer_config import DEFAULT_TEMPLATE
from litcache.text.windows import token_windows

TOKENIZER_FILE = "tokenizer.json"

_TOOL_TEMPLATE = "tool_use"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenizerParts(NamedTuple):
    """What a `Tokenizer` is made of, wherever it was stored."""

    core: Any  # a tokenizer of the library, with all its added tokens
    named_tokens: dict[str, str]  # such as eos_token
    end_token: str
    templates: dict[str, str]
    adds_bos: bool = False  # whether a text begins with bos_token, even if the core does not add it
    response_template: Any = None  # how replies are to be parsed, in transformers' notation


class Tokenizer:
    """Turns text into token ids and back. `encode`, `decode` and these attributes are public.

    Attributes:
        chat_template: The Jinja source of the default chat template; None if there is none.
        bos_id: The token that begins a text, if there is one.
        eos_id: The token that ends a text, if there is one.
        end_ids: All tokens that end a reply: `eos_id`, and those that the checkpoint's configs name.
    """

    def __init__(self, source: Path | TokenizerParts) -> None:
        parts = source if isinstance(source, TokenizerParts) else _read_parts(source)
        self.core = parts.core
        self.named_tokens = parts.named_tokens
        added = self.core.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_tokens: dict[int, str] = {i: token.content for i, token in added.items() if token.special}
        self.eos_id: int | None = self.core.token_to_id(parts.end_token)
        self.bos_id: int | None = self.core.token_to_id(self.named_tokens.get("bos_token", ""))
        self.end_ids: frozenset[int] = frozenset() if self.eos_id is None else frozenset({self.eos_id})
        self._adds_bos = parts.adds_bos
        self._escaper = Escaper(self.core, self.special_tokens)

        self.response_template = parts.response_template
        self.other_templates = dict(parts.templates)
        self.chat_template = self.other_templates.pop(DEFAULT_TEMPLATE, None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text. Special tokens in it count as such.

        `add_special_tokens` adds those that the tokenizer puts around a model's input, such as the first token.
        """
        ids, _ = self.encode_marked(text, add_special_tokens)
        return ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of token ids. An id that the tokenizer does not have gives no text."""
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = list(ids) if isinstance(ids, Iterable) else [ids]
        if not all(map(is_integer, ids)):
            raise LitCacheError("decode takes a flat list of token ids.")
        text: str = self.core.decode([i for i in ids if 0 <= i < 2**32], skip_special_tokens)
        return text

    def encode_array(
        self, text: str, add_special_tokens: bool = True, progress: Callable[[int], object] | None = None
    ) -> np.ndarray:
        """The ids of `encode` as int32, for a text of any length, in little more memory than they take.

        `progress` is called now and then with the number of characters read since its last call, as tqdm's `update` is.
        """
        ids = array("i")
        position = 0
        for window in token_windows(self.core, _checked_text(text)):
            ids.extend(window.ids)
            if progress is not None:
                progress(window.stop - position)
            position = window.stop
        if add_special_tokens:
            before, after = self._frame(ids[:1].tolist())
            ids[:0] = array("i", before)
            ids.extend(after)
        return np.frombuffer(ids, np.intc)

    def encode_marked(
        self, text: str, add_special_tokens: bool, marks: Sequence[int] = (), limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Returns the ids, and for each mark how many tokens end at or before it. A mark is an offset into the text.

        A text with far more than `limit` tokens raises TooManyTokensError, without being read to its end.
        """
        ids, lengths = _encode(self.core, _checked_text(text), marks, limit)
        if not add_special_tokens:
            return ids, lengths
        before, after = self._frame(ids[:1])
        return before + ids + after, [len(before) + length for length in lengths]

    def escape(self, text: str) -> str:
        """Hides the special tokens in a message, so that `encode_escaped` spells them out as the text they are."""
        return self._escaper.escape(text)

    def has_escapes(self, text: str) -> bool:
        """Whether `escape` has hidden anything in the text."""
        return self._escaper.has_escapes(text)

    def encode_escaped(self, text: str, marks: Sequence[int], limit: int | None = None) -> tuple[list[int], list[int]]:
        """As `encode_marked`, for what a chat template made of escaped messages."""
        if not self._escaper.has_escapes(text):
            return _encode(self.core, text, marks, limit)
        speller = self._escaper.speller
        text, marks = self._escaper.for_speller(text, marks)
        ids, lengths = _encode(speller.core, text, marks, limit)
        return [speller.true_ids.get(i, i) for i in ids], lengths

    def template_for(self, variables: Mapping[str, Any]) -> str:
        """The source of the template to render with these variables. It is empty if the model has none.

        The variable `chat_template` may name one. Otherwise it is the default, unless there are tools and a template
        for those.
        """
        if not self.chat_template:
            return ""
        templates = {DEFAULT_TEMPLATE: self.chat_template, **self.other_templates}
        name = variables.get("chat_template")
        if name is None:
            for_tools = variables.get("tools") is not None and _TOOL_TEMPLATE in templates
            name = _TOOL_TEMPLATE if for_tools else DEFAULT_TEMPLATE
        check_choice("chat_template", name, templates)
        return templates[name]

    def set_bare_template(self, template: str) -> None:
        """Replaces all templates by one that writes no first token. That is added if the tokenizer would add it."""
        begins_with_bos = template and self.encode("")[:1] == [self.bos_id]
        self.chat_template = "{{ bos_token }}" + template if begins_with_bos else template
        self.other_templates = {}

    def is_known(self, token_id: int) -> bool:
        """Whether the id has a token. A model's vocabulary may be padded with ids that stand for nothing."""
        return self.core.id_to_token(token_id) is not None

    def is_silent(self, token_id: int) -> bool:
        """Whether the token adds nothing to a reply's text."""
        return token_id in self.special_tokens or not self.is_known(token_id)

    def is_byte(self, token_id: int) -> bool:
        """Whether it is one of SentencePiece's fallback tokens, a run of which is decoded as a whole."""
        return _BYTE_TOKEN.fullmatch(self.core.id_to_token(token_id) or "") is not None

    def _frame(self, first_ids: list[int]) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text which starts with these ids."""
        # The sample is a special token, since every tokenizer can encode that.
        sample = self.core.encode(next(iter(self.special_tokens.values()), "a"))
        own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        before = sample.ids[: own[0]] if own else sample.ids
        after = sample.ids[own[-1] + 1 :] if own else []
        if self._adds_bos and self.bos_id is not None and (before or first_ids)[:1] != [self.bos_id]:
            before = [self.bos_id, *before]
        return before, after


def _read_parts(folder: Path) -> TokenizerParts:
    core = _read_core(folder / TOKENIZER_FILE)
    settings = read_json_object(folder / tokenizer_config.SETTINGS_FILE, optional=True)
    named_tokens = tokenizer_config.add_declared_tokens(core, folder, settings)
    end_token = named_tokens.get("eos_token") or tokenizer_config.older_end_token(folder)
    templates = tokenizer_config.read_templates(folder, settings)
    adds_bos = settings.get("add_bos_token") is True
    return TokenizerParts(core, named_tokens, end_token, templates, adds_bos, settings.get("response_template"))


def _read_core(path: Path) -> Any:
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise LitCacheError(f"{path} is damaged ({first_line(error)}). Download it again.") from error
    core.no_truncation()
    core.no_padding()
    return core


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise LitCacheError(f"Only text can be encoded, not {type(text).__name__}.")
    return text


def _encode(core: Any, text: str, marks: Sequence[int], limit: int | None) -> tuple[list[int], list[int]]:
    """`Tokenizer.encode_marked`, without the special tokens around the text."""
    ids: list[int] = []
    lengths: dict[int, int] = {}
    waiting = sorted(set(marks), reverse=True)
    for window in token_windows(core, text, limit):
        while waiting and (index := window.index_after(waiting[-1])) < window.last:
            lengths[waiting.pop()] = len(ids) + index - window.first
        ids += window.ids
    return ids, [lengths.get(mark, len(ids)) for mark in marks]
