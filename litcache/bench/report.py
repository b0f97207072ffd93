"""The measurements as a table, as JSON and as a plot."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from litcache.bench.measure import Measurement


class Column(NamedTuple):
    """A column of the table, which is also a panel of the plot."""

    title: str
    value: Callable[[Measurement], float | None]
    number_format: str
    better: str  # "lower" or "higher"

    def text(self, row: Measurement) -> str:
        value = self.value(row)
        return "-" if value is None else format(value, self.number_format)


COLUMNS = (
    Column("Cache MB", lambda row: row.cache_bytes / 1e6, ".1f", "lower"),
    Column("Prefill tokens/s", lambda row: row.prefill_tokens_per_second, ".0f", "higher"),
    Column("Decode tokens/s", lambda row: row.decode_tokens_per_second, ".1f", "higher"),
    Column("Perplexity", lambda row: row.perplexity, ".2f", "lower"),
    Column("KL divergence", lambda row: row.kl_divergence, ".4f", "lower"),
    Column("Passkeys found", lambda row: row.passkey_accuracy, ".0%", "higher"),
)


def table_head(label_width: int) -> str:
    """The first two lines of a Markdown table."""
    titles = ["Cache".ljust(label_width), *(column.title for column in COLUMNS)]
    rules = ["-" * (len(title) + 2) for title in titles]
    return f"| {' | '.join(titles)} |\n|{'|'.join(rules)}|"


def table_line(row: Measurement, label_width: int) -> str:
    """One line of that table, with each number as wide as its column's title."""
    label = row.setting.label.ljust(label_width)
    numbers = [column.text(row).rjust(len(column.title)) for column in COLUMNS]
    return f"| {label} | {' | '.join(numbers)} |"


def as_record(row: Measurement) -> dict[str, Any]:
    """One flat dict for JSON: the cache's settings, and then what was measured."""
    record = asdict(row)
    setting = record.pop("setting")
    return {**setting, **record}


def plot(rows: Sequence[Measurement], title: str, path: Path) -> None:
    """Writes a PNG with a panel of bars for each column. Rows of the same cache share a colour."""
    from matplotlib.figure import Figure  # an extra

    figure = Figure(figsize=(11, 2.2 + 0.55 * len(rows)), layout="constrained")
    figure.suptitle(title)
    labels = [row.setting.label for row in rows]
    caches = list(dict.fromkeys(row.setting.kv_cache for row in rows))
    colours = [f"C{caches.index(row.setting.kv_cache)}" for row in rows]
    panels = figure.subplots(2, 3, sharey=True)
    for axes, column in zip(panels.flat, COLUMNS, strict=True):
        values = [column.value(row) or 0 for row in rows]
        bars = axes.barh(labels, values, color=colours)
        axes.bar_label(bars, [column.text(row) for row in rows], padding=3, fontsize=9)
        axes.set_title(f"{column.title} ({column.better} is better)", fontsize=10, loc="left")
        axes.set_xlim(0, 1.25 * (max(values) or 1))  # with room for the longest bar's label
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(path, format="png", dpi=100)
