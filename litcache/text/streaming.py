"""A reply's text, one token at a time."""

from collections.abc import Collection, Sequence

from litcache.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8


class TextStream:
    """Releases text only once it is final: a character is whole, and cannot be the start of a stop string.

    Special tokens are left out of the text, except those whose own text is in `keep_special`, as a parser of `<think>`
    needs. A stop string sees those, and any other that it holds whole. `context` is the ids that the reply carries on.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], context: Sequence[int] = (), keep_special: Collection[str] = ()
    ) -> None:
        self.stop = stop
        self.stopped = False
        self._tokenizer = tokenizer
        self._keep_special = keep_special

        # A token's text depends on whether one came before it, so each is decoded behind those already settled.
        self._window = [token for token in context[-_CONTEXT_TOKENS:] if not tokenizer.is_silent(token)]
        while self._window and tokenizer.is_byte(self._window[0]):
            del self._window[0]
        self._settled = len(self._window)

        self._held = ""  # settled text that may be the start of a stop string
        self._hidden: set[int] = set()  # which characters, counted from the start of that, only stop strings see

    def push(self, token: int | None, last: bool) -> str:
        """The text that has become final. After the `last` token or a stop string, nothing is held back."""
        if token is not None:
            self._append(token)
        new = self._unsettled_text()
        text = self._held + new

        starts = [text.find(stop) for stop in self.stop if stop in text]
        if starts or last:
            self.stopped = bool(starts)
            return self._release(text, min(starts, default=len(text)))

        may_change = not new or new.endswith("\ufffd") or self._tokenizer.is_byte(self._window[-1])
        if may_change:
            return ""
        del self._window[: self._settled]
        self._settled = len(self._window)
        return self._release(text, self._possible_stop(text))

    def _append(self, token: int) -> None:
        special = self._tokenizer.special_tokens.get(token)
        if special is None or special in self._keep_special:
            if self._tokenizer.is_known(token):
                self._window.append(token)
        elif any(special in stop for stop in self.stop):
            begin = len(self._held + self._unsettled_text())
            self._window.append(token)
            self._hidden.update(range(begin, len(self._held + self._unsettled_text())))

    def _unsettled_text(self) -> str:
        settled = self._tokenizer.decode(self._window[: self._settled], skip_special_tokens=False)
        return self._tokenizer.decode(self._window, skip_special_tokens=False)[len(settled) :]

    def _possible_stop(self, text: str) -> int:
        """The first place from which the rest of the text is the start of a stop string, or else its end."""
        longest = max(map(len, self.stop), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stop):
                return start
        return len(text)

    def _release(self, text: str, end: int) -> str:
        """What is shown of the text up to `end`. The rest is held."""
        shown = "".join(character for index, character in enumerate(text[:end]) if index not in self._hidden)
        self._held = text[end:]
        self._hidden = {index - end for index in self._hidden if index >= end}
        return shown
