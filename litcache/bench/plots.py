"""The measurements as pictures. This needs matplotlib, which is an extra."""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from litcache.bench.measure import KeptMap, Measurement
from litcache.bench.report import ANSWERS, COLUMNS
from litcache.bench.settings import CacheSetting
from litcache.bench.tasks import BenchTask

_LINE_STYLES = ("-", "--", ":", "-.")
_LINEAR_BELOW = 0.01  # smaller divergences hardly matter, and on a logarithmic axis they would take most of the room
_PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:g}")
_MAPS_IN_A_ROW = 4
_MAP_TITLE_WIDTH = 42  # characters


class _Panel(NamedTuple):
    """One measure of quality, against the bytes of the cache that it was taken on."""

    title: str
    value: Callable[[Measurement], float | None]
    is_share: bool
    nbytes: Callable[[Measurement], float | None] = lambda row: row.cache_bytes
    bytes_title: str = "Cache MB"


def curves(rows: Sequence[Measurement], title: str) -> Figure:
    """Quality against bytes, with a curve for each method and type."""
    panels = _panels(rows[0])
    legend_columns = len(panels) + 1
    legend_lines = math.ceil(len(_by_curve(rows)) / legend_columns)
    figure = Figure(figsize=(1.5 + 4.5 * len(panels), 4.4 + 0.22 * legend_lines), layout="constrained")
    figure.suptitle(title)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _draw_curves(axes, panel, rows)
        _set_axes(axes, panel)
    lines, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=legend_columns, frameon=False, handlelength=3)
    return figure


def kept_maps(rows: Sequence[Measurement], task: BenchTask, title: str) -> Figure | None:
    """For each row that can tell, which positions each head of each block held. Each method starts a new line."""
    lines = []
    for curve in _by_curve([row for row in rows if row.kept is not None]):
        lines += [curve[start : start + _MAPS_IN_A_ROW] for start in range(0, len(curve), _MAPS_IN_A_ROW)]
    if not lines:
        return None
    width = max(map(len, lines))
    figure = Figure(figsize=(max(7, 1.2 + 3.2 * width), 1 + 2.1 * len(lines)), layout="constrained")
    figure.suptitle(
        f"{title}: what each KV head kept" + ("\nTriangles mark the passkeys" if task.key_positions else "")
    )
    grid = figure.subplots(len(lines), width, squeeze=False, sharey=True)
    for line, line_of_axes in zip(lines, grid, strict=True):
        line_of_axes[0].set_ylabel("Block")
        for axes, row in itertools.zip_longest(line_of_axes, line):
            if row is None or row.kept is None:
                axes.set_visible(False)
                continue
            image = _draw_map(axes, row.kept, task)
            name = f"{_name(row.setting, row.setting.label)}: {row.cache_bytes / 1e6:.2f} MB"
            axes.set_title(textwrap.fill(name, _MAP_TITLE_WIDTH), size=9, pad=10)
    figure.supxlabel("Position in the text", size=10)
    shrink = min(1, 2 / len(lines))
    figure.colorbar(image, ax=grid, label="Entries kept", format=PercentFormatter(1), shrink=shrink, aspect=30)
    return figure


def bars(rows: Sequence[Measurement], title: str) -> Figure:
    """The table, with a panel of bars for each column."""
    columns = [column for column in (*COLUMNS, ANSWERS) if any(column.value(row) is not None for row in rows)]
    across = math.ceil(len(columns) / 2)
    figure = Figure(figsize=(2 + 3 * across, 2.2 + 0.45 * len(rows)), layout="constrained")
    figure.suptitle(title)
    colours = _colours(rows)
    grid = figure.subplots(2, across, sharey=True)
    for axes, column in itertools.zip_longest(grid.flat, columns):
        if column is None:
            axes.set_visible(False)
            continue
        values = [column.value(row) or 0 for row in rows]
        drawn = axes.barh(range(len(rows)), values, color=[colours[_method(row.setting)] for row in rows])
        axes.bar_label(drawn, [column.text(row) for row in rows], padding=3, fontsize=9)
        axes.set_title(f"{column.title} ({column.better} is better)", size=10, loc="left")
        axes.set_xlim(0, 1.3 * (max(values) or 1))  # with room for the longest bar's label
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0, 0].set_yticks(range(len(rows)), [row.setting.label for row in rows])
    grid[0, 0].set_ylim(len(rows) - 0.4, -0.6)
    return figure


def _panels(row: Measurement) -> list[_Panel]:
    """The panels that the run has figures for."""
    panels = []
    if row.passkey_replies:
        title = f"Passkeys found, of {len(row.passkey_replies)}"
        panels.append(_Panel(title, lambda row: row.passkey_accuracy, is_share=True))
    if row.replies:
        answers = _Panel(
            f"Right answers, of {len(row.replies)}",
            ANSWERS.value,
            is_share=True,
            nbytes=lambda row: row.context_cache_bytes,
            bytes_title="Cache MB, the mean for a context",
        )
        panels.append(answers)
    if row.divergences_after:
        title = "KL divergence on the text that follows"
        return [*panels, _Panel(title, lambda row: row.kl_divergence_after, is_share=False)]
    return [*panels, _Panel("KL divergence on the text", lambda row: row.kl_divergence, is_share=False)]


def _draw_curves(axes: Axes, panel: _Panel, rows: Sequence[Measurement]) -> None:
    colours = _colours(rows)
    dtypes = list(dict.fromkeys(row.setting.kv_dtype for row in rows if not row.setting.is_exact))
    for curve in _by_curve(rows):
        setting = curve[0].setting
        points = [((panel.nbytes(row) or 0) / 1e6, panel.value(row) or 0, row.setting.kv_dtype) for row in curve]
        points.sort()
        megabytes, values, names = zip(*points, strict=True)
        style: dict[str, Any] = {"color": colours[_method(setting)], "clip_on": False, "markersize": 5}
        if setting.is_exact:
            style |= {"label": "exact", "marker": "D", "linewidth": 1, "zorder": 3}
            for x, y, name in zip(megabytes, values, names, strict=True):
                axes.annotate(name, (x, y), xytext=(0, 6), textcoords="offset points", ha="center", size=8)
        else:
            style["label"] = _name(setting, f"{setting.method} {setting.kv_dtype}")
            style["marker"] = "o" if setting.compress else "s"
            style["linestyle"] = _LINE_STYLES[dtypes.index(setting.kv_dtype) % len(_LINE_STYLES)]
        axes.plot(megabytes, values, **style)


def _set_axes(axes: Axes, panel: _Panel) -> None:
    axes.set_title(f"{panel.title} ({'higher' if panel.is_share else 'lower'} is better)", size=10, loc="left")
    axes.set_xlabel(panel.bytes_title)
    axes.set_xscale("log")
    left, right = axes.get_xlim()
    axes.set_xlim(left / 1.15, right * 1.15)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if right > 5 * left else MaxNLocator(5))
    axes.xaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.xaxis.set_minor_formatter(NullFormatter())
    if panel.is_share:
        axes.set_ylim(-0.03, 1.08)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        highest = axes.dataLim.ymax
        axes.set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.4)
        axes.set_yticks([0, *(step * 10.0**power for power in range(-2, 3) for step in (1, 2, 5))])
        axes.set_ylim(-0.1 * _LINEAR_BELOW, 1.3 * max(highest, _LINEAR_BELOW))
        axes.yaxis.set_major_formatter(_PLAIN_NUMBERS)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_map(axes: Axes, kept: KeptMap, task: BenchTask) -> Any:
    heads = len(kept.blocks)
    extent = (0, len(task.context), heads, 0)
    image = axes.imshow(kept.shares, "Blues", aspect="auto", interpolation="nearest", vmin=0, vmax=1, extent=extent)
    blocks = list(dict.fromkeys(kept.blocks))
    named = blocks[:: math.ceil(len(blocks) / 6)]
    middles = [kept.blocks.index(block) + kept.blocks.count(block) / 2 for block in named]
    axes.set_yticks(middles, map(str, named))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(labelsize=8)
    for position in task.key_positions:
        axes.plot(position, 1.03, "v", color="C3", ms=4, clip_on=False, transform=axes.get_xaxis_transform())
    return image


def _method(setting: CacheSetting) -> tuple[str | None, str | None]:
    return setting.kv_cache, setting.compress


def _name(setting: CacheSetting, label: str) -> str:
    """Marks the label of a bounded cache, since a compressor may have the same name."""
    return label if setting.kv_budget is None else f"{label}, bounded"


def _by_curve(rows: Sequence[Measurement]) -> list[list[Measurement]]:
    """Groups the rows: first one curve for all the exact cache's types, then one for each other method and type."""
    curves: dict[object, list[Measurement]] = {}
    for row in sorted(rows, key=lambda row: not row.setting.is_exact):
        key = None if row.setting.is_exact else (_method(row.setting), row.setting.kv_dtype)
        curves.setdefault(key, []).append(row)
    return list(curves.values())


def _colours(rows: Sequence[Measurement]) -> dict[tuple[str | None, str | None], str]:
    methods = dict.fromkeys(_method(row.setting) for row in rows if not row.setting.is_exact)
    return {(None, None): "0.15"} | {method: f"C{index}" for index, method in enumerate(methods)}
