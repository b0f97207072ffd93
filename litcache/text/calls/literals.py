"""Reads values that are written as in JSON, Python or Gemma's calls, and writes them as JSON while they arrive."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from litcache.files.structured import MAX_NESTING
from litcache.text.calls.cursor import Cursor, MalformedCallError, Reading, Write
from litcache.text.calls.formats import JSON, PYTHON, Bracketed
from litcache.text.calls.marks import TagMarks

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,3999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")  # Python reads no longer integer
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^:=,(){}"'\n\ud800-\udfff]*""")
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_HEX_DIGITS = {"u": 4, "x": 2}
_NO_MARKS = TagMarks({}, "")


def escaped(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _is_number(word: str) -> bool:
    """Whether the word is a number in JSON. One too large for a float is not, since it would become infinity."""
    return bool(_NUMBER.fullmatch(word)) and json.loads(word) not in (math.inf, -math.inf)


def parse_literal(text: str) -> Any:
    """The value of a whole text. It raises MalformedCallError if that is no literal."""
    cursor = Cursor(_NO_MARKS)
    cursor.text = text.strip()
    cursor.has_ended = True
    pieces: list[str] = []
    next(LiteralReader(cursor, JSON).value(pieces.append), None)  # with all of the text, it never waits
    if cursor.position < len(cursor.text):
        raise MalformedCallError
    return json.loads("".join(pieces))


class LiteralReader:
    """Reads the values of one syntax. Every syntax also takes JSON's and Python's."""

    def __init__(self, cursor: Cursor, syntax: Bracketed) -> None:
        self._cursor = cursor
        self._syntax = syntax

    def value(self, write: Write, depth: int = 1) -> Reading[None]:
        """Reads one value, and writes it as JSON while it comes."""
        cursor = self._cursor
        if depth >= MAX_NESTING:
            raise MalformedCallError
        if (yield from self._string(write)):
            return
        if (yield from cursor.take("{")):
            write("{")
            yield from self.members(JSON, write, depth)
            write("}")
        elif (yield from cursor.take("[")):
            write("[")
            yield from self.items("]", lambda: self.value(write, depth + 1), write)
            write("]")
        else:
            word = yield from cursor.run(_WORD)
            if word not in _CONSTANTS and not _is_number(word):
                raise MalformedCallError
            write(_CONSTANTS.get(word, word))

    def whole_value(self) -> Reading[Any]:
        """Reads one value, and returns it once it is whole."""
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return json.loads("".join(pieces))

    def members(self, brackets: Bracketed, write: Write, depth: int = 1) -> Reading[None]:
        """Reads on from an opening bracket to its closing one, and writes neither."""

        def member() -> Reading[None]:
            key = yield from self.key(brackets)
            write(f'"{escaped(key)}": ')
            yield from self.value(write, depth + 1)

        yield from self.items(brackets.closing, member, write)

    def key(self, brackets: Bracketed) -> Reading[str]:
        """Reads a key, with or without quotes, and the sign after it."""
        pieces: list[str] = []
        if (yield from self._string(pieces.append)):
            key: str = json.loads("".join(pieces))
        elif not (key := (yield from self._cursor.run(_BARE_KEY)).strip()):
            raise MalformedCallError
        yield from self._cursor.expect(brackets.assignment)
        return key

    def items(self, closing: str, read_item: Callable[[], Reading[None]], write: Write) -> Reading[None]:
        """Reads items with commas between them, and perhaps one after the last."""
        separator = ""
        while not (yield from self._cursor.take(closing)):
            write(separator)
            separator = ", "
            yield from read_item()
            if not (yield from self._cursor.take(",")):
                yield from self._cursor.expect(closing)
                return

    def _string(self, write: Write) -> Reading[bool]:
        """Reads a string, if one comes next."""
        cursor = self._cursor
        tag = self._syntax.quote
        yield from cursor.skip_space()
        if tag and (yield from cursor.take(tag)):
            write('"')
            yield from cursor.until([tag], lambda text: write(escaped(text)))
            yield from cursor.expect(tag)
        elif (quote := (yield from cursor.peek())) in _PLAIN:
            cursor.position += 1
            write('"')
            yield from self._rest_of_string(quote, write)
        else:
            return False
        write('"')
        return True

    def _rest_of_string(self, quote: str, write: Write) -> Reading[None]:
        cursor = self._cursor
        while True:
            yield from cursor.run(_PLAIN[quote], lambda text: write(escaped(text)))
            if (yield from cursor.take_exactly("\\")):
                write((yield from self._escape()))
                continue
            yield from cursor.expect(quote)
            if (yield from self._closes_string()):
                return
            write(escaped(quote))

    def _closes_string(self) -> Reading[bool]:
        """Whether the quote that has just been read ends its string.

        Templates for Python's calls do not escape a quote, so there it ends a string only before punctuation.
        """
        if self._syntax != PYTHON:
            return True
        start = self._cursor.position
        yield from self._cursor.skip_space()
        following = yield from self._cursor.peek()
        self._cursor.position = start
        return following in ",:=)]}"

    def _escape(self) -> Reading[str]:
        """Reads what follows a backslash, as JSON. As in Python, one that escapes nothing stands for itself."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if letter in _HEX_DIGITS:
            digits = (yield from cursor.peek(1 + _HEX_DIGITS[letter]))[1:]
            if re.fullmatch("[0-9a-fA-F]" * _HEX_DIGITS[letter], digits):
                cursor.position += 1 + len(digits)
                return "\\u" + digits.zfill(4)
        elif letter and letter in "\"'\\/bfnrt":
            cursor.position += 1
            return letter if letter == "'" else "\\" + letter
        return "\\\\"
