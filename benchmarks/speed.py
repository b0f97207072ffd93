"""Tokens a second beside llama.cpp and transformers. docs/performance.md has the method."""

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


def litcache_speed(llm: LLM, work: Work) -> float:
    prompts = [random.choices(range(100, 1000), k=work.prompt) for _ in range(work.sequences)]
    reply = llm.complete(prompts, max_new_tokens=work.steps + 1, ignore_eos=True)[0]
    return work.sequences * reply.steps / reply.decode_seconds if work.steps else work.prompt / reply.prefill_seconds


def llama_cpp_speed(binaries: Path, gguf: Path, threads: int, work: Work, flash_attention: int) -> float:
    if work.sequences > 1:
        program, field = "llama-batched-bench", "speed_tg"
        flags = [
            "-c",
            2048,
            "-npp",
            work.prompt,
            "-ntg",
            work.steps,
            "-npl",
            work.sequences,
            "--output-format",
            "jsonl",
        ]
    else:
        program, field = "llama-bench", "avg_ts"
        flags = ["-p", 0, "-d", work.prompt - (work.prompt == 1)] if work.steps else ["-p", work.prompt]
        flags += ["-n", work.steps, "-r", 1, "-o", "jsonl"]
    command = [binaries / program, "-m", gguf, "-t", threads, "-fa", flash_attention, *flags]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    line = next(line for line in (result.stdout + result.stderr).splitlines() if field in line)
    return json.loads(line[line.index("{") :])[field]


@torch.inference_mode()
def transformers_speed(model: torch.nn.Module, work: Work) -> float:
    start = time.perf_counter()
    output = model(torch.randint(100, 1000, (work.sequences, work.prompt)), logits_to_keep=1)
    if not work.steps:
        return work.prompt / (time.perf_counter() - start)
    start, steps = time.perf_counter(), 8
    for _ in range(steps):
        output = model(output.logits.argmax(-1), past_key_values=output.past_key_values)
    return work.sequences * steps / (time.perf_counter() - start)


def bandwidth(buffer: torch.Tensor) -> float:
    """Bytes a second, reading a buffer far larger than any cache: the better of two of PyTorch's kernels."""
    best = 0.0
    for read in (buffer.sum, lambda: buffer @ buffer[0]) * 2:
        start = time.perf_counter()
        read()
        best = max(best, buffer.nbytes / (time.perf_counter() - start))
    return best


def main(
    model: str,
    gguf: Path,
    llama_cpp: Path,
    rows: tuple[str, ...] = tuple(WORK),
    runs: int = 5,
    threads: int = torch.get_num_threads(),
    with_transformers: bool = True,
) -> None:
    """
    Args:
        model: A Hugging Face id or folder.
        gguf: The same model as F16.
        llama_cpp: The folder of llama-bench and llama-batched-bench.
    """
    torch.set_num_threads(threads)
    llm = LLM.load(model, distribute=None, prefix_reuse=False)
    if with_transformers:
        from transformers import AutoModelForCausalLM

        peer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    buffer = torch.from_numpy(np.ones((2**18, 2**10), np.float32))  # NumPy asks for huge pages
    weight_bytes = sum(weight.nbytes for weight in llm.model.parameters())
    print("| Work | litcache | llama.cpp | Ratio | transformers | GB/s read | GB/s measured |\n" + "|---" * 7 + "|")
    for row in rows:
        work, results = WORK[row], defaultdict(list)
        litcache_speed(llm, work._replace(prompt=min(work.prompt, 64)))
        for _ in range(runs):
            results["fa0"].append(llama_cpp_speed(llama_cpp, gguf, threads, work, 0))
            results["ours"].append(litcache_speed(llm, work))
            results["bandwidth"].append(bandwidth(buffer))
            results["fa1"].append(llama_cpp_speed(llama_cpp, gguf, threads, work, 1))
            if with_transformers and row != "deep":
                results["transformers"].append(transformers_speed(peer, work))
        median = {name: statistics.median(values) for name, values in results.items()}
        ours, theirs = median["ours"], max(median["fa0"], median["fa1"])
        cells = [row, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}x"]
        cells.append(f"{median['transformers']:.1f}" if "transformers" in median else "")
        read = ours * (weight_bytes + llm.memory.nbytes * (row == "deep"))
        cells += [f"{x / 1e9:.1f}" if row in ("decode", "deep") else "" for x in (read, median["bandwidth"])]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    auto_cli(main)
