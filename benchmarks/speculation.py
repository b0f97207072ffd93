"""Decoding speed with a drafter, as a ratio to plain decoding of the same prompts in the same run."""

import csv
import tempfile
from pathlib import Path

from jsonargparse import auto_cli

from litcache import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPEN_ENDED = ["Tell a story about a lighthouse.", "Why is the sky blue?", "Give me advice for a job interview."]


def compare(title: str, model: str | Path, drafts: dict[str, str | Path], prompts: list[str], length: int) -> None:
    """The drafters take each prompt in turn, so that a change in the machine's speed affects all alike."""
    llms = {name: LLM.load(model, draft=draft) for name, draft in {"plain": None, **drafts}.items()}
    rounds = [[llm.complete(prompt, max_new_tokens=length) for llm in llms.values()] for prompt in prompts]
    plain = None
    for name, replies in zip(llms, zip(*rounds, strict=True), strict=True):
        tokens = sum(len(reply.token_ids) - 1 for reply in replies)
        speed = tokens / sum(reply.decode_seconds for reply in replies)
        plain, per_step = plain or speed, tokens / sum(reply.steps for reply in replies)
        same = sum(reply.token_ids == each[0].token_ids for reply, each in zip(replies, rounds, strict=True))
        cells = [title, name, f"{per_step:.2f}", f"{speed:.0f}", f"{speed / plain:.2f}x", f"{same} of {len(replies)}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(data: Path, finetune: Path, drafter: Path, rows: int = 200) -> None:
    """
    Args:
        data: The folder of e2e_val.csv and frankenstein.txt.
        finetune: What benchmarks/e2e.py leaves.
        drafter: What `litcache train_draft` makes for that.
    """
    print("| Prompts | Drafter | Tokens a step | Tokens a second | Ratio | Same reply |\n" + "|---" * 6 + "|")
    with (data / "e2e_val.csv").open(encoding="utf-8", newline="") as file:
        prompts = [row["ref"] for row in csv.DictReader(file)][:rows]
    compare("E2E", finetune, {"DFlash": drafter, "ngram": "ngram"}, prompts, 80)

    paragraphs = (" ".join(x.split()) for x in (data / "frankenstein.txt").read_text(encoding="utf-8").split("\n\n"))
    passages = [paragraph for paragraph in paragraphs if 400 < len(paragraph) < 700][:3]
    tasks = ("Repeat this text exactly:", "Fix any spelling mistakes in this text:")
    compare("Copying and editing", MODEL, {"ngram": "ngram"}, [f"{x}\n\n{y}" for x in tasks for y in passages], 128)

    with tempfile.TemporaryDirectory() as folder:
        LLM.load(MODEL, init="random", precision="bf16-true").save(folder)
        bad = {"ngram": "ngram", "The E2E drafter": drafter, "A random model of the same size": folder}
        compare("Open-ended", MODEL, bad, OPEN_ENDED, 128)


if __name__ == "__main__":
    auto_cli(main)
