"""The measurements as a table, as JSON and as a plot."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from litcache.bench.measure import Row


class Column(NamedTuple):
    title: str
    value: Callable[[Row], float | None]
    form: str
    better: str

    def text(self, row: Row) -> str:
        return "-" if (value := self.value(row)) is None else format(value, self.form)


COLUMNS = (
    Column("Cache MB", lambda row: row.cache_bytes / 1e6, ".1f", "lower"),
    Column("Prefill tokens/s", lambda row: row.prefill_tokens_per_second, ".0f", "higher"),
    Column("Decode tokens/s", lambda row: row.decode_tokens_per_second, ".1f", "higher"),
    Column("Perplexity", lambda row: row.perplexity, ".2f", "lower"),
    Column("KL divergence", lambda row: row.kl_divergence, ".4f", "lower"),
    Column("Passkeys found", lambda row: row.passkey_accuracy, ".0%", "higher"),
)


def table_line(row: Row | None, label_width: int) -> str:
    """A line of a Markdown table; without a row, its head."""
    if row is None:
        titles = ["Cache".ljust(label_width), *(column.title for column in COLUMNS)]
        return f"| {' | '.join(titles)} |\n|{'|'.join('-' * (len(title) + 2) for title in titles)}|"
    cells = [row.choice.label.ljust(label_width), *(column.text(row).rjust(len(column.title)) for column in COLUMNS)]
    return f"| {' | '.join(cells)} |"


def as_record(row: Row) -> dict[str, Any]:
    record = asdict(row)
    return {**record.pop("choice"), **record}


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    figure = Figure(figsize=(11, 2.2 + 0.55 * len(rows)), layout="constrained")
    figure.suptitle(title)
    caches = list(dict.fromkeys(row.choice.kv_cache for row in rows))
    colours = [f"C{caches.index(row.choice.kv_cache)}" for row in rows]
    panels = figure.subplots(2, 3, sharey=True)
    for axes, column in zip(panels.flat, COLUMNS, strict=True):
        bars = axes.barh([row.choice.label for row in rows], [column.value(row) or 0 for row in rows], color=colours)
        axes.bar_label(bars, [column.text(row) for row in rows], padding=3, fontsize=9)
        axes.set_title(f"{column.title} ({column.better} is better)", fontsize=10, loc="left")
        axes.set_xlim(0, 1.25 * max(column.value(row) or 0 for row in rows) or 1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(path, format="png", dpi=100)
