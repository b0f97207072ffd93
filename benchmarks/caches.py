"""The window cache far past the trained context, and what quantised caches cost. See docs/performance.md."""

import math
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import SMOL, decode_speed, kl_divergence, print_header
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM

CHUNK = 250  # tokens in a step
KV_DTYPES = ["float16", "int8", "int8,int4", "int4"]


def loss(llm: LLM, ids: list[int]) -> float:
    """Feeds all but the last id to sequence 0, and sums the losses of all but the first."""
    return float(F.cross_entropy(llm.model.step({0: ids[:-1]})[0], torch.tensor(ids[1:]), reduction="sum"))


def window(model: str = SMOL, text: Path | None = None, tokens: int = 32000, budget: int = 1024) -> None:
    """Reads a text through the window cache, and prints its size and speed after each eighth.

    Args:
        text: A UTF-8 file. By default it is the novel.
    """
    llm = LLM.load(model, distribute=None)
    ids = llm.tokenizer.encode(read_text(text))[: tokens + 1]
    memory = llm.model.set_kv_caches(max_seq_length=len(ids), kv_cache="window", kv_budget=budget)
    stretch = len(ids) // 8
    total = 0.0
    print_header("Tokens read", "Cache MB", "ms a token")
    for start in range(0, len(ids) - 1, stretch):
        began = time.perf_counter()
        part = ids[start : start + stretch + 1]
        for offset in range(0, len(part) - 1, CHUNK):
            total += loss(llm, part[offset : offset + CHUNK + 1])
        milliseconds = (time.perf_counter() - began) / stretch * 1e3
        print(f"| {memory.length(0)} | {memory.nbytes / 1e6:.1f} | {milliseconds:.2f} |")
    ours = math.exp(total / (len(ids) - 1))
    theirs = recomputed_perplexity(llm, ids, budget)
    print(f"Perplexity {ours:.2f}; recomputing each window, {theirs:.2f} ({ours / theirs - 1:+.1%})")


def recomputed_perplexity(llm: LLM, ids: list[int], budget: int, stride: int = 512) -> float:
    """Each `stride` tokens are scored at the end of a window of `budget` that is computed afresh."""
    memory = llm.model.set_kv_caches()
    total = 0.0
    for start in range(0, len(ids) - 1, stride):
        memory.reset()
        if start:
            llm.model.step({0: ids[max(0, start + stride - budget) : start]}, logits="none")
        total += loss(llm, ids[start : start + stride + 1])
    return math.exp(total / (len(ids) - 1))


def quantised(model: str = SMOL, text: Path | None = None, runs: int = 5) -> None:
    """Prints the size, error and decoding speed of each type of stored keys and values.

    Args:
        text: A UTF-8 file, which is read from its middle on. By default it is the novel.
    """
    llm = LLM.load(model, distribute=None)
    whole = llm.tokenizer.encode(read_text(text))
    ids = whole[len(whole) // 2 :]
    depth = min(4096, llm.model.max_seq_length - 65)

    def logprobs_and_bytes(kv_dtype: str) -> tuple[torch.Tensor, int]:
        memory = llm.model.set_kv_caches(kv_dtype=kv_dtype)
        return llm.model.step({0: ids[:2048]})[0].log_softmax(-1), memory.nbytes

    exact, float32_bytes = logprobs_and_bytes("float32")
    peers = {kind: LLM.load(model, distribute=None, kv_dtype=kind) for kind in KV_DTYPES}
    speeds = {kind: [] for kind in KV_DTYPES}
    for _ in range(runs):
        for kind, peer in peers.items():
            reply = peer.complete(ids[:depth], max_new_tokens=65, ignore_eos=True)
            speeds[kind].append(decode_speed(reply))
    print_header("kv_dtype", "Of 16-bit bytes", "KL divergence", f"Decode after {depth:,} tokens, to 16-bit")
    for kind in KV_DTYPES:
        ours, nbytes = logprobs_and_bytes(kind)
        divergence = kl_divergence(ours, exact)
        ratio = statistics.median(a / b for a, b in zip(speeds[kind], speeds["float16"], strict=True))
        print(f"| {kind} | {2 * nbytes / float32_bytes:.3f} | {divergence:.5f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    auto_cli([window, quantised])
