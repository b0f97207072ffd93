"""What reusing a long document saves: time to the first token, and memory for many samples. See docs/performance.md."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from common import SMOL, print_header
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM

QUESTIONS = [
    "Who is writing, and to whom?",
    "Where does this part of the story take place?",
    "What is the mood of the text?",
]


def drop_from_page_cache(folder: Path) -> int:
    """Makes the next read of a folder go to the disk, where the system allows that. Returns the bytes in it."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in files)


def first_token(model: str, text: Path | None = None, tokens: int = 2048, runs: int = 3) -> None:
    """A new question on a document: cold, warm, and from the disk in a model that has just been loaded.

    Args:
        text: A UTF-8 file, of which the first `tokens` are the document. By default it is the novel.
    """
    tokenizer = LLM.load(model, distribute=None).tokenizer
    document = tokenizer.decode(tokenizer.encode(read_text(text))[:tokens])
    seconds = defaultdict(list)
    cached = {}

    def ask(llm: LLM, case: str, question: str) -> None:
        start = time.perf_counter()
        reply = llm.complete(f"{document}\n\n{question}", max_new_tokens=1)
        seconds[case].append(time.perf_counter() - start)
        cached[case] = f"{reply.cached_tokens} of {reply.prompt_tokens}"

    for _ in range(runs):
        llm = LLM.load(model)
        ask(llm, "Cold", QUESTIONS[0])
        ask(llm, "In the same process", QUESTIONS[1])
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM.load(model, cache_dir=folder)
        ask(llm, "Cold, with cache_dir", QUESTIONS[0])
        del llm
        first_run = set(Path(folder).rglob("*"))
        for _ in range(runs):
            megabytes = drop_from_page_cache(Path(folder)) / 1e6
            ask(LLM.load(model, cache_dir=folder), f"From cache_dir ({megabytes:.0f} MB)", QUESTIONS[2])
            for path in set(Path(folder).rglob("*")) - first_run:  # or the next run would know this question
                path.unlink()

    print_header("Question", "Seconds", "Cached tokens", "Sooner")
    cold = statistics.median(seconds["Cold"])
    for case, each in seconds.items():
        print(f"| {case} | {statistics.median(each):.2f} | {cached[case]} | {cold / statistics.median(each):.0f}x |")


def samples(model: str = SMOL, count: int = 64, tokens: int = 2000) -> None:
    """The bytes that samples of one prompt hold while they all run, beside one copy of the prompt."""
    llm = LLM.load(model, batch_size=count)
    prompt = [token % llm.config.vocab_size for token in range(tokens)]
    peak = 0

    def watch(ids, logits):
        nonlocal peak
        peak = max(peak, llm.memory.nbytes)
        return logits

    llm.complete(prompt, max_new_tokens=3, temperature=1.0, num_samples=count, logits_processor=watch, ignore_eos=True)
    llm.memory.reset()
    llm.model.step({0: prompt[:1]}, logits="none")
    own = llm.memory.nbytes  # a sample's state, and its first room for tokens
    llm.model.step({0: prompt[1:]}, logits="none")
    one_copy = llm.memory.nbytes
    print(
        f"{count} samples take {peak / 1e6:.0f} MB, of which {count * own / 1e6:.0f} are their own tokens and states."
    )
    print(f"The rest is {(peak - count * own) / one_copy:.2f} times one copy of the prompt ({one_copy / 1e6:.0f} MB).")


if __name__ == "__main__":
    auto_cli([first_token, samples])
