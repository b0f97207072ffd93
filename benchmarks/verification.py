"""What it costs to verify a draft: a tentative step whose last token is taken back, in single steps."""

import random
import statistics
import time

from jsonargparse import auto_cli

from litcache import LLM

CONTEXT = 64


def main(model: str, quantize: str | None = None, sizes: tuple[int, ...] = (2, 4, 8), runs: int = 25) -> None:
    """The sizes take turns, and each figure is the median of the ratios to the single step of the same turn."""
    llm = LLM.load(model, quantize=quantize)
    memory = llm.model.set_kv_caches()
    random.seed(0)

    def tokens(count: int) -> dict[int, list[int]]:
        return {0: random.choices(range(llm.config.vocab_size), k=count)}

    def seconds(size: int) -> float:
        start = time.perf_counter()
        llm.model.step(tokens(size), tentative=size > 1)
        if size > 1:
            memory.truncate(0, memory.length(0) - 1)
        return time.perf_counter() - start

    llm.model.step(tokens(CONTEXT))
    ratios = {size: [] for size in sizes}
    for _ in range(runs):
        for size in sizes:
            seconds(1)  # so that no work of the last draft is counted in the single step
            single = seconds(1)
            seconds(size)  # and so that the same work is counted in the draft
            ratios[size].append(seconds(size) / single)
    for size, each in ratios.items():
        print(f"{size} tokens: {statistics.median(each):.2f} single steps")


if __name__ == "__main__":
    auto_cli(main)
