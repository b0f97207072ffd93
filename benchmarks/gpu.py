"""Decoding on a GPU, on random weights: the twin beside transformers, and an 8B shape beside the memory's bandwidth."""

import statistics
import tempfile
import time

import torch
from jsonargparse import auto_cli

from litcache import LLM, Config

EIGHT_BILLION = {"vocab_size": 128256, "n_layer": 32, "n_embd": 4096, "n_head": 32, "n_query_groups": 8}


def timed(function, device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    function()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def random_llm(config: Config, device: str) -> LLM:
    with torch.device(device):
        llm = LLM.load(config, "random", distribute=None, precision="bf16-true", prefix_reuse=False)
    llm.distribute(device)
    return llm


def our_speed(llm: LLM, steps: int) -> float:
    reply = llm.complete([1], max_new_tokens=steps + 1, ignore_eos=True)
    return reply.steps / reply.decode_seconds


def main(device: str = "cuda", steps: int = 128, runs: int = 5, layers: int | None = None) -> None:
    """
    Args:
        layers: Fewer than the real shapes have, to try the script on a small device.
    """
    from transformers import AutoModelForCausalLM

    fewer = {"n_layer": layers} if layers else {}
    llm = random_llm(Config.from_name("gdn-hybrid-0.8b", **fewer), device)
    with tempfile.TemporaryDirectory() as folder:
        llm.save(folder)
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        options = {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
        prompt = torch.ones(1, 1, dtype=torch.long, device=device)
        pairs = [
            (our_speed(llm, steps), steps / timed(lambda: peer.generate(prompt, **options), device))
            for _ in range(runs + 1)
        ]
    ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
    backend = llm.complete([1], max_new_tokens=1).backend
    print(f"Twin, on {backend}: {ours:.0f} tokens a second, {ours / theirs:.2f}x transformers (target: 3x)")

    llm = random_llm(Config(**EIGHT_BILLION | fewer, intermediate_size=14336), device)
    read = sum(weight.nbytes for weight in llm.model.parameters()) - llm.model.transformer.wte.weight.nbytes
    buffer = torch.ones(2**28, device=device)
    bandwidth = buffer.nbytes / min(timed(buffer.sum, device) for _ in range(10))
    speed = statistics.median([our_speed(llm, steps) for _ in range(runs + 1)][1:])
    print(
        f"8B: {speed:.0f} tokens a second, {speed * read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s (target: 70%)"
    )


if __name__ == "__main__":
    auto_cli(main)
