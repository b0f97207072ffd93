"""Tokens a second beside llama.cpp, or beside another checkout of litcache. docs/speed.md has the method."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jsonargparse import auto_cli

HERE = Path(__file__).resolve().parent


class Work(NamedTuple):
    """What one row times: the steps after the prompt, or with no steps, the prompt itself."""

    prompt: int
    steps: int
    sequences: int = 1
    variant: str = "dense"  # or "sliding", "shared", "python", a `kv_dtype` of codes, or the name of a bounded cache

    @property
    def is_beside_dense(self) -> bool:
        return self.variant not in ("dense", "shared")


# The rows that llama.cpp can do too.
PEER_WORK = {
    "decode": Work(1, 32),
    "deep": Work(4096, 32),
    "deep_int8": Work(4096, 32, variant="int8"),
    "batch": Work(1, 16, sequences=8),
    "prefill": Work(512, 0),
    "long_prefill": Work(4096, 0),
}
WORK = PEER_WORK | {
    **{name: Work(512, 0, variant=name) for name in ("sliding", "window", "h2o", "snapkv", "python")},
    "deep_int4": Work(4096, 32, variant="int4"),
    "python_decode": Work(512, 32, variant="python"),
    "shared": Work(4096, 16, sequences=8, variant="shared"),
}
GGUF_SUFFIXES = {"16-bit": "", "lossless": "", "int8": "-Q8_0", "int4": "-Q4_0", "Q4_K_M": "-Q4_K_M"}
ROUNDED_AT_LOAD = ("16-bit", "lossless", "int8", "int4")  # at any other width, both sides read the same file
WARM_UP_TOKENS = 512  # the longest prompt that either side warms up with
PAUSE_SECONDS = 0.1  # for the threads of the side that ran last to stop spinning


class Worker:
    """A process of speed_worker.py, which keeps the model loaded with the litcache of one checkout."""

    def __init__(self, checkout: Path, process: subprocess.Popen) -> None:
        self._checkout = checkout
        self._process = process

    def run(self, work: Work) -> dict:
        """It stops the benchmark rather than time the wrong code."""
        time.sleep(PAUSE_SECONDS)
        print(json.dumps(work._asdict()), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"The worker for {self._checkout} failed.")
        result = json.loads(line)
        if Path(result["package"]).parents[1] != self._checkout:
            sys.exit(f"The worker for {self._checkout} imported {result['package']}. Uninstall that litcache.")
        if result["backend"] != "native":
            sys.exit(f"{self._checkout} ran on the {result['backend']} backend. Build its kernels into litcache/ops.")
        return result

    def speed(self, work: Work) -> float:
        return self.run(work)["speed"]

    def warm_up(self, work: Work) -> None:
        self.run(work._replace(prompt=min(work.prompt, WARM_UP_TOKENS)))


@contextmanager
def start_worker(checkout: Path, model: str, width: str) -> Iterator[Worker]:
    command = [sys.executable, HERE / "speed_worker.py", model, width, str(torch.get_num_threads())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(HERE.parent / "extensions")])}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        yield Worker(checkout, process)


def llama_cpp_settings(work: Work) -> list[str]:
    """The flags among which llama.cpp gets its best. Beside our int8 cache it may use its own, or 16 bits."""
    settings = ["-fa 0", "-fa 1"]
    if work.variant == "int8":
        settings += ["-fa 0 -ctk q8_0", "-fa 1 -ctk q8_0 -ctv q8_0"]
    return settings


def llama_cpp_speed(binaries: Path, gguf: Path, work: Work, setting: str) -> float:
    program, field = "llama-bench", "avg_ts"
    if work.sequences > 1:
        program, field = "llama-batched-bench", "speed_tg"
        flags = f"-c 2048 -npp {work.prompt} -ntg {work.steps} -npl {work.sequences} --output-format jsonl"
    elif work.steps:
        depth = 0 if work.prompt == 1 else work.prompt
        flags = f"-p 0 -d {depth} -n {work.steps} -r 1 -o jsonl"
    elif work.prompt > WARM_UP_TOKENS:  # its own warm-up would read the whole prompt once more
        flags = f"--no-warmup -p {WARM_UP_TOKENS},{work.prompt} -n 0 -r 1 -o jsonl"
    else:
        flags = f"-p {work.prompt} -n 0 -r 1 -o jsonl"
    command = [binaries / program, "-m", gguf, "-t", torch.get_num_threads(), *setting.split(), *flags.split()]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    *_, line = (line for line in (result.stdout + result.stderr).splitlines() if field in line)
    return json.loads(line[line.index("{") :])[field]


def bandwidth() -> float:
    """Bytes a second, reading a buffer far larger than any cache: the better of two of PyTorch's kernels."""
    buffer = torch.from_numpy(np.ones((2**18, 2**10), np.float32))  # NumPy asks for huge pages
    best = 0.0
    for read in (buffer.sum, lambda: buffer @ buffer[0]) * 2:
        start = time.perf_counter()
        read()
        best = max(best, buffer.nbytes / (time.perf_counter() - start))
    return best


def beside_llama_cpp(worker: Worker, binaries: Path, gguf: Path, row: str, runs: int) -> dict[str, float]:
    """Times both engines in turns. Each turn tries llama.cpp's settings, and ours runs after the first of them."""
    work = WORK[row]
    ours = []
    limits = []
    theirs = {setting: [] for setting in llama_cpp_settings(work)}
    worker.warm_up(work)
    for _ in range(runs):
        first, *others = theirs
        theirs[first].append(llama_cpp_speed(binaries, gguf, work, first))
        ours.append(worker.run(work))
        if row == "decode" and "bytes" in ours[-1]:
            limits.append(bandwidth())
        for setting in others:
            theirs[setting].append(llama_cpp_speed(binaries, gguf, work, setting))
        # A setting that is a fifth behind in the first run is not run again.
        best = max(speeds[0] for speeds in theirs.values())
        theirs = {setting: speeds for setting, speeds in theirs.items() if speeds[0] > 0.8 * best}
    result = {
        "litcache": statistics.median(run["speed"] for run in ours),
        "llama.cpp": max(map(statistics.median, theirs.values())),
    }
    if limits:
        result["read"] = result["litcache"] * ours[-1]["bytes"]
        result["bandwidth"] = statistics.median(limits)
    return result


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    """The ratio of the two speeds in each run, which were measured moments apart."""
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def beside_checkouts(workers: dict[str, Worker], row: str, runs: int) -> dict[str, float]:
    """The sides take turns to go first. A variant is also compared with the same side's dense cache."""
    work = WORK[row]
    speeds = {side: [] for side in workers}
    dense_speeds = {side: [] for side in workers}
    for worker in workers.values():
        worker.warm_up(work)
        if work.is_beside_dense:
            worker.warm_up(work._replace(variant="dense"))
    order = list(workers)
    for _ in range(runs):
        for side in order:
            speeds[side].append(workers[side].speed(work))
            if work.is_beside_dense:
                dense_speeds[side].append(workers[side].speed(work._replace(variant="dense")))
        order.reverse()

    result = {side: statistics.median(speeds[side]) for side in workers}
    if "baseline" in workers:
        to_baseline = ratios(speeds["litcache"], speeds["baseline"])
        result |= {"ratio": statistics.median(to_baseline), "lowest": min(to_baseline), "highest": max(to_baseline)}
    if work.is_beside_dense:
        for side in workers:
            result[f"{side}_to_dense"] = statistics.median(ratios(speeds[side], dense_speeds[side]))
    return {name: round(value, 3) for name, value in result.items()}


def main(
    model: str,
    gguf: Path | None = None,
    llama_cpp: Path | None = None,
    baseline: Path | None = None,
    rows: tuple[str, ...] = ("decode", "deep", "batch", "prefill"),
    widths: tuple[str, ...] = ("16-bit", "int8", "int4"),
    runs: int = 5,
    threads: int = torch.get_num_threads(),
) -> None:
    """Prints a line of JSON for each row and width. plot.py turns those beside llama.cpp into a table and a plot.

    Args:
        model: A Hugging Face id or folder.
        gguf: The same model as F16, as in smol.gguf, with smol-Q8_0.gguf and smol-Q4_0.gguf beside it.
        llama_cpp: The folder of llama-bench and llama-batched-bench.
        baseline: Another checkout of litcache, with its kernels built, to compare with instead of llama.cpp.
        rows: Of decode, deep, deep_int8, batch, prefill and long_prefill. Without llama.cpp, also deep_int4, sliding,
            window, h2o, snapkv, python, python_decode and shared.
        widths: Of 16-bit, lossless, int8 and int4. With llama.cpp also Q4_K_M: both read smol-Q4_K_M.gguf.
    """
    known_rows = PEER_WORK if llama_cpp else WORK
    if not set(rows) <= set(known_rows):
        sys.exit(f"The rows are {', '.join(known_rows)}.")
    known_widths = GGUF_SUFFIXES if llama_cpp else ROUNDED_AT_LOAD
    if not set(widths) <= set(known_widths):
        sys.exit(f"The widths are {', '.join(known_widths)}.")
    if bool(gguf) != bool(llama_cpp) or (llama_cpp and baseline):
        sys.exit("Give both --gguf and --llama_cpp, or --baseline, or none of them.")
    torch.set_num_threads(threads)
    checkouts = {"litcache": HERE.parent}
    if baseline:
        checkouts["baseline"] = baseline.resolve()
    name = gguf.stem if gguf else Path(model).name
    for width in widths:
        peer_file = gguf and gguf.with_stem(gguf.stem + GGUF_SUFFIXES[width])
        source = (model, width) if width in ROUNDED_AT_LOAD else (str(peer_file), "16-bit")
        with ExitStack() as stack:
            workers = {side: stack.enter_context(start_worker(path, *source)) for side, path in checkouts.items()}
            for row in rows:
                if llama_cpp:
                    result = beside_llama_cpp(workers["litcache"], llama_cpp, peer_file, row, runs)
                else:
                    result = beside_checkouts(workers, row, runs)
                print(json.dumps({"model": name, "work": row, "width": width} | result), flush=True)


if __name__ == "__main__":
    auto_cli(main)
