"""Finetunes on the E2E data with default settings, and scores the slots that the result extracts."""

import re
import subprocess
import sys
from pathlib import Path

from common import SMOL
from data import e2e_file, read_rows
from jsonargparse import auto_cli

from litcache import LLM


def slots(text: str) -> set[tuple[str, str]]:
    """The pairs in a text such as "name[The Mill], area[riverside]"."""
    return {(name.strip(), value) for name, value in re.findall(r"([^,\[\]]+)\[([^\]]*)\]", text)}


def slot_f1(model: str | Path, rows: list[dict[str, str]]) -> float:
    """The F1 score over the slots of all rows together. A slot is right if its name and value are exact."""
    replies = LLM.load(model).generate([row["ref"] for row in rows], max_new_tokens=80)
    pairs = [(slots(reply), slots(row["mr"])) for reply, row in zip(replies, rows, strict=True)]
    right = sum(len(found & true) for found, true in pairs)
    found_or_true = sum(len(found) + len(true) for found, true in pairs)
    return 2 * right / found_or_true


def main(
    out_dir: Path,
    train: Path | None = None,
    val: Path | None = None,
    model: str = SMOL,
    method: str = "lora",
    steps: int = 120,
    score_base: bool = True,
) -> None:
    """
    Args:
        train: A CSV file with the columns ref and mr. By default it is the E2E training split.
        val: One to score. By default it is the E2E validation split.
    """
    train = train or e2e_file("train")
    rows = read_rows(val or e2e_file("val"))
    if score_base:
        print(f"Before: slot F1 {slot_f1(model, rows):.3f}", flush=True)
    flags = ["--data", train, "--prompt_column", "ref", "--response_column", "mr", "--method", method]
    flags += ["--out_dir", out_dir, "--train.max_steps", steps, "--train.global_batch_size", 8]
    subprocess.run([sys.executable, "-m", "litcache", "finetune", model, *map(str, flags)], check=True)
    print(f"After: slot F1 {slot_f1(out_dir, rows):.3f}")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
