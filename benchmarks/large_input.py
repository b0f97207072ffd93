"""Time and memory on large input: starting to train on text and on JSONL, and refusing a huge prompt. Linux only.

Each case runs in a new process. Once the model is loaded and has run, the process's address space is capped, and
its figures count from there. Training counts as started when its first step is done and saved.
"""

import itertools
import json
import random
import re
import resource
import string
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from common import SMOL, in_new_process
from jsonargparse import auto_cli

from litcache import LLM, LitCacheError

MEGABYTE = 10**6
ONE_STEP = {"val_split_fraction": 0, "train": {"max_steps": 1, "global_batch_size": 1}, "eval": {"max_new_tokens": 0}}
COMMON_WORDS = "the of and to in a is that for it with as was on be by at this from or have not are but which"


class Cost(NamedTuple):
    """What a case took, beyond what the loaded model had."""

    cpu_seconds: float
    wall_seconds: float
    peak_bytes: int


class Setup(NamedTuple):
    """The model of every case, and the address space that a case may add to it."""

    config: str
    tokenizer: str
    cap_bytes: int


def sentences() -> Iterator[str]:
    """Sentences of common words and made-up ones, a few of them accented, without end."""
    generator = random.Random(0)
    letters = string.ascii_lowercase + "é"
    made_up = ["".join(generator.choices(letters, k=generator.randint(3, 9))) for _ in range(2000)]
    words = COMMON_WORDS.split() * 240 + made_up
    while True:
        yield " ".join(generator.choices(words, k=generator.randint(8, 24))).capitalize() + "."


def write_data(path: Path, size: int) -> Path:
    """Writes paragraphs, or as JSONL conversations of two turns, until the file has `size` bytes."""
    source = sentences()

    def paragraph() -> str:
        return " ".join(itertools.islice(source, 3))

    with path.open("wb") as file:
        while file.tell() < size:
            if path.suffix == ".jsonl":
                messages = [{"role": role, "content": paragraph()} for role in ("user", "assistant") * 2]
                file.write(f"{json.dumps({'messages': messages}, ensure_ascii=False)}\n".encode())
            else:
                file.write(f"{paragraph()}\n\n".encode())
    return path


def status_bytes(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job, cap_bytes: int) -> Cost:
    limit = status_bytes("VmSize") + cap_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    resident = status_bytes("VmRSS")
    cpu = time.process_time()
    wall = time.perf_counter()
    job()
    return Cost(time.process_time() - cpu, time.perf_counter() - wall, status_bytes("VmHWM") - resident)


def start_training(setup: Setup, data: Path) -> Cost:
    llm = LLM.load(setup.config, "random", setup.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        # A first run takes the imports and the threads, which would hide how the rest grows.
        llm.finetune([{"prompt": "Hi", "completion": "Hello"}], Path(folder, "first"), **ONE_STEP)
        return measure(lambda: llm.finetune(data, Path(folder, "second"), **ONE_STEP), setup.cap_bytes)


def refuse_prompt(setup: Setup, data: Path) -> Cost:
    llm = LLM.load(setup.config, "random", setup.tokenizer)
    llm.generate("Hi", max_new_tokens=1)
    prompt = data.read_text("utf-8")

    def ask() -> None:
        try:
            llm.generate(prompt)
        except LitCacheError as error:
            assert "no room for a reply" in str(error), error
        else:
            raise AssertionError("The prompt was not refused.")

    return measure(ask, setup.cap_bytes)


def report(title: str, case, setup: Setup, data: Path) -> Cost:
    cost = in_new_process(case, setup, data)
    peak = cost.peak_bytes / MEGABYTE
    print(f"{title}: {cost.cpu_seconds:.2f} s of CPU, {cost.wall_seconds:.2f} s, {peak:.0f} MB at the peak", flush=True)
    return cost


def main(
    small: float = 10,
    large: float = 100,
    prompt: float = 50,
    cap: float = 2000,
    config: str = "gdn2-hybrid-tiny",
    tokenizer: str = SMOL,
) -> None:
    """
    Args:
        small: The size of the smaller training files, in MB.
        large: That of the larger ones.
        prompt: That of the prompt.
        cap: The MB of address space that a case may add to the loaded model's.
        config: A built-in config. It is small, so that the figures are those of the input.
        tokenizer: A Hugging Face id or a folder, which also gives the chat template.
    """
    setup = Setup(config, tokenizer, int(cap * MEGABYTE))
    with tempfile.TemporaryDirectory() as folder:
        data = write_data(Path(folder, "prompt.txt"), int(prompt * MEGABYTE))
        report(f"Refusing a prompt of {prompt:g} MB", refuse_prompt, setup, data)
        for name in ("data.txt", "data.jsonl"):
            costs = []
            for size in (small, large):
                data = write_data(Path(folder, name), int(size * MEGABYTE))
                costs.append(report(f"Training on {size:g} MB of {name}", start_training, setup, data))
            cpu, wall, peak = (more / less for less, more in zip(*costs, strict=True))
            print(
                f"  {large / small:g}x the input: {cpu:.1f}x the CPU time, {wall:.1f}x the time, {peak:.1f}x the peak"
            )


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
