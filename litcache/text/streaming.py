"""A reply's text, one token at a time."""

from collections.abc import Sequence

from litcache.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8


class TextStream:
    """Releases text only once it is final: a character is whole, and cannot be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], context: Sequence[int] = ()) -> None:
        self.stopped = False
        self._tokenizer, self.stop = tokenizer, stop
        # A token's text depends on whether one came before it, so each is decoded behind those already released.
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if not tokenizer.is_silent(token)]
        while self._window and tokenizer.is_byte(self._window[0]):
            del self._window[0]
        self._released = len(self._window)
        self._held = ""

    def push(self, token: int | None, last: bool) -> str:
        """The text that has become final. After the `last` token or a stop string, nothing is held back."""
        tokenizer = self._tokenizer
        if token is not None and not tokenizer.is_silent(token):
            self._window.append(token)
        before = tokenizer.decode(self._window[: self._released])
        new = tokenizer.decode(self._window)[len(before) :]
        text = self._held + new
        starts = [start for stop in self.stop if (start := text.find(stop)) >= 0]
        if starts or last:
            self.stopped = bool(starts)
            return text[: min(starts, default=len(text))]
        if not new or new.endswith("\ufffd") or tokenizer.is_byte(self._window[-1]):
            return ""
        del self._window[: self._released]
        self._released = len(self._window)
        longest = max(map(len, self.stop), default=0)
        tails = range(max(0, len(text) - longest), len(text))
        cut = next((i for i in tails if any(stop.startswith(text[i:]) for stop in self.stop)), len(text))
        self._held = text[cut:]
        return text[:cut]
