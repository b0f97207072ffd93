"""Decoding speed with a drafter, as a ratio to plain decoding of the same prompts in the same run."""

import tempfile
from pathlib import Path

from common import SMOL, print_header
from data import e2e_file, read_rows, read_text
from jsonargparse import auto_cli

from litcache import LLM, Completion

COLUMNS = ["Prompts", "Drafter", "Tokens a step", "Tokens a second", "Ratio", "Same reply"]
OPEN_ENDED = ["Tell a story about a lighthouse.", "Why is the sky blue?", "Give me advice for a job interview."]


def decoded_tokens(replies: list[Completion]) -> int:
    """The first token of each reply comes from its prefill, and is not counted."""
    return sum(len(reply.token_ids) - 1 for reply in replies)


def speed(replies: list[Completion]) -> float:
    return decoded_tokens(replies) / sum(reply.decode_seconds for reply in replies)


def compare(
    title: str,
    model: str | Path,
    drafts: dict[str, str | Path],
    prompts: list[str],
    length: int,
    draft_tokens: int | None = None,
) -> None:
    """Prints a row for each drafter. They take each prompt in turn, so a change in the machine's speed affects all."""
    llms = {"plain": LLM.load(model)}
    llms |= {name: LLM.load(model, draft=draft, draft_tokens=draft_tokens) for name, draft in drafts.items()}
    replies = {name: [] for name in llms}
    for prompt in prompts:
        for name, llm in llms.items():
            replies[name].append(llm.complete(prompt, max_new_tokens=length))
    plain = replies["plain"]
    for name, drafted in replies.items():
        per_step = decoded_tokens(drafted) / sum(reply.steps for reply in drafted)
        same = [a for a, b in zip(drafted, plain, strict=True) if a.token_ids == b.token_ids]
        ratio = speed(drafted) / speed(plain)
        agreement = f"{len(same)} of {len(plain)}"
        cells = [title, name, f"{per_step:.2f}", f"{speed(drafted):.0f}", f"{ratio:.2f}x", agreement]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(finetune: Path, drafter: Path, val: Path | None = None, text: Path | None = None, rows: int = 200) -> None:
    """
    Args:
        finetune: What benchmarks/e2e.py leaves.
        drafter: What `litcache train_draft` makes for that.
        val: A CSV file whose column ref has the prompts. By default it is the E2E validation split.
        text: A UTF-8 file with passages to copy. By default it is the novel.
    """
    print_header(*COLUMNS)
    prompts = [row["ref"] for row in read_rows(val or e2e_file("val"))][:rows]
    compare("E2E", finetune, {"DFlash": drafter, "ngram": "ngram"}, prompts, 80)

    paragraphs = [" ".join(paragraph.split()) for paragraph in read_text(text).split("\n\n")]
    passages = [paragraph for paragraph in paragraphs if 400 < len(paragraph) < 700][:3]
    tasks = ("Repeat this text exactly:", "Fix any spelling mistakes in this text:")
    prompts = [f"{task}\n\n{passage}" for task in tasks for passage in passages]
    compare("Copying and editing", SMOL, {"ngram": "ngram"}, prompts, 128)

    with tempfile.TemporaryDirectory() as folder:
        LLM.load(SMOL, init="random", precision="bf16-true").save(folder)
        bad = {"ngram": "ngram", "The E2E drafter": drafter, "A random model of the same size": folder}
        compare("Open-ended", SMOL, bad, OPEN_ENDED, 128)


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
