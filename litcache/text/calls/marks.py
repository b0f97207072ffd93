"""Tags that are tokens. The parser knows those by their ids, so text that only spells one out stays text."""

import functools
from collections.abc import Mapping

_FIRST_MARK = 0xD800  # a lone surrogate, which no decoded text holds


class TagMarks:
    """Gives one character, its mark, to each added token that a format's tags contain.

    Attributes:
        by_id: The mark of each such token.
        ids: The token of each mark.
    """

    def __init__(self, added_tokens: Mapping[int, str], format_text: str) -> None:
        tags = {i: text for i, text in added_tokens.items() if _is_tag(text) and text in format_text}
        longest_first = sorted(tags, key=lambda i: -len(tags[i]))
        self.by_id = {i: chr(_FIRST_MARK + number) for number, i in enumerate(longest_first)}
        self.ids = {mark: i for i, mark in self.by_id.items()}
        self._spellings = {ord(mark): tags[i] for i, mark in self.by_id.items()}
        self.marked = functools.lru_cache(maxsize=256)(self._marked)

    def spelled(self, text: str) -> str:
        """The text with each mark's tag in its place."""
        return text.translate(self._spellings)

    def _marked(self, literal: str) -> str:
        """The text with each tag's mark in its place, as the parser meets it."""
        for mark, tag in self._spellings.items():
            literal = literal.replace(tag, chr(mark))
        return literal


def _is_tag(token: str) -> bool:
    """Whether an added token looks like a tag. Some tokenizers also add words, and runs of white space."""
    return len(token) > 2 and ("<" in token or "[" in token)
