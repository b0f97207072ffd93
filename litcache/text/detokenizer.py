"""Incremental detokenising: a reply's text, one token at a time, up to a stop string."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from litcache.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8

_Text = TypeVar("_Text", str, bytearray)


def first_stop(text: str, stops: Collection[str]) -> str | None:
    """Returns the stop string that begins first in the text, or None if the text holds none."""
    if not stops:
        return None
    return min((stop for stop in stops if stop in text), key=text.index, default=None)


def possible_start(text: _Text, strings: Collection[_Text]) -> int:
    """Returns the first place where one of the strings may be beginning as the text ends, or else the text's length."""
    if not strings:
        return len(text)
    longest = max(map(len, strings))
    for start in range(max(0, len(text) - longest), len(text)):
        if any(string.startswith(text[start:]) for string in strings):
            return start
    return len(text)


class Detokenizer:
    """Turns tokens into text, which it releases once it is final: whole characters that cannot begin a stop string.

    Special tokens are left out of the text, though a stop string sees any that it holds whole.

    Args:
        context: The ids that the reply carries on.
        marks: A character for each token that a parser must know by its id.

    Attributes:
        marked: What the last `push` has released, with the marks in place of their tokens.
        stop_string: The stop string that has ended the text, if any has.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        context: Sequence[int] = (),
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self.marked = ""
        self.stop_string: str | None = None
        self._stop = stop
        self._tokenizer = tokenizer
        self._marks = marks or {}

        # A token's text depends on whether one came before it, so each is decoded behind those already settled.
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if not tokenizer.is_silent(token)]
        while self._window and tokenizer.is_byte(self._window[0]):
            del self._window[0]
        self._settled = len(self._window)

        self._held = ""  # settled text that may be the start of a stop string
        # These are places in the text, counted from the start of what is held.
        self._hidden: set[int] = set()  # the characters that only stop strings see
        self._replaced: set[int] = set()  # the characters for which a mark stands
        self._marks_before: dict[int, str] = {}  # the marks that stand before a character

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int | None, last: bool) -> str:
        """The text that has become final. After the `last` token or a stop string, nothing is held back."""
        if token is not None:
            self._append(token)
        new = self._unsettled_text()
        text = self._held + new

        self.stop_string = first_stop(text, self._stop)
        if self.stop_string is not None:
            return self._release(text, text.index(self.stop_string))
        if last:
            return self._release(text, len(text))

        may_change = not new or new.endswith("\ufffd") or self._tokenizer.is_byte(self._window[-1])
        if may_change:
            return self._release(self._held, 0)  # no text, but perhaps a mark
        del self._window[: self._settled]
        self._settled = len(self._window)
        return self._release(text, possible_start(text, self._stop))

    def _append(self, token: int) -> None:
        """Adds a token to the window, and notes which characters of its text are hidden or stand for a mark."""
        special = self._tokenizer.special_tokens.get(token)
        mark = self._marks.get(token)
        if special is None and mark is None:
            if self._tokenizer.is_known(token):
                self._window.append(token)
            return
        begin = len(self._held + self._unsettled_text())
        if special is None or any(special in stop for stop in self._stop):
            self._window.append(token)
        end = len(self._held + self._unsettled_text())
        if special is not None:
            self._hidden.update(range(begin, end))
        if mark is not None:
            self._replaced.update(range(begin, end))
            self._marks_before[end] = self._marks_before.get(end, "") + mark

    def _unsettled_text(self) -> str:
        decode = self._tokenizer.core.decode  # the window has only known ids, and checking them again is slow
        settled = decode(self._window[: self._settled], False)
        text: str = decode(self._window, False)
        return text[len(settled) :]

    def _release(self, text: str, end: int) -> str:
        """Returns what is shown of the text up to `end`, and sets `marked`. The rest of the text is held."""
        self._held = text[end:]
        if not self._hidden and not self._marks_before:
            self.marked = text[:end]
            return self.marked
        shown = {index: character for index, character in enumerate(text[:end]) if index not in self._hidden}
        unmarked = {index: character for index, character in shown.items() if index not in self._replaced}
        self.marked = "".join(self._marks_before.get(index, "") + unmarked.get(index, "") for index in range(end + 1))
        self._hidden = {index - end for index in self._hidden if index >= end}
        self._replaced = {index - end for index in self._replaced if index >= end}
        self._marks_before = {index - end: marks for index, marks in self._marks_before.items() if index > end}
        return "".join(shown.values())
