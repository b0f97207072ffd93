"""Tokenises a text of any length in overlapping windows, and gives the ids that the whole text would get.

The tokenizers library needs about 150 bytes for each character that it is given at once. A window's tokens are wrong
only near its ends, where words are cut. So the next window starts before this one ends, and takes over at a seam
around which both have the same tokens in the same places. Where they do not, the window grows.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenizers.models import BPE

from litcache.errors import LitCacheError

WINDOW_CHARACTERS = 2**16
OVERLAP_CHARACTERS = 2**10
MAX_WINDOW_CHARACTERS = 2**23


class TooManyTokensError(LitCacheError):
    """A text passed the caller's limit, and the rest of it was not read. `estimate` is for the whole text."""

    def __init__(self, estimate: int) -> None:
        super().__init__(f"The text has about {estimate} tokens. Shorten it.")
        self.estimate = estimate


@dataclass(frozen=True)
class TokenWindow:
    """The tokens of `text[start:stop]`. Those from `first` up to `last` are also the whole text's."""

    encoding: Any
    start: int
    stop: int
    first: int
    last: int

    @property
    def ids(self) -> list[int]:
        ids: list[int] = self.encoding.ids
        return ids[self.first : self.last]

    def span(self, index: int) -> tuple[int, int]:
        """Where a token begins and ends in the whole text."""
        begin, end = self.encoding.token_to_chars(index)
        return self.start + begin, self.start + end

    def index_after(self, position: int) -> int:
        """The first token that ends after this position in the whole text."""
        return bisect.bisect_right(range(len(self.encoding)), position, key=lambda index: self.span(index)[1])

    def tokens_between(self, begin: int, end: int) -> list[tuple[int, tuple[int, int]]]:
        ids = self.encoding.ids
        return [(ids[index], self.span(index)) for index in range(self.index_after(begin), self.index_after(end))]


def token_windows(core: Any, text: str, limit: int | None = None) -> Iterator[TokenWindow]:
    """Windows whose `ids` join to those of the text. Reading ends in an error soon after `limit` tokens."""
    window = _encode(core, text, 0, WINDOW_CHARACTERS)
    count = 0
    while window.stop < len(text):
        joined = _join(core, text, window)
        if joined is None:
            _check_growth(core, text, window, None if limit is None else limit - count)
            longer = _encode(core, text, window.start, 2 * (window.stop - window.start))
            window = replace(longer, first=window.first)
            continue
        finished, window = joined
        count += finished.last - finished.first
        if limit is not None and count > limit:
            raise TooManyTokensError(count * len(text) // finished.span(finished.last - 1)[1])
        yield finished
    yield window


def _encode(core: Any, text: str, start: int, length: int) -> TokenWindow:
    part = text[start : start + length]
    try:
        part.encode()
    except UnicodeEncodeError as error:
        raise LitCacheError(
            f"The text is not valid Unicode at character {start + error.start}. Supply it as UTF-8."
        ) from error
    if len(text) <= WINDOW_CHARACTERS:
        encoding = core.encode(part, add_special_tokens=False)
    else:  # this call releases the GIL, but starts the library's threads
        (encoding,) = core.encode_batch([part], add_special_tokens=False)
    return TokenWindow(encoding, start, start + len(part), 0, len(encoding))


def _join(core: Any, text: str, left: TokenWindow) -> tuple[TokenWindow, TokenWindow] | None:
    """Returns this window up to a seam, and the next one from there. It is None if they disagree around the seam."""
    seam = left.stop - OVERLAP_CHARACTERS // 2
    begin = seam - OVERLAP_CHARACTERS // 4
    end = seam + OVERLAP_CHARACTERS // 4
    expected = left.tokens_between(begin, end)
    if not expected or not _may_cut(core, text, left, seam, end):
        return None
    # Starting at a token keeps a long run, as of digits or of one letter, divided as it is on the left.
    start, _ = left.span(left.index_after(left.stop - OVERLAP_CHARACTERS))
    right = _encode(core, text, max(start, left.stop - 2 * OVERLAP_CHARACTERS), WINDOW_CHARACTERS)
    if right.tokens_between(begin, end) != expected:
        return None
    return replace(left, last=left.index_after(seam)), replace(right, first=right.index_after(seam))


def _may_cut(core: Any, text: str, window: TokenWindow, seam: int, end: int) -> bool:
    """Whether the window's tokens up to the seam are sure to stay, whatever follows the window."""
    if text[seam:end].isspace():  # how a run of spaces is split depends on what ends it, however far away
        return False
    if isinstance(core.model, BPE):  # its tokens are right if each pair of neighbours is, even inside a word
        return True
    words = window.encoding.word_ids[window.index_after(seam) : window.index_after(end)]
    return len(set(words)) > 1


def _check_growth(core: Any, text: str, window: TokenWindow, room: int | None) -> None:
    """Refuses to double a window that is already too large, or that has far more tokens than there is room for."""
    length = window.stop - window.start
    count = window.last - window.first
    if room is not None and count > 2 * room + OVERLAP_CHARACTERS:
        swallows_spaces = any(token.lstrip for token in core.get_added_tokens_decoder().values())
        if not swallows_spaces:
            raise TooManyTokensError(count * len(text) // length)
    if length >= MAX_WINDOW_CHARACTERS:
        raise LitCacheError(
            f"From character {window.start}, the text has a run or a word of over {MAX_WINDOW_CHARACTERS} characters, "
            "which cannot be tokenised. Remove that part."
        )
