"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more text. So it is written as if the text were whole, and what it
finds cannot depend on how the text was cut into pieces.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from litcache.text.calls.marks import TagMarks
from litcache.text.detokenizer import first_stop, possible_start

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
Write = Callable[[str], object]

WHITE_SPACE = " \t\r\n"

_SPACES = re.compile(f"[{WHITE_SPACE}]*")


class MalformedCallError(Exception):
    """The text is not a call in this format."""


class Cursor:
    """A position in a reply's marked text. Literals are given, and text is returned, with their tags spelled out."""

    def __init__(self, marks: TagMarks) -> None:
        self.marks = marks
        self.text = ""
        self.position = 0
        self.has_ended = False

    def since(self, start: int) -> str:
        """The text from an earlier position up to this one."""
        return self.marks.spelled(self.text[start : self.position])

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, of which there are fewer only at the end."""
        while len(self.text) < self.position + count and not self.has_ended:
            yield
        return self.text[self.position : self.position + count]

    def run(self, pattern: re.Pattern[str], write: Write | None = None) -> Reading[str]:
        """Moves past a run of the characters that a pattern such as [a-z]* matches, and writes it as it comes."""
        start = self.position
        while True:
            match = pattern.match(self.text, self.position)
            assert match is not None
            self.position = match.end()
            if write is not None and match[0]:
                write(self.marks.spelled(match[0]))
            if self.position < len(self.text) or self.has_ended:
                return self.since(start)
            yield

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACES)

    def take_exactly(self, literal: str) -> Reading[bool]:
        """Moves past the literal, if it comes next."""
        return (yield from self._take_marked(self.marks.marked(literal)))

    def take(self, literal: str) -> Reading[bool]:
        """Moves past the literal if it comes next, with any white space before each of its words."""
        start = self.position
        for word in self.marks.marked(literal).split():
            yield from self.skip_space()
            if not (yield from self._take_marked(word)):
                self.position = start
                return False
        return True

    def expect(self, literal: str) -> Reading[None]:
        """As `take`, but the literal must come next."""
        if not (yield from self.take(literal)):
            raise MalformedCallError

    def until(self, tags: Sequence[str], write: Write, trim: Callable[[str], str] = str) -> Reading[str | None]:
        """Writes the text up to the first of these tags, as it comes, and returns that tag; None if the reply ends.

        What `trim` takes off the end of the text belongs to the tag, and the cursor stops before it.
        """
        marked = {self.marks.marked(tag): tag for tag in tags}
        while True:
            text = self.text[self.position :]
            found = first_stop(text, marked)
            if found is not None:
                text = trim(text[: text.index(found)])
            elif marked and not self.has_ended:
                text = trim(text[: possible_start(text, marked)])
            self.position += len(text)
            if text:
                write(self.marks.spelled(text))
            if found is not None:
                return marked[found]
            if self.has_ended:
                return None
            yield

    def _take_marked(self, literal: str) -> Reading[bool]:
        while not self.text.startswith(literal, self.position):
            rest = self.text[self.position : self.position + len(literal)]
            if self.has_ended or not literal.startswith(rest):
                return False
            yield
        self.position += len(literal)
        return True
