"""Which log-probabilities a response shows, and how it spells their tokens."""

from collections import deque
from collections.abc import Collection, Sequence

from litcache.generate.grammar import vocabulary
from litcache.generate.job import Job
from litcache.generate.sampling import TokenLogprob
from litcache.text.detokenizer import possible_start

_LOWEST_LOGPROB = -9999.0  # in place of minus infinity


class TokenSpeller:
    """Gives a token's bytes, which may be part of a character. Making the first one for a model takes a moment."""

    def __init__(self, job: Job) -> None:
        self.special_tokens = job.assets.require_tokenizer().special_tokens
        self._vocabulary = vocabulary(job.assets, job.vocab_size)

    def as_bytes(self, token: int) -> bytes:
        if token in self.special_tokens:
            return self.special_tokens[token].encode()
        return self._vocabulary.decode_bytes([token])

    def as_text(self, token: int) -> str:
        return self.as_bytes(token).decode(errors="backslashreplace")

    def character_count(self, token: int) -> int:
        """How many characters begin in the token."""
        return len([byte for byte in self.as_bytes(token) if not _continues_a_character(byte)])


class ShownLogprobs:
    """Passes on one reply's log-probabilities, except those of the tokens that end it, which are not in its text.

    A token that may be the start of a stop string is held back until that is known, as its text is.
    """

    def __init__(self, speller: TokenSpeller, stops: Sequence[str], stop_ids: Collection[int]) -> None:
        self._speller = speller
        self._stops = [bytearray(stop.encode(errors="replace")) for stop in stops]
        self._stop_ids = stop_ids
        self._written = bytearray()
        self._held: deque[tuple[int, TokenLogprob]] = deque()  # each with where its token begins

    def push(self, entries: Sequence[TokenLogprob], last: bool, stop_string: str | None) -> list[TokenLogprob]:
        """Returns the entries that are now sure to be shown. With the `last` comes any stop string that was met."""
        for entry in entries:
            if entry.token_id not in self._stop_ids:
                self._held.append((len(self._written), entry))
                self._written += self._seen_by_stops(entry.token_id)
        end = self._end_of_text(stop_string) if last else self._possible_stop()
        shown = []
        while self._held and (end is None or self._held[0][0] < end):
            shown.append(self._held.popleft()[1])
        return shown

    def _seen_by_stops(self, token: int) -> bytes:
        """A token's bytes as stop strings see them. They see a special token only if one holds all of it."""
        spelled = self._speller.as_bytes(token)
        is_hidden = token in self._speller.special_tokens and not any(spelled in stop for stop in self._stops)
        return b"" if is_hidden else spelled

    def _end_of_text(self, stop_string: str | None) -> int | None:
        """Where the stop string begins, if it ends in a token that is held. Any earlier match was in the thinking."""
        if stop_string is None or not self._held:
            return None
        stop = stop_string.encode(errors="replace")
        start = self._written.find(stop, max(0, self._held[0][0] - len(stop) + 1))
        return None if start < 0 else start

    def _possible_stop(self) -> int | None:
        """Where a stop string may be beginning as the text ends, if one may."""
        start = possible_start(self._written, self._stops)
        return start if start < len(self._written) else None


def finite(logprob: float) -> float:
    """The log-probability as JSON can carry it."""
    return max(logprob, _LOWEST_LOGPROB)


def _continues_a_character(byte: int) -> bool:
    """Whether the byte is not the first of its character. In UTF-8, such a byte begins with the bits 10."""
    return byte >> 6 == 0b10
