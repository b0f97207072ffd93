"""What a step asks of the GPU, counted on the pretend one, for the shapes of benchmarks/gpu.sh."""

import dataclasses
import importlib
import random
from pathlib import Path

import pretend_gpu
import pytest
import tiny

from litcache import LLM
from litcache.generate.engine import Engine
from litcache.generate.options import GenerationOptions

BATCHES = (1, 8, 64, 256)
VARIANTS = {"floats": {}, "an int8 cache": {"kv_dtype": "int8"}, "int4 weights": {"quantize": "int4"}}


@pytest.fixture
def shapes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu_rows")


def narrow_llm(shapes, shape, layers=None, **options):
    """It has a real shape's layers, heads and experts, and so its launches."""
    config = shapes.make_config(shape, narrow=True)
    if layers is not None:
        config = dataclasses.replace(config, n_layer=layers, layer_types=config.layer_types[:layers])
    return LLM.load(config, "random", precision="bf16-true", batch_size=max(BATCHES) + 1, prefix_reuse=False, **options)


@pytest.fixture
def step_counts(monkeypatch):
    """Gives a function that makes each step of the decode loop note its counts on a pretend GPU."""

    def noting(gpu):
        noted = []
        step = Engine.step

        def counted(*arguments, **options):
            with gpu.counting() as counts:
                step(*arguments, **options)
            noted.append(counts)

        monkeypatch.setattr(Engine, "step", counted)
        return noted

    return noting


def counts_of_a_replay(gpu, model, tokens):
    model.step(tokens, logits="last")
    with gpu.counting() as counts:
        model.step(tokens, logits="last")
    assert (counts.replays, counts.uploads, counts.read_backs) == (1, 1, 0) and counts.eager_launches == 1  # a copy
    return counts


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("shape", ["0.8B", "8B", "35B-A3B"])
def test_launches_do_not_grow_with_the_batch(shapes, shape, variant):
    """Four layers have every kind. A large batch may save the kernel that merges attention's shares."""
    llm = narrow_llm(shapes, shape, layers=4, **VARIANTS[variant])
    with pretend_gpu.installed(computes=False) as gpu:
        model = llm.model
        model.set_kv_caches(batch_size=max(BATCHES) + 1, kv_dtype=VARIANTS[variant].get("kv_dtype"))
        decoding, mixed = [], []
        for batch in BATCHES:
            replies = {sequence: [1] for sequence in range(batch)}
            decoding.append(counts_of_a_replay(gpu, model, replies).launches)
            mixed.append(counts_of_a_replay(gpu, model, replies | {batch: [1] * 20}).launches)
    assert max(decoding) == decoding[0] and max(mixed) == mixed[0] <= decoding[0] + 2


@pytest.mark.parametrize("batch", [1, 64])
def test_a_decode_step_of_the_smallest_shape_has_at_most_260_launches(shapes, step_counts, batch):
    llm = narrow_llm(shapes, "0.8B")
    with pretend_gpu.installed(computes=False) as gpu:
        noted = step_counts(gpu)
        llm.complete([[1]] * batch, max_new_tokens=3, temperature=0, ignore_eos=True)
    last = noted[-1]
    assert (last.replays, last.read_backs) == (1, 1) and 200 < last.launches <= 260


def test_taking_back_a_draft_and_checking_the_weights_take_a_few_launches(shapes):
    llm = narrow_llm(shapes, "0.8B")
    with pretend_gpu.installed(computes=False) as gpu:
        memory = llm.model.set_kv_caches()
        llm.model.step({0: [1]})
        for _ in range(2):
            with gpu.counting() as drafting:
                llm.model.step({0: [1, 2, 3]}, tentative=True)
                memory.truncate(0, memory.length(0) - 1)
        with gpu.counting() as checking, llm.model.executor.access("thoroughly"):
            pass
    assert drafting.replays == 2 and drafting.eager_launches <= 8
    assert checking.launches == checking.read_backs == 2  # for bfloat16, and for the decays' float32


@pytest.mark.parametrize("budget", [48, 512], ids=["the server's", "the library's"])
def test_with_64_clients_nine_steps_in_ten_are_replayed(budget):
    """Each client sends its next prompt when its reply ends. It starts cold, so every capture counts against it.

    A GPU takes more prompt tokens in a step than the budget says, so some steps are too long for a graph.
    """
    generator = random.Random(0)
    config = tiny.config("hybrid", n_layer=2, layer_types=["gdn", "attention"])
    llm = LLM.load(config, "random", batch_size=64)
    steps = 300
    with pretend_gpu.installed(computes=False) as gpu:
        requests, replayed, fullest = [], 0, 0
        for _ in range(steps):
            requests = [request for request in requests if not request.done]
            while len(requests) < 64:
                prompt = tiny.tokens(generator.randrange(10, 400), seed=generator.random())
                options = GenerationOptions(max_new_tokens=generator.randrange(50, 200), ignore_eos=True, temperature=0)
                requests += llm.session.job(prompt, options)
                llm.session.loop.submit(requests[-1:])
            gpu.counts = pretend_gpu.Counts()
            llm.session.loop.step(requests, budget)
            replayed += (
                gpu.counts.replays > 0 and gpu.counts.eager_launches == 0
            )  # of Triton's, which are always counted
            fullest = max(fullest, sum(request.is_replying for request in requests))
    assert replayed >= 0.9 * steps and fullest >= 60
