"""Writes the server's log to standard error, without ever making the server wait for whoever reads it."""

import logging
import os
import queue
import sys
import threading
import warnings
from contextlib import suppress

from litcache.errors import UnenforcedWarning

_WAITING_LINES = 10_000
_FLUSH_SECONDS = 1


class BackgroundLog(logging.Handler):
    """Hands lines to a thread. If they pile up, as behind a pipe that nobody reads, it drops them and says how many."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self._lines: queue.Queue[str | None] = queue.Queue(_WAITING_LINES)  # None is the end
        self._dropped = 0
        self._thread = threading.Thread(
            target=self._write, args=[sys.stderr.fileno()], name="litcache-log", daemon=True
        )
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        note = f"dropped_lines={self._dropped}\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{note}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def close(self) -> None:
        """Waits a moment for the last lines. `logging` calls it when Python exits."""
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._thread.join(_FLUSH_SECONDS)
        super().close()

    def _write(self, descriptor: int) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):  # the reader has gone
                os.write(descriptor, line.encode(errors="backslashreplace"))  # sys.stderr would stay locked meanwhile


def log_to_stderr() -> None:
    """Starts the server's log, for the rest of the process."""
    logger = logging.getLogger("litcache.server")
    logger.addHandler(BackgroundLog())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    warnings.simplefilter("ignore", UnenforcedWarning)  # it quotes a client's schema, so it goes into a header instead
