"""What a decode step asks of each GPU under several ranks, on the pretend GPU and PyTorch's fake process group."""

import contextlib
import importlib
import pickle
from functools import partial
from pathlib import Path

import pretend_gpu
import pytest
import tiny
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from litcache import LLM
from litcache.collectives import Ranks
from litcache.generate import followers
from litcache.generate.options import GenerationOptions
from litcache.parallel import joining, spread
from litcache.runtime.runner import Runner

BATCHES = (1, 8, 64, 256)


@contextlib.contextmanager
def as_rank(index, count, owns_group=True):
    """The fake group moves no data, so every rank is taken to say what this one does. Yields the pretend GPU."""
    dist.init_process_group("fake", rank=index, world_size=count, store=FakeStore())
    run = Runner.run

    def with_finite_logits(*arguments):  # nothing has been computed
        result = run(*arguments)
        with gpu.unseen():
            result.output.logits.normal_()
        return result

    try:
        with pretend_gpu.installed(computes=False) as gpu:
            gpu.patch(spread, "owns_group", lambda: owns_group)
            gpu.patch(Ranks, "decide", lambda ranks, value: value)
            gpu.patch(Ranks, "collect", lambda ranks, value: [value] * ranks.count)
            gpu.patch(Runner, "run", with_finite_logits)
            yield gpu
    finally:
        joining.join.cache_clear()
        dist.destroy_process_group()


@pytest.fixture
def narrow_config(monkeypatch):
    """Gives a config with a real shape's layers, heads and experts, and so its launches."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return partial(importlib.import_module("gpu_rows").make_config, narrow=True)


def spread_llm(config, count):
    llm = LLM.load(config, "random", distribute=None, precision="bf16-true", batch_size=256, prefix_reuse=False)
    llm.distribute("cpu", count, generate_strategy="tensor_parallel")
    return llm


def lead_a_few_steps(llm, gpu, batch, **sampling):
    """Returns what the last step asked of the device, and the messages to the followers: all, and that step's."""
    messages = []
    steps = []
    gpu.patch(Ranks, "decide", lambda ranks, message: messages.append(message))
    options = GenerationOptions(max_new_tokens=9, ignore_eos=True, seed=0, **sampling)

    def work():
        loop = llm.session.loop
        requests = list(llm.session.job([[3 + number % 50] for number in range(batch)], options))
        loop.submit(requests)
        loop.step(requests, budget=512)
        earlier = len(messages)
        with gpu.counting() as counts:
            loop.step(requests, budget=512)
        assert all(len(request.tokens) == 3 for request in requests)
        for request in requests:
            request.abandoned = True
        steps.append((counts, messages, messages[earlier:]))

    followers.lead(llm.model, work)
    return steps[0]


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("shape", ["0.8B", "8B", "35B-A3B"])
def test_a_step_is_one_graph_one_message_and_one_read_back_at_any_batch(shape, count, narrow_config):
    config = narrow_config(shape)
    with as_rank(0, count) as gpu:
        llm = spread_llm(config, count)
        steps = [lead_a_few_steps(llm, gpu, batch, temperature=0.8, top_p=0.9) for batch in BATCHES]
    print(shape, count, [(counts.launches, counts.eager_launches, counts.collectives) for counts, *_ in steps])
    of_one, of_eight = (counts for counts, *_ in steps[:2])

    # Each mixer and MLP sums, the head gathers, and ranks that share a KV head exchange queries and results.
    attention_layers = sum(mixer.caches[0].kind == "attention" for mixer in llm.model.mixers())
    sharing = attention_layers if count > config.n_query_groups else 0
    for counts, _, messages in steps:
        assert (counts.replays, counts.captures, counts.read_backs, len(messages)) == (1, 0, 1, 1)
        assert counts.collectives == 2 * config.n_layer + 1 + 2 * sharing
        assert counts.eager_launches == of_one.eager_launches < 50
        assert counts.launches <= of_eight.launches
    assert of_eight.launches <= of_one.launches + 1 + sharing  # a single row needs no copy to be gathered


def test_a_follower_only_replays():
    config = tiny.config("hybrid")
    with as_rank(0, 2) as gpu:
        _, messages, (of_the_step,) = lead_a_few_steps(spread_llm(config, 2), gpu, batch=8, top_p=0.9)
    with as_rank(1, 2) as gpu:
        llm = spread_llm(config, 2)
        noted = []

        def received():
            for message in messages:
                with gpu.counting() as counts:
                    yield pickle.loads(pickle.dumps(message))
                if message is of_the_step:
                    noted.append(counts)

        with contextlib.closing(received()) as channel:
            gpu.patch(Ranks, "decide", lambda ranks, value: next(channel))
            followers.lead(llm.model, work=None)
    assert [(counts.replays, counts.eager_launches, counts.uploads, counts.read_backs) for counts in noted] == [
        (1, 0, 1, 0)
    ]


def test_no_graph_holds_the_collectives_of_a_programs_own_group():
    with as_rank(0, 2, owns_group=False) as gpu:
        counts, *_ = lead_a_few_steps(spread_llm(tiny.config("dense"), 2), gpu, batch=1)
    assert counts.replays == counts.captures == 0 < counts.collectives


def test_beside_nccl_objects_go_through_gloo(monkeypatch):
    backends = {}
    new_group = dist.new_group

    def noted_group(timeout, backend):
        group = new_group()
        backends[group.group_name] = backend
        return group

    used = []
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "new_group", noted_group)
    for name in ("broadcast_object_list", "all_gather_object", "gather_object"):
        monkeypatch.setattr(dist, name, lambda *given, group=None, **_: used.append((group or given[2]).group_name))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        ranks = Ranks.launched(allows_graphs=True)
        ranks.decide(1), ranks.collect(1), ranks.gather(1), ranks.have_failed_alike()
    finally:
        dist.destroy_process_group()
    assert [backends[name] for name in used] == ["gloo"] * 4
