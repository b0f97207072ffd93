"""A table and a plot of the lines that speed.py prints beside llama.cpp."""

import json
from pathlib import Path

from jsonargparse import auto_cli
from matplotlib.figure import Figure

NAMES = {
    "decode": "decode",
    "deep": "decode after 4,096 tokens",
    "deep_int8": "the same with an int8 cache",
    "batch": "8 sequences",
    "prefill": "prefill of 512",
    "long_prefill": "prefill of 4,096",
}

# For each model and work, the line of each width.
Rows = dict[str, dict[str, dict]]


def ratio(line: dict) -> float:
    return line["litcache"] / line["llama.cpp"]


def speed_cell(line: dict) -> str:
    return f"**{ratio(line):.2f}x** ({line['litcache']:.1f} / {line['llama.cpp']:.1f})"


def bandwidth_cell(line: dict) -> str:
    return f"{line['read'] / line['bandwidth']:.0%} of {line['bandwidth'] / 1e9:.1f} GB/s"


def print_table(rows: Rows, widths: list[str]) -> None:
    print(f"| Work | {' | '.join(widths)} |")
    print("|---" * (1 + len(widths)) + "|")
    for name, row in rows.items():
        cells = [speed_cell(row[width]) if width in row else "" for width in widths]
        print(f"| {name} | {' | '.join(cells)} |")
    for name, row in rows.items():
        cells = [bandwidth_cell(row[width]) if "read" in row.get(width, {}) else "" for width in widths]
        if any(cells):
            print(f"| {name}: share of bandwidth | {' | '.join(cells)} |")


def draw(rows: Rows, widths: list[str], picture: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.14 * len(widths) * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(widths)
    for index, width in enumerate(widths):
        lines = {place: row[width] for place, row in enumerate(rows.values()) if width in row}
        ratios = [ratio(line) for line in lines.values()]
        places = [place - 0.4 + (index + 0.5) * height for place in lines]
        bars = axes.barh(places, ratios, height, label=width)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel("Tokens a second, as a ratio to llama.cpp at the same width")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=100)


def main(results: Path, picture: Path) -> None:
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    widths = list(dict.fromkeys(line["width"] for line in lines))
    rows: Rows = {}
    for line in sorted(lines, key=lambda line: list(NAMES).index(line["work"])):
        name = f"{line['model']}, {NAMES[line['work']]}"
        rows.setdefault(name, {})[line["width"]] = line
    print_table(rows, widths)
    draw(rows, widths, picture)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
