"""The shapes that gpu.py measures, and what each of its rows does. docs/gpu-performance.md has the method."""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from litcache import GPT, LLM, Config
from litcache.generate.options import GenerationOptions

# How Qwen3.5-35B-A3B differs from the 0.8B, and Llama 3.1 8B from the defaults.
MIXTURE = {
    "n_layer": 40,
    "n_embd": 2048,
    "n_head": 16,
    "delta_value_heads": 32,
    "tie_embeddings": False,
    "n_expert": 256,
    "n_expert_per_token": 8,
    "moe_intermediate_size": 512,
    "shared_expert_size": 512,
}
DENSE = {
    "block_size": 131072,
    "vocab_size": 128256,
    "n_layer": 32,
    "n_embd": 4096,
    "n_head": 32,
    "n_query_groups": 8,
    "intermediate_size": 14336,
}
SHAPES = ("0.8B", "8B", "35B-A3B")

WARM_UP_STEPS = 2  # one that compiles the kernels and captures the graph, and one that replays it
PREFILL_CHUNK = 512
COMPARISON_RUNS = 3


class Decoding(NamedTuple):
    """The work of one row. Timing ends after `steps` steps or `seconds`, whichever comes first."""

    batch: int
    context: int
    steps: int
    seconds: float


class Measurement(NamedTuple):
    """The median time of a step, the bytes that a step must move, and how many steps were timed."""

    step_seconds: float  # of `GPT.step`
    loop_seconds: float  # of the decode loop, with scheduling and sampling, as the server runs it
    step_bytes: float
    steps: int
    backend: str


def make_config(shape: str, narrow: bool) -> Config:
    """A narrow model has the real numbers of layers, heads and experts, and so launches as many kernels."""
    sizes = {}
    if narrow:
        sizes = {"vocab_size": 64, "n_embd": 16, "head_size": 8, "intermediate_size": 16}
    if shape == "8B":
        return Config(**DENSE | sizes)
    if narrow:
        sizes |= {"delta_key_size": 4, "delta_value_size": 4}
    if shape == "0.8B":
        return Config.from_name("gdn-hybrid-0.8b", **sizes)
    if narrow:
        sizes |= {"moe_intermediate_size": 8, "shared_expert_size": 8}
    return Config.from_name("gdn-hybrid-0.8b", **MIXTURE | sizes)


def random_llm(config: Config, device: str, batch: int = 1) -> LLM:
    """The weights are made on the device and in bfloat16, since the largest shape fits in no other way."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            options = {"precision": "bf16-true", "prefix_reuse": False, "batch_size": batch}
            llm = LLM.load(config, "random", distribute=None, **options)
    finally:
        torch.set_default_dtype(default_dtype)
    llm.distribute(device)
    return llm


def timed(function: Callable[[], object], device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    function()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def measure_device(device: str) -> tuple[str, float]:
    """Its name, and the bytes a second at which it reads a buffer far larger than its caches."""
    if device == "cuda":
        name, floats = torch.cuda.get_device_name(), 2**30
    else:
        name, floats = "The CPU", 2**26
    buffer = torch.ones(floats, device=device)
    return name, buffer.nbytes / min(timed(buffer.sum, device) for _ in range(10))


def weight_bytes_read(model: GPT, batch: int) -> float:
    """Of the experts, a step reads those that some token chooses, supposing that all are equally likely."""
    config = model.config
    total = 0.0
    for name, weight in model.named_parameters():
        if ".experts_" in name:
            never_chosen = (1 - config.n_expert_per_token / config.n_expert) ** batch
            total += weight.nbytes * (1 - never_chosen)
        elif name != "transformer.wte.weight" or config.tie_embeddings:
            total += weight.nbytes
    return total


def cache_bytes_moved(config: Config, context: int) -> int:
    """For one sequence: its 16-bit keys and values are read, and its float32 states are read and written."""
    attention_layers = config.layer_types.count("attention")
    keys = context * config.n_query_groups * config.head_size * 2
    state = config.delta_value_heads * config.delta_key_size * config.delta_value_size * 4
    return attention_layers * 2 * keys + (config.n_layer - attention_layers) * 2 * state


def fill_contexts(model: GPT, work: Decoding) -> None:
    """Prefills one sequence and gives the others copies. They come through a file, so that none shares storage."""
    memory = model.set_kv_caches(work.batch, work.context + WARM_UP_STEPS + work.steps, fixed=True)
    context = random.choices(range(model.config.vocab_size), k=work.context)
    for start in range(0, work.context, PREFILL_CHUNK):
        model.step({0: context[start : start + PREFILL_CHUNK]}, logits="none")
    if work.batch > 1:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "context.cache")
            memory.save(0, path)
            for sequence in range(1, work.batch):
                memory.load(sequence, path)


def describe_backend(model: GPT) -> str:
    """Names whatever its self-check or a failed capture has switched off, since that would explain a slow row."""
    runner = model.executor.runner
    if runner.gpu is None:
        return runner.backend
    left_out = sorted(runner.gpu.switched_off)
    if runner.graphs is None or runner.graphs.failed:
        left_out.append("graphs")
    return runner.backend + (f", without {', '.join(left_out)}" if left_out else "")


def measure_decoding(config: Config, device: str, work: Decoding) -> Measurement:
    """Times `GPT.step` on the whole batch, with a greedy choice that reaches the host; and then the decode loop."""
    random.seed(0)
    llm = random_llm(config, device, work.batch)
    model = llm.model
    fill_contexts(model, work)

    def step() -> list[int]:
        # Random weights soon repeat one token. Random tokens keep the sequences, and so their experts, apart.
        logits = model.step({sequence: [random.randrange(config.vocab_size)] for sequence in range(work.batch)})
        return torch.cat(list(logits.values())).argmax(-1).tolist()

    for _ in range(WARM_UP_STEPS):
        step()
    times = step_times(step, device, work)
    backend = describe_backend(model)
    model.clear_kv_caches()
    loop_times = step_times(start_replies(llm, work), device, work)
    return Measurement(
        step_seconds=statistics.median(times),
        loop_seconds=statistics.median(loop_times),
        step_bytes=weight_bytes_read(model, work.batch) + work.batch * cache_bytes_moved(config, work.context),
        steps=min(len(times), len(loop_times)),
        backend=backend,
    )


def step_times(step: Callable[[], object], device: str, work: Decoding) -> list[float]:
    times = []
    while len(times) < work.steps and sum(times) < work.seconds:
        times.append(timed(step, device))
    return times


def start_replies(llm: LLM, work: Decoding) -> Callable[[], None]:
    """Reads a random prompt for each reply, and returns a step of the decode loop that gives all of them a token."""
    room = work.batch * work.context // PREFILL_CHUNK + 2 * WARM_UP_STEPS + work.steps + 1  # some begin early
    requests = []
    for seed in range(work.batch):  # their own seeds keep their tokens, and so their experts, apart
        options = GenerationOptions(max_new_tokens=room, temperature=1.0, top_k=50, seed=seed, ignore_eos=True)
        requests += llm.session.job(random.choices(range(llm.config.vocab_size), k=work.context), options)
    llm.session.loop.submit(requests)

    def step() -> None:
        llm.session.loop.step(requests, budget=work.batch + PREFILL_CHUNK)
        if any(request.finish_reason or request.error for request in requests):
            raise RuntimeError("A reply has ended, so the batch is not whole.")

    while any(len(request.tokens) <= work.context + WARM_UP_STEPS for request in requests):
        step()
    return step


def compare_with_transformers(config: Config, device: str, steps: int) -> tuple[float, float]:
    """Tokens a second of `LLM.complete` and of transformers' `generate`, for one reply to a prompt of one token."""
    if device == "cpu":
        sys.modules["fla"] = None  # or transformers would use its kernels, which need a GPU
    from transformers import AutoModelForCausalLM

    llm = random_llm(config, device)
    with tempfile.TemporaryDirectory() as folder:
        llm.save(folder)
        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
        prompt = torch.ones(1, 1, dtype=torch.long, device=device)

        def our_reply() -> None:
            llm.complete([1], max_new_tokens=steps, ignore_eos=True)

        def their_reply() -> None:
            peer.generate(prompt, max_new_tokens=steps, min_new_tokens=steps, do_sample=False)

        our_reply()
        their_reply()
        runs = [(timed(our_reply, device), timed(their_reply, device)) for _ in range(COMPARISON_RUNS)]
    our_seconds, their_seconds = map(statistics.median, zip(*runs, strict=True))
    return steps / our_seconds, steps / their_seconds
