"""A reply's text and its parts, one token at a time."""

from collections.abc import Sequence

from litcache.text.calls.parser import ReplyParser
from litcache.text.detokenizer import Detokenizer, first_stop, possible_start
from litcache.text.parts import ContentPart, ReplyPart
from litcache.text.tokenizer import Tokenizer


class ReplyStream:
    """Turns tokens into text, parses that, and knows when a stop string or the last allowed call ends the reply.

    Args:
        content_only: Look for stop strings in the content alone. One that holds a special token still counts anywhere.
        context: The ids that the reply carries on.

    Attributes:
        stop_string: The stop string that has ended the reply, if any has.
        reasoning_tokens: How many tokens have gone to thinking, with its tags.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: ReplyParser,
        stop: Sequence[str],
        content_only: bool = False,
        context: Sequence[int] = (),
    ) -> None:
        self.stop = stop
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._parser = parser
        special = tokenizer.special_tokens.values()
        plain_stops = [each for each in stop if not any(text in each for text in special)]
        self._content_stops = plain_stops if content_only else []
        anywhere = [each for each in stop if each not in self._content_stops]
        self._detokenizer = Detokenizer(tokenizer, anywhere, context, parser.marks.by_id)
        self._held_content = ""  # it may be the start of a stop string

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None or self._parser.is_finished

    @property
    def terms(self) -> tuple[object, ...]:
        """All that decides where the reply stops. Ranks compare these, to see that they were given the same."""
        return self.stop, self._content_stops, self._parser.rules.several_calls

    def push(self, token: int | None, last: bool) -> tuple[str, list[ReplyPart]]:
        """The text and the parts that have become final. After the `last` token, nothing is held back."""
        text = self._detokenizer.push(token, last)
        self.stop_string = self._detokenizer.stop_string
        last = last or self._detokenizer.stopped
        was_thinking = self._parser.is_thinking
        parts = self._parser.push(self._detokenizer.marked, last)
        if token is not None and (was_thinking or self._parser.is_thinking):
            self.reasoning_tokens += 1
        if self._parser.is_finished and not last:
            text += self._detokenizer.push(None, last=True)
        if self._content_stops:
            parts = self._up_to_stop(parts, last)
        return text, parts

    def _up_to_stop(self, parts: list[ReplyPart], last: bool) -> list[ReplyPart]:
        """The parts before a stop string in the content. Content that may be the start of one is held back."""
        released: list[ReplyPart] = []
        for part in parts:
            if not isinstance(part, ContentPart):
                released += [*self._release(len(self._held_content)), part]
                continue
            self._held_content += part.text
            if (stop := first_stop(self._held_content, self._content_stops)) is not None:
                self.stop_string = stop
                return released + self._release(self._held_content.index(stop))
        held = self._held_content
        return released + self._release(len(held) if last else possible_start(held, self._content_stops))

    def _release(self, end: int) -> list[ReplyPart]:
        text = self._held_content[:end]
        self._held_content = self._held_content[end:]
        return [ContentPart(text)] if text else []
