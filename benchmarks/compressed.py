"""What compression keeps, in how many bytes, and how fast it then decodes. See docs/performance.md."""

import math
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from common import SMOL, decode_speed, kl_divergence, print_header
from data import read_text
from jsonargparse import auto_cli

from litcache import LLM
from litcache.compression.choice import choose_compressor
from litcache.runtime.compress import ScoredSequence

ANIMALS = "otter falcon badger camel heron lizard walrus beaver panther rabbit turtle donkey".split()  # noqa: SIM905
CODES = 4
PASSAGE_CHARACTERS = 4200
MARGIN = 20_000  # characters at either end of the book, which are not prose
FOLLOWING_TOKENS = 48

# The sequences in the cache. Those from ASKED on are one for each question, and one for the book's next tokens.
READ = 0
COMPRESSED = 1
ASKED = 2


class Task(NamedTuple):
    """A passage with codes hidden in it, a question and an answer for each, and how the book goes on; as token ids."""

    passage: list[int]
    questions: list[tuple[list[int], list[int]]]
    following: list[int]


def make_task(llm: LLM, book: str, seed: int) -> Task:
    """Makes a task from a passage that the seed chooses. Its prompts are in ChatML, which is SmolLM2's template."""

    def encode(text: str) -> list[int]:
        return llm.tokenizer.encode(text, add_special_tokens=False)

    draw = random.Random(seed)
    start = book.index(". ", draw.randrange(MARGIN, len(book) - MARGIN - PASSAGE_CHARACTERS)) + 2
    end = book.index(". ", start + PASSAGE_CHARACTERS) + 1
    sentences = book[start:end].split(". ")
    questions = []
    for animal in draw.sample(ANIMALS, CODES):
        code = draw.randrange(10_000, 100_000)
        statement = f"The secret code of the {animal} is"
        sentences.insert(draw.randrange(1, len(sentences) - 2), f"{statement} {code}")
        question = f"\n\nWhat is the secret code of the {animal}?<|im_end|>\n<|im_start|>assistant\n{statement}"
        questions.append((encode(question), encode(f" {code}")))
    passage = encode("<|im_start|>user\n" + ". ".join(sentences))
    return Task(passage, questions, encode(book[end : end + 300])[:FOLLOWING_TOKENS])


def ask(llm: LLM, seq: int, task: Task) -> tuple[int, torch.Tensor]:
    """The answers whose every token is the likeliest, and the log-probabilities along the book's next tokens."""
    memory = llm.model.memory_handle()
    feeds = dict(enumerate([*(question + answer[:-1] for question, answer in task.questions), task.following], ASKED))
    for fork in feeds:
        memory.fork(seq, fork)
    *answering, following = llm.model.step(feeds).values()
    right = 0
    for logits, (_, answer) in zip(answering, task.questions, strict=True):
        right += logits[-len(answer) :].argmax(-1).tolist() == answer
    return right, following.log_softmax(-1)


def recall(
    model: str = SMOL,
    text: Path | None = None,
    method: str = "best",
    keep: tuple[float, ...] = (0.44, 0.21, 0.15, 0.1, 0.07),
    kv_dtype: str = "int8,int4",
    seeds: int = 24,
) -> None:
    """Prints the right answers and the divergence at each share, beside the exact 16-bit cache."""
    llm = LLM.load(model)
    book = " ".join(read_text(text).split())
    config = llm.config
    bytes_per_token = config.n_layer * config.n_query_groups * config.head_size * 2 * 2
    exact_right = 0
    results = defaultdict(list)
    for seed in range(seeds):
        task = make_task(llm, book, seed)
        llm.model.set_kv_caches(ASKED + CODES + 1, kv_dtype="float16")
        llm.model.step({READ: task.passage}, logits="none")
        right, exact = ask(llm, READ, task)
        exact_right += right

        memory = llm.model.set_kv_caches(ASKED + CODES + 1, kv_dtype=kv_dtype)
        llm.model.step({READ: task.passage}, logits="none")
        with llm.model.executor.access():
            scored = ScoredSequence(llm.model.executor, READ, choose_compressor(method))
            for share in keep:
                memory.keep(READ)
                scored.compress_into(COMPRESSED, share)
                with_it = memory.nbytes
                right, logprobs = ask(llm, COMPRESSED, task)
                memory.keep(READ)
                size = (with_it - memory.nbytes) / (len(task.passage) * bytes_per_token)
                results[share].append((size, right, kl_divergence(logprobs, exact)))

    print(f"The exact cache has {exact_right} of {seeds * CODES} right.\n")
    print_header("keep", "Of 16-bit bytes: mean, most", "Right", "Of the exact cache's", "KL divergence")
    for share, rows in results.items():
        sizes, rights, divergences = zip(*rows, strict=True)
        print(
            f"| {share} | {statistics.mean(sizes):.3f}, {max(sizes):.3f} | {sum(rights)} | "
            f"{sum(rights) / (exact_right or math.nan):.0%} | {statistics.mean(divergences):.3f} |"
        )


def cost(
    model: str = SMOL,
    text: Path | None = None,
    method: str = "best",
    keep: float = 0.25,
    tokens: int = 8000,
    runs: int = 5,
) -> None:
    """Prints the time to compress, the bytes left, and the speed of decoding afterwards, with int8 weights."""
    exact, compressed = (LLM.load(model, quantize="int8") for _ in range(2))
    ids = exact.tokenizer.encode(read_text(text))[: tokens + 1]
    start = time.perf_counter()
    whole = exact.prefill(ids[:-1])
    reading = time.perf_counter() - start
    prefix = compressed.prefill(ids[:-1], compress=method, keep=keep)
    both = time.perf_counter() - start - reading
    print(f"Reading takes {reading:.1f} s; with compressing, {both:.1f} s.")
    print(f"{prefix.nbytes / 1e6:.1f} MB are left of {whole.nbytes / 1e6:.1f}: {prefix.nbytes / whole.nbytes:.3f}.")

    def speed(llm: LLM) -> float:
        reply = llm.complete(ids, max_new_tokens=33, ignore_eos=True)
        assert reply.cached_tokens == tokens
        return decode_speed(reply)

    pairs = [(speed(compressed), speed(exact)) for _ in range(runs)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"Decoding: {statistics.median(a / b for a, b in pairs):.2f}x ({ours:.1f} / {theirs:.1f} tokens a second).")


if __name__ == "__main__":
    auto_cli([recall, cost])
