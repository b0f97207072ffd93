"""A table and a plot of the lines that speed.py prints."""

import json
from pathlib import Path

from jsonargparse import auto_cli
from matplotlib.figure import Figure

NAMES = {"decode": "decode", "deep": "decode after 4,096 tokens", "batch": "8 sequences", "prefill": "prefill"}


def main(results: Path, picture: Path) -> None:
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    widths, rows = list(dict.fromkeys(line["width"] for line in lines)), {}
    for line in sorted(lines, key=lambda line: list(NAMES).index(line["work"])):
        rows.setdefault(f"{line['model']}, {NAMES[line['work']]}", {})[line["width"]] = line
    print(f"| Work | {' | '.join(widths)} |\n" + "|---" * (1 + len(widths)) + "|")
    for name, row in rows.items():
        pairs = [(row[width]["litcache"], row[width]["llama.cpp"]) for width in widths]
        print(f"| {name} | {' | '.join(f'**{a / b:.2f}x** ({a:.1f} / {b:.1f})' for a, b in pairs)} |")
    for name, row in rows.items():
        if all("read" in line for line in row.values()):
            pairs = [(row[width]["read"], row[width]["bandwidth"]) for width in widths]
            print(
                f"| {name}: share of bandwidth | {' | '.join(f'{a / b:.0%} of {b / 1e9:.1f} GB/s' for a, b in pairs)} |"
            )

    figure = Figure(figsize=(8, 1.2 + 0.6 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(widths)
    for index, width in enumerate(widths):
        ratios = [row[width]["litcache"] / row[width]["llama.cpp"] for row in rows.values()]
        places = [place - 0.4 + (index + 0.5) * height for place in range(len(rows))]
        axes.bar_label(axes.barh(places, ratios, height, label=width), fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel("Tokens a second, as a ratio to llama.cpp at the same width")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    auto_cli(main)
