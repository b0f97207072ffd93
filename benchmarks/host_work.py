"""The host's time in a decode step on a GPU, measured with none: docs/gpu-performance.md has the method."""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from gpu_rows import make_config
from jsonargparse import auto_cli

from litcache import LLM, Config
from litcache.generate.options import GenerationOptions
from litcache.generate.sampling import Sampler
from litcache.runtime.runner import Runner

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import pretend_gpu
import tiny

SAMPLING = {
    "greedy": {"temperature": 0},
    "top-k and top-p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    "those and a penalty": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
}
WARM_UP_STEPS = 8


def step_seconds(llm: LLM, options: GenerationOptions, batch: int, steps: int) -> list[float]:
    """The time of each step of the decode loop, in which all replies get a token and its text."""
    loop = llm.session.loop
    requests = list(llm.session.job([[3 + number % 50] for number in range(batch)], options))
    loop.submit(requests)
    gc.freeze()  # as the server does, or a full collection would walk all of PyTorch
    times = []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        loop.step(requests, budget=512)
        times.append(time.perf_counter() - start)
    gc.unfreeze()
    assert all(len(request.completion().token_ids) == len(times) for request in requests)
    return times[WARM_UP_STEPS:]


def host_sampling_seconds(options: GenerationOptions, batch: int) -> float:
    """What sampling alone takes on the host, row by row, at the model's real vocabulary."""
    logits = 3 * torch.randn(batch, Config.from_name("gdn-hybrid-0.8b").vocab_size).numpy()
    samplers = [Sampler(options.sampling({}), 0, sample, None) for sample in range(batch)]
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for sampler, row in zip(samplers, logits, strict=True):
            sampler.choose(row, [3])
        times.append(time.perf_counter() - start)
    return min(times)


def give_fixed_logits(gpu: pretend_gpu.PretendGPU, logits: torch.Tensor) -> None:
    """A pretend GPU that does not compute leaves its outputs unwritten."""
    run = Runner.run

    def with_logits(*arguments: object) -> object:
        result = run(*arguments)
        return result._replace(output=result.output._replace(logits=logits))

    gpu.patch(Runner, "run", with_logits)


def main(batch: int = 64, steps: int = 500) -> None:
    """Prints the milliseconds of a step, and those of sampling on the host instead."""
    torch.set_num_threads(1)
    config = make_config("0.8B", narrow=True)
    print("| Sampling | Median step, ms | Mean step, ms | Sampling on the host, ms | Ratio to the median |")
    print("|---|---|---|---|---|")
    for name, sampling in SAMPLING.items():
        options = GenerationOptions(max_new_tokens=WARM_UP_STEPS + steps, ignore_eos=True, seed=0, **sampling)
        with tempfile.TemporaryDirectory() as folder, pretend_gpu.installed(computes=False) as gpu:
            tokenizer = tiny.write_tokenizer(Path(folder))
            llm = LLM.load(config, "random", tokenizer, precision="bf16-true", batch_size=batch, prefix_reuse=False)
            give_fixed_logits(gpu, torch.randn(batch, config.vocab_size).bfloat16())
            times = step_seconds(llm, options, batch, steps)
        median, mean = statistics.median(times), statistics.mean(times)
        on_host = host_sampling_seconds(options, batch)
        print(f"| {name} | {median * 1e3:.2f} | {mean * 1e3:.2f} | {on_host * 1e3:.1f} | {on_host / median:.0f} |")


if __name__ == "__main__":
    auto_cli(main)
