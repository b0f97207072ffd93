"""Keeps a chat's system prompt in the window cache, without the user having to count its tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from litcache.caches.naming import arguments_of
from litcache.caches.policies import SINKS, WindowKVCache, most_pinned
from litcache.caches.saved import cache_description
from litcache.cli import shared
from litcache.errors import LitCacheError, PromptTooLongError
from litcache.generate.options import GenerationOptions
from litcache.session import Session


class SystemPromptPin:
    """Sets how many tokens the window cache pins, to follow the conversation.

    It leaves alone every other cache, a window that never fills, and one whose `pinned` the user has chosen.
    """

    def __init__(self, session: Session, options: GenerationOptions) -> None:
        self._session = session
        self.options = options
        self._budget = _budget_of_plain_window(session)
        self._pinned = SINKS

    def cover(self, opening: Sequence[Mapping[str, str]]) -> None:
        """Pins these first messages, with what the chat template puts around them."""
        if self._budget is None:
            return
        length = self._length_of(opening)
        if length > most_pinned(self._budget):
            raise LitCacheError(
                f"The system prompt takes {length} tokens, and a window with a kv_budget of {self._budget} can keep "
                f"at most {most_pinned(self._budget)}. Raise --kv_budget, or shorten it. To let the chat forget it, "
                f'use --kv_cache "window(pinned={SINKS})".'
            )
        self._pin(max(length, SINKS))

    @contextmanager
    def as_saved_in(self, path: Path) -> Iterator[None]:
        """Pins as many tokens as a saved cache does, so that it can be loaded. If that fails, it goes back."""
        before = self._pinned
        description = cache_description(path)
        if self._budget is not None and WindowKVCache.__name__ in description:
            found = re.search(r"\bpinned=(\d{1,9})\b", description)
            saved = int(found[1]) if found else SINKS
            if saved <= most_pinned(self._budget):  # otherwise its budget differs too, which loading will say
                self._pin(saved)
        try:
            yield
        except BaseException:
            self._pin(before)
            raise

    def report_if_uncovered(self, messages: Sequence[Mapping[str, str]]) -> None:
        if self._budget is None or messages[0]["role"] != "system":
            return
        if self._length_of(messages[:1]) > self._pinned:
            shared.report("Its system prompt was not pinned when it was saved, so a long chat will forget it.")

    def _length_of(self, opening: Sequence[Mapping[str, str]]) -> int:
        """The tokens that come before the user's first words, whatever those are."""
        if not opening:
            return 0
        try:
            return len(self._session.prefix_ids(opening, self.options))
        except PromptTooLongError as error:
            raise LitCacheError(f"The system prompt is too long. {error}") from None

    def _pin(self, tokens: int) -> None:
        if tokens != self._pinned:
            window = f"window(pinned={tokens})"
            options = replace(self._session.loop.cache_options, kv_cache=window, kv_budget=self._budget)
            self._session.set_cache_options(options)
            self._pinned = tokens


def _budget_of_plain_window(session: Session) -> int | None:
    options = session.loop.cache_options
    if not isinstance(options.kv_cache, str) or options.kv_cache.partition("(")[0].strip() != "window":
        return None
    arguments = arguments_of("kv_cache", options.kv_cache)
    budget: int | None = arguments.get("budget", options.kv_budget)
    return None if budget is None or "pinned" in arguments or session.max_seq_length() <= budget else budget
