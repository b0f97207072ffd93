"""The measurements as a table and as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from litcache.bench.measure import Measurement
from litcache.bench.settings import CacheSetting

_FIGURES = (
    "cache_bytes",
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "perplexity",
    "kl_divergence",
    "kl_divergence_after",
    "passkey_accuracy",
    "answer_accuracy",
    "context_cache_bytes",
)


class Column(NamedTuple):
    """A column of the table."""

    title: str
    value: Callable[[Measurement], float | None]
    number_format: str
    better: str  # "lower" or "higher"

    def text(self, row: Measurement) -> str:
        value = self.value(row)
        return "-" if value is None else format(value, self.number_format)


COLUMNS = (
    Column("Cache MB", lambda row: row.cache_bytes / 1e6, ".2f", "lower"),
    Column("Prefill tokens/s", lambda row: row.prefill_tokens_per_second, ".0f", "higher"),
    Column("Decode tokens/s", lambda row: row.decode_tokens_per_second, ".1f", "higher"),
    Column("Perplexity", lambda row: row.perplexity, ".2f", "lower"),
    Column("KL divergence", lambda row: row.kl_divergence, ".4f", "lower"),
    Column("KL after", lambda row: row.kl_divergence_after, ".4f", "lower"),
    Column("Passkeys found", lambda row: row.passkey_accuracy, ".0%", "higher"),
)
ANSWERS = Column("Right answers", lambda row: row.answer_accuracy, ".0%", "higher")


class MarkdownTable:
    """A table that is printed a line at a time, with each number as wide as its column's title."""

    def __init__(self, settings: Sequence[CacheSetting], has_questions: bool) -> None:
        self._width = max(len(setting.label) for setting in settings)
        self._columns = [*COLUMNS, ANSWERS] if has_questions else COLUMNS

    def head(self) -> str:
        titles = ["Cache".ljust(self._width), *(column.title for column in self._columns)]
        rules = ["-" * (len(title) + 2) for title in titles]
        return f"| {' | '.join(titles)} |\n|{'|'.join(rules)}|\n"

    def line(self, row: Measurement) -> str:
        numbers = [column.text(row).rjust(len(column.title)) for column in self._columns]
        return f"| {row.setting.label.ljust(self._width)} | {' | '.join(numbers)} |\n"


def as_record(row: Measurement) -> dict[str, Any]:
    """One dict for JSON: the row's settings, what was measured, and the replies to the user's questions."""
    figures = {name: getattr(row, name) for name in _FIGURES}
    return {**asdict(row.setting), **figures, "replies": [reply._asdict() for reply in row.replies]}
