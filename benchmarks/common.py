"""What several benchmarks need: the default model, two measures, a table's header, and new processes."""

import multiprocessing
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from litcache import Completion

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server(NamedTuple):
    """A running `litcache serve`, on the loopback address."""

    port: int
    pid: int


def decode_speed(reply: Completion) -> float:
    """The steps a second after the prompt was read. With no drafter, each step is one token."""
    return reply.steps / reply.decode_seconds


def kl_divergence(logprobs: torch.Tensor, exact: torch.Tensor) -> float:
    """The mean over the rows, which are log-probabilities of the next token."""
    return float(F.kl_div(logprobs, exact, reduction="batchmean", log_target=True))


def peak_bytes() -> int:
    """The most memory that this process has held. Linux counts it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def print_header(*titles: str) -> None:
    """Begins a Markdown table."""
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function in a process that has inherited no memory and no caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[Server]:
    """Starts the server on a free port, which it announces in its log."""
    command = [sys.executable, "-m", "litcache", "serve", model, "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(f"The server did not start.\n{Path(log.name).read_text()}")
                time.sleep(0.1)
            yield Server(int(address[1]), process.pid)
        finally:
            process.kill()
