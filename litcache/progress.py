"""What a long job tells its user while it works. All of it goes to standard error, from the first process alone."""

import sys
import time

from tqdm import tqdm

from litcache.ranks import is_first_process

_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60.0


def say(text: str) -> None:
    """Prints a line without breaking a progress bar."""
    if is_first_process():
        tqdm.write(text, file=sys.stderr)


class ProgressReport:
    """Shows how far a long job is: as a bar on a terminal, and as a line now and then in a file or a pipe.

    The pauses between lines double, up to a minute, so the first line comes soon and a long log stays short.
    """

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._done = done
        self._done_at_start = done
        self._started = time.monotonic()
        self._pause = _FIRST_PAUSE_SECONDS
        self._next_line_at = self._started + self._pause
        speaks = is_first_process()
        on_terminal = sys.stderr.isatty()
        self._prints_lines = speaks and not on_terminal
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=f" {unit}",
            delay=_FIRST_PAUSE_SECONDS,
            disable=not (speaks and on_terminal),
        )

    def __enter__(self) -> "ProgressReport":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(count)
        now = time.monotonic()
        if self._prints_lines and now >= self._next_line_at and self._done != self._total:
            say(self._line(now - self._started, note))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._next_line_at = now + self._pause

    def _line(self, seconds: float, note: str) -> str:
        if self._total is None:
            return f"{self._title}: {self._done:,} {self._unit}"
        seconds_each = seconds / max(1, self._done - self._done_at_start)
        left = tqdm.format_interval(seconds_each * (self._total - self._done))
        parts = [f"{self._done:,} of {self._total:,} {self._unit}", note, f"{left} left"]
        return f"{self._title}: {', '.join(filter(None, parts))}"
