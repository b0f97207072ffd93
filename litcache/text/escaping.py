"""Keeps the text of a special token as text, when a message quotes it.

1. Before a template sees a message, the text of each special token in it is escaped.
2. Any special token in what the template gives is therefore the template's own. Each is replaced by a stand-in.
3. The escapes are undone, and a copy of the tokenizer that knows only the stand-ins as tokens reads it all in one pass.

So the text around a quotation gets the ids that it would get anyway.
"""

import bisect
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

# Unicode reserves these two for a program's internal use. They enclose the number of an escaped text.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
# A template that writes a message as ASCII JSON, or as Python shows a dict, spells the two out.
_SPELLED_OPEN = "\\ufdd0"
_ESCAPE = re.compile(rf"{_OPEN}(\d+){_CLOSE}|\\ufdd0(\d+)\\ufdd1")


class Speller(NamedTuple):
    """A tokenizer that spells special tokens out, and has a stand-in token for each."""

    core: Any
    stand_ins: dict[str, str]  # by the special token's text
    true_ids: dict[int, int]  # by the stand-in's id


class Escaper:
    """Escapes the special tokens of one tokenizer, and undoes that."""

    def __init__(self, core: Any, special_tokens: Mapping[int, str]) -> None:
        self._core = core
        self._texts = [*sorted(special_tokens.values(), key=len, reverse=True), _OPEN, _SPELLED_OPEN]
        self._escapes = {text: f"{_OPEN}{number}{_CLOSE}" for number, text in enumerate(self._texts)}
        self._by_number = {str(number): text for number, text in enumerate(self._texts)}
        self._initials = {text[0] for text in self._texts}

    def escape(self, text: str) -> str:
        if not any(initial in text for initial in self._initials):  # much faster than the pattern
            return text
        return self._special_text.sub(lambda match: self._escapes[match[0]], text)

    def has_escapes(self, text: str) -> bool:
        return _OPEN in text or _SPELLED_OPEN in text

    def for_speller(self, text: str, marks: Sequence[int]) -> tuple[str, list[int]]:
        """The text as `speller` must read it, and where the marks, which are offsets into it, have moved to."""
        stand_ins = self.speller.stand_ins
        ends = [0]  # of each replaced part, in the given text
        shifts = [0]  # how far the text after it has moved

        def substitute(match: re.Match[str]) -> str:
            number = match[1] or match[2]
            replacement = self._by_number.get(number, match[0]) if number else stand_ins.get(match[0], match[0])
            ends.append(match.end())
            shifts.append(shifts[-1] + len(replacement) - len(match[0]))
            return replacement

        rewritten = self._escape_or_special_text.sub(substitute, text)
        return rewritten, [mark + shifts[bisect.bisect_right(ends, mark) - 1] for mark in marks]

    @functools.cached_property
    def speller(self) -> Speller:
        core = tokenizers.Tokenizer.from_str(self._core.to_str())
        core.encode_special_tokens = True
        special = {i: token for i, token in self._core.get_added_tokens_decoder().items() if token.special}
        unique = secrets.token_hex(8)  # so that no message holds a stand-in
        stand_ins = {token.content: f"{_OPEN}{unique}{i}{_CLOSE}" for i, token in special.items()}
        core.add_tokens([_stand_in(stand_ins[token.content], token) for token in special.values()])
        true_ids: dict[Any, int] = {core.token_to_id(stand_ins[token.content]): i for i, token in special.items()}
        return Speller(core, stand_ins, true_ids)

    @functools.cached_property
    def _special_text(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._texts)))

    @functools.cached_property
    def _escape_or_special_text(self) -> re.Pattern[str]:
        return re.compile(f"{_ESCAPE.pattern}|{self._special_text.pattern}")


def _stand_in(text: str, special: Any) -> Any:
    return tokenizers.AddedToken(text, lstrip=special.lstrip, rstrip=special.rstrip, normalized=False)
