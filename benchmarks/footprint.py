"""Time to the first token and peak memory, each in new processes. Linux only."""

import json
import statistics
import subprocess
import sys
import time

from common import print_header
from jsonargparse import auto_cli

PEAK = """
import json, resource, sys
from litcache import LLM
llm = LLM.load(sys.argv[1], distribute=None)
llm.complete([100 + i % 900 for i in range(int(sys.argv[2]))], max_new_tokens=8, ignore_eos=True)
pool = llm.session.executor().pool
weights = sum(weight.nbytes for weight in llm.model.parameters())
sizes = [weights, pool.nbytes(), pool.bytes_in_checkpoints(pool.sequences)]
print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, *sizes]))
"""


def seconds_to_output(*arguments: str) -> float:
    """From starting Python with these arguments to the first byte that it prints."""
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, **pipes) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{arguments} printed nothing")
        return time.perf_counter() - start


def main(model: str, runs: int = 5, lengths: tuple[int, ...] = (410, 4096)) -> None:
    generate = ["-m", "litcache", "generate", model, "--prompt", "What do llamas eat?", "--max_new_tokens", "1"]
    extra = []
    for _ in range(runs):
        baseline = seconds_to_output("-uc", "import torch; print()")
        extra.append(seconds_to_output(*generate) - baseline)
    extra.sort()
    print(f"First token after `import torch`: {statistics.median(extra):.2f} s ({extra[0]:.2f} to {extra[-1]:.2f})\n")
    print_header("Prompt", "Peak MB", "Weights", "Caches", "Of which checkpoints", "The rest")
    for length in lengths:
        output = subprocess.check_output([sys.executable, "-c", PEAK, model, str(length)])
        peak, weights, caches, checkpoints = json.loads(output)
        cells = [round(size / 1e6) for size in (peak, weights, caches, checkpoints, peak - weights - caches)]
        print(f"| {length} | {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    auto_cli(main, description=__doc__)
