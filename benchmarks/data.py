"""Fetches the benchmarks' data from its publishers, at fixed commits. Run it to write all three files to out/data.

frankenstein.txt: Mary Shelley's novel, which is in the public domain, from Project Gutenberg's eBook 84.
e2e_train.csv, e2e_val.csv: restaurant descriptions (`ref`) with their slots (`mr`), from the E2E dataset of Jekaterina
    Novikova, Ondřej Dušek and Verena Rieser (2017), as cleaned by Ondřej Dušek, David M. Howcroft and Verena Rieser
    (2019). Its licence is CC BY-SA 4.0, which also covers these two files.
"""

import csv
import hashlib
import io
import random
import sys
import urllib.request
import warnings
from pathlib import Path

from litcache.files import replacing

FOLDER = Path(__file__).parents[1] / "out" / "data"
HOST = "https://raw.githubusercontent.com"

NOVEL_SOURCE = "gutenbergbooks/84/0d5131261bd46d96f6d63b3d62a8eb669f4ad1f1/84-0.txt"
NOVEL_BEGINNING = "Letter 1\n\n_To Mrs. Saville"
NOVEL_ENDING = "lost in darkness and distance.\n"

E2E_FOLDER = "tuetschek/e2e-cleaning/6ba5d7cc6afbdbf755a031f42a62e9fce2efaf26/cleaned-data"
E2E_SOURCES = [f"{E2E_FOLDER}/devel-fixed.no-ol.csv", f"{E2E_FOLDER}/test-fixed.csv"]
E2E_ROWS = {"train": slice(0, 4000), "val": slice(4000, 4200)}

# The SHA-256 of the files from which docs/performance.md has its figures.
E2E_MEASURED = {
    "train": "78e94b56d64eeb77a323f3899859e2bd3bb3c6785bb4e0b0cd99ad91a8b6ac83",
    "val": "923216039060534db7a9a358420ccf236771463f97db33c8fe530b6291b9e0d9",
}


def novel_file() -> Path:
    """The novel without its title, contents and Project Gutenberg's notices. It is fetched on first use."""
    path = FOLDER / "frankenstein.txt"
    if not path.exists():
        book = _fetch(NOVEL_SOURCE, path).replace("\r\n", "\n")
        _write(path, book[book.index(NOVEL_BEGINNING) : book.index(NOVEL_ENDING) + len(NOVEL_ENDING)])
    return path


def read_text(path: Path | None) -> str:
    """The text of a UTF-8 file, or with no path that of the novel."""
    return (path or novel_file()).read_text(encoding="utf-8")


def e2e_file(split: str) -> Path:
    """The split "train" or "val" of the E2E data. Both are made on first use."""
    paths = {name: FOLDER / f"e2e_{name}.csv" for name in E2E_ROWS}
    if not paths[split].exists():
        pairs = _shuffled_pairs([_fetch(source, paths[split]) for source in E2E_SOURCES])
        for name, rows in E2E_ROWS.items():
            table = io.StringIO()
            csv.writer(table, lineterminator="\n").writerows([("ref", "mr"), *pairs[rows]])
            _write(paths[name], table.getvalue())
            if hashlib.sha256(paths[name].read_bytes()).hexdigest() != E2E_MEASURED[name]:
                warnings.warn(f"{paths[name]} is not the very file that the docs' figures are from.", stacklevel=2)
    return paths[split]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _shuffled_pairs(tables: list[str]) -> list[tuple[str, str]]:
    """Each description with its slots, in a seeded order. A repeated one is taken once, so no two splits share it."""
    slots: dict[str, str] = {}
    for table in tables:
        for row in csv.DictReader(io.StringIO(table, newline="")):
            slots.setdefault(row["ref"], row["mr"])
    pairs = list(slots.items())
    random.Random(0).shuffle(pairs)
    return pairs


def _fetch(source: str, wanted: Path) -> str:
    url = f"{HOST}/{source}"
    print(f"Fetching {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return response.read().decode("utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot fetch {url}: {error}. Give the script a file of your own, or put one at {wanted}.")


def _write(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(text.encode())


if __name__ == "__main__":
    print(novel_file(), e2e_file("train"), e2e_file("val"), sep="\n")
