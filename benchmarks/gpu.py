"""Runs the GPU tests, and then measures decoding on random weights. Start it with gpu.sh.

It must work where litcache is not installed, so it uses argparse, and nothing that needs the compiled kernels.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import gpu_rows
import torch

TEST_SECONDS = 480  # most of which go on compiling kernels
EXIT_SECONDS = 20  # for a row's process to end by itself

# Tokens a second on an H100, after 1,024 tokens, by shape and batch.
TARGETS = {
    "0.8B": {1: 1000, 8: 6000, 64: 15000},
    "8B": {1: 155, 8: 1100, 64: 5500},
    "35B-A3B": {1: 250, 8: 800, 64: 2000},
}


class NotMeasured(Exception):
    """A row raised, crashed or ran out of time. The message says which."""


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu.sh", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=gpu_rows.SHAPES, default=list(gpu_rows.SHAPES), help="The models.")
    add("--batches", nargs="+", type=positive, default=[1, 8, 64], help="Sequences that decode together.")
    add("--context", type=positive, default=1024, help="Tokens in each sequence before it decodes.")
    add("--steps", type=positive, default=64, help="The most steps that are timed.")
    add("--row_seconds", type=float, default=120, help="A row that takes longer, with its set-up, is given up.")
    add("--no_tests", action="store_true", help="Only run the benchmark.")
    add("--no_transformers", action="store_true", help="Leave out the comparison with transformers.")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="The CPU is only for trying this script.")
    add("--narrow", action="store_true", help="Keep the layers, heads and experts, but make each tiny.")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def run_tests() -> bool:
    """Whether they all passed in time."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/test_gpu.py"]
    environment = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    try:
        return subprocess.run(command, env=environment, timeout=TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nThe tests were stopped after {TEST_SECONDS} s.", flush=True)
        return False


def in_own_process(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function in a new process, so that no failure, even in a kernel, outlasts its row."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["gpu_rows"])  # PyTorch is then imported once for all rows
    receiver, sender = processes.Pipe(duplex=False)
    process = processes.Process(target=send_result, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise NotMeasured(f"over {seconds:g} s")
        result = receiver.recv()
        process.join(EXIT_SECONDS)  # killing it would leak the semaphores that libraries have made
    except EOFError:
        raise NotMeasured("its process failed") from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, NotMeasured):
        raise result
    return result


def send_result(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Any other exception ends the process, with its traceback."""
    try:
        sender.send(function(*arguments))
    except torch.OutOfMemoryError:
        sender.send(NotMeasured("out of memory"))


def print_decoding(shape: str, batch: int, bandwidth: float, options: argparse.Namespace) -> bool:
    """Prints one row of the table, and returns whether it could be measured."""
    config = gpu_rows.make_config(shape, options.narrow)
    work = gpu_rows.Decoding(batch, options.context, options.steps, seconds=options.row_seconds / 10)
    try:
        result = in_own_process(options.row_seconds, gpu_rows.measure_decoding, config, options.device, work)
    except NotMeasured as reason:
        print(f"| {shape} | {batch} | Not measured: {reason} | | | | | | |", flush=True)
        return False
    speed = batch / result.step_seconds
    limit = batch * bandwidth / result.step_bytes
    target = f"{TARGETS[shape][batch]:,}" if batch in TARGETS[shape] else ""
    cells = [
        shape,
        batch,
        f"{speed:,.1f}",
        f"{batch / result.loop_seconds:,.1f}",
        target,
        f"{limit:,.0f}",
        f"{speed / limit:.1%}",
        result.steps,
        result.backend,
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return True


def print_comparison(options: argparse.Namespace) -> bool:
    """Prints the speed beside transformers', and returns whether it could be measured."""
    config = gpu_rows.make_config("0.8B", options.narrow)
    arguments = (config, options.device, options.steps)
    try:
        ours, theirs = in_own_process(options.row_seconds, gpu_rows.compare_with_transformers, *arguments)
    except NotMeasured as reason:
        print(f"\n0.8B beside transformers: not measured: {reason}", flush=True)
        return False
    print(f"\n0.8B beside transformers: {ours / theirs:.2f}x ({ours:.1f} / {theirs:.1f} tokens a second)", flush=True)
    return True


def main() -> int:
    options = read_options()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device here. To try the script without one, add --device cpu --narrow.")
    succeeded = []
    if not options.no_tests:
        succeeded.append(run_tests())

    try:
        name, bandwidth = in_own_process(60, gpu_rows.measure_device, options.device)
    except NotMeasured as reason:
        sys.exit(f"The device's bandwidth could not be measured: {reason}.")
    print(f"\n{name} reads {bandwidth / 1e9:,.0f} GB/s. The context is {options.context:,} tokens.")
    print("Speeds are in tokens a second.\n")
    print("| Shape | Batch | GPT.step | Decode loop | Target | Bandwidth limit | Share | Steps timed | Backend |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    for shape in options.shapes:
        for batch in options.batches:
            succeeded.append(print_decoding(shape, batch, bandwidth, options))
    if "0.8B" in options.shapes and not options.no_transformers:
        succeeded.append(print_comparison(options))
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
