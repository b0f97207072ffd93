"""Tokens a second beside llama.cpp, at the same width of weights. docs/performance.md has the method."""

import json
import random
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jsonargparse import auto_cli

from litcache import LLM


class Work(NamedTuple):
    prompt: int
    steps: int  # none: the prompt is what is timed
    sequences: int = 1


WORK = {
    "decode": Work(1, 32),
    "deep": Work(4096, 32),
    "batch": Work(1, 16, sequences=8),
    "prefill": Work(512, 0),
}
GGUF_SUFFIXES = {"16-bit": "", "int8": "-Q8_0", "int4": "-Q4_0"}


def litcache_speed(llm: LLM, work: Work) -> float:
    prompts = [random.choices(range(100, 1000), k=work.prompt) for _ in range(work.sequences)]
    reply = llm.complete(prompts, max_new_tokens=work.steps + 1, ignore_eos=True)[0]
    return work.sequences * reply.steps / reply.decode_seconds if work.steps else work.prompt / reply.prefill_seconds


def llama_cpp_speed(binaries: Path, gguf: Path, work: Work, flash_attention: int) -> float:
    if work.sequences > 1:
        program, field = "llama-batched-bench", "speed_tg"
        flags = f"-c 2048 -npp {work.prompt} -ntg {work.steps} -npl {work.sequences} --output-format jsonl"
    else:
        program, field = "llama-bench", "avg_ts"
        flags = f"-p 0 -d {work.prompt - (work.prompt == 1)}" if work.steps else f"-p {work.prompt}"
        flags += f" -n {work.steps} -r 1 -o jsonl"
    command = [binaries / program, "-m", gguf, "-t", torch.get_num_threads(), "-fa", flash_attention, *flags.split()]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    line = next(line for line in (result.stdout + result.stderr).splitlines() if field in line)
    return json.loads(line[line.index("{") :])[field]


def bandwidth(buffer: torch.Tensor) -> float:
    """Bytes a second, reading a buffer far larger than any cache: the better of two of PyTorch's kernels."""
    best = 0.0
    for read in (buffer.sum, lambda: buffer @ buffer[0]) * 2:
        start = time.perf_counter()
        read()
        best = max(best, buffer.nbytes / (time.perf_counter() - start))
    return best


def measure(llm: LLM, gguf: Path, llama_cpp: Path, row: str, runs: int, buffer: torch.Tensor) -> dict[str, float]:
    work, ours, limits, theirs = WORK[row], [], [], defaultdict(list)
    litcache_speed(llm, work._replace(prompt=min(work.prompt, 64)))
    for _ in range(runs):
        # A setting of llama.cpp that is a fifth behind in the first run is not run again.
        best = max((speeds[0] for speeds in theirs.values()), default=0)
        settings = [setting for setting in (0, 1) if not best or theirs[setting][0] > 0.8 * best]
        theirs[settings[0]].append(llama_cpp_speed(llama_cpp, gguf, work, settings[0]))
        ours.append(litcache_speed(llm, work))
        limits += [bandwidth(buffer)] if row == "decode" else []
        for setting in settings[1:]:
            theirs[setting].append(llama_cpp_speed(llama_cpp, gguf, work, setting))
    result = {"litcache": statistics.median(ours)}
    result["llama.cpp"] = max(statistics.median(speeds) for speeds in theirs.values() if len(speeds) == runs)
    if limits:
        read = sum(weight.nbytes for weight in llm.model.parameters()) + llm.memory.nbytes
        result |= {"read": result["litcache"] * read, "bandwidth": statistics.median(limits)}
    return result


def main(
    model: str,
    gguf: Path,
    llama_cpp: Path,
    rows: tuple[str, ...] = tuple(WORK),
    widths: tuple[str, ...] = tuple(GGUF_SUFFIXES),
    runs: int = 5,
    threads: int = torch.get_num_threads(),
) -> None:
    """Prints a line of JSON for each row and width, which plot.py turns into a table and a plot.

    Args:
        model: A Hugging Face id or folder.
        gguf: The same model as F16, as in smol.gguf, with smol-Q8_0.gguf and smol-Q4_0.gguf beside it.
        llama_cpp: The folder of llama-bench and llama-batched-bench.
    """
    torch.set_num_threads(threads)
    buffer = torch.from_numpy(np.ones((2**18, 2**10), np.float32))  # NumPy asks for huge pages
    for width in widths:
        llm = LLM.load(model, distribute=None, quantize=None if width == "16-bit" else width, prefix_reuse=False)
        for row in rows:
            result = measure(llm, gguf.with_stem(gguf.stem + GGUF_SUFFIXES[width]), llama_cpp, row, runs, buffer)
            print(json.dumps({"model": gguf.stem, "work": row, "width": width} | result), flush=True)


if __name__ == "__main__":
    auto_cli(main)
