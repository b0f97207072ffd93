"""A checkpoint's tokenizer, with its special tokens and chat template."""

import bisect
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from litcache.errors import LitCacheError, first_line, is_integer
from litcache.files import read_json_object, read_text

TOKENIZER_FILE = "tokenizer.json"

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Unicode reserves these two for a program's internal use. They enclose the number of a special token's text.
_ESCAPED = re.compile("\ufdd0(\\d+)\ufdd1")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / TOKENIZER_FILE
        try:
            self.core = tokenizers.Tokenizer.from_str(read_text(path))
        except LitCacheError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise LitCacheError(f"{path} is damaged ({first_line(error)}). Download it again.") from error
        self.core.no_truncation()
        self.core.no_padding()
        settings = read_json_object(folder / "tokenizer_config.json", optional=True)
        given = read_json_object(folder / "special_tokens_map.json", optional=True) | {
            k: v for k, v in settings.items() if v
        }
        contents = {name: _content(given.get(name)) for name in _NAMED_TOKENS}
        self.named_tokens = {name: content for name, content in contents.items() if isinstance(content, str)}
        self.bos_id, self.eos_id = (
            self.core.token_to_id(self.named_tokens.get(name, "")) for name in _NAMED_TOKENS[:2]
        )
        self._adds_bos = settings.get("add_bos_token") is True
        self.special_tokens = {
            i: token.content for i, token in self.core.get_added_tokens_decoder().items() if token.special
        }
        self.chat_template = _read_template(folder, settings)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in the text count as such. `add_special_tokens` adds those that begin a model's input."""
        return self.encode_marked(text, add_special_tokens)[0]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """An id that the tokenizer does not have gives no text."""
        ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        if not all(map(is_integer, ids)):
            raise LitCacheError("decode takes a flat list of token ids.")
        text: str = self.core.decode([i for i in ids if 0 <= i < 2**32], skip_special_tokens)
        return text

    def set_bare_template(self, template: str) -> None:
        """One that is only a format, and leaves the first token to the tokenizer."""
        begins = template and self.encode("")[:1] == [self.bos_id]
        self.chat_template = ("{{ bos_token }}" if begins else "") + template

    def is_silent(self, token_id: int) -> bool:
        return token_id in self.special_tokens or self.core.id_to_token(token_id) is None

    def is_byte(self, token_id: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self.core.id_to_token(token_id) or "") is not None

    def escape(self, text: str) -> str:
        """Hides the special tokens in a message, so that `encode_escaped` spells them out as the text they are."""
        return self._special_texts.sub(lambda match: f"\ufdd0{self._escapes.index(match[0])}\ufdd1", text)

    def encode_marked(
        self, text: str, add_special_tokens: bool, marks: Sequence[int] = ()
    ) -> tuple[list[int], list[int]]:
        """The ids, and for each mark, an offset into the text, how many of them end by then."""
        encoding = self._encoding(text, add_special_tokens)
        ids: list[int] = encoding.ids
        first = self.bos_id if add_special_tokens and self._adds_bos else None
        added = [] if first is None or ids[:1] == [first] else [first]
        ends = [end for _, end in encoding.offsets] if marks else []
        return added + ids, [len(added) + bisect.bisect_right(ends, mark) for mark in marks]

    def encode_escaped(self, text: str, marks: Sequence[int]) -> tuple[list[int], list[int]]:
        if not _ESCAPED.search(text):
            return self.encode_marked(text, False, marks)
        encoding = self._encoding(text, False)
        ids: list[int] = []
        between: list[int] = []  # the ids since the last true special token
        lengths: dict[int, int] = {}
        start = 0
        for token, (begin, end) in [*zip(encoding.ids, encoding.offsets, strict=True), (None, (len(text), 0))]:
            if token is not None and not (
                token in self.special_tokens and self.special_tokens[token] in text[begin:end]
            ):
                between.append(token)
                continue
            for mark in {mark for mark in marks if mark <= begin} - lengths.keys():
                lengths[mark] = len(ids) + len(self._spell(text[start:mark]))
            ids += self._spell(text[start:begin]) if _ESCAPED.search(text, start, begin) else between
            ids += [] if token is None else [token]
            between, start = [], end
        return ids, [lengths[mark] for mark in marks]

    def _spell(self, escaped: str) -> list[int]:
        plain = _ESCAPED.sub(lambda match: self._escapes[int(match[1])], escaped)
        ids: list[int] = self._spelling.encode(plain, add_special_tokens=False).ids
        return ids

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        if not isinstance(text, str):
            raise LitCacheError(f"Only text can be encoded, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LitCacheError(
                f"The text is not valid Unicode at character {error.start}. Supply it as UTF-8."
            ) from error
        return self.core.encode(text, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _escapes(self) -> list[str]:
        return [*sorted(self.special_tokens.values(), key=len, reverse=True), "\ufdd0"]

    @functools.cached_property
    def _special_texts(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._escapes)))

    @functools.cached_property
    def _spelling(self) -> Any:
        copy = tokenizers.Tokenizer.from_str(self.core.to_str())
        copy.encode_special_tokens = True
        return copy


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template") or read_json_object(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default", template)
    if not isinstance(template, str | None):
        raise LitCacheError(f"The chat_template in {folder} is not text, and none is named 'default'. Repair it.")
    return template
