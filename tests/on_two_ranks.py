"""What test_followers.py runs in two processes: `python on_two_ranks.py FOLDER`."""

import sys
from datetime import timedelta
from pathlib import Path

import pretend_gpu
import pytest
import tiny
import torch

from litcache import LLM, LitCacheError, collectives
from litcache.caches.storage import Storage
from litcache.finetune.replica import Replica
from litcache.generate.scheduler import Scheduler
from litcache.parallel.head import ShardedHead
from litcache.runtime import free_memory
from litcache.runtime.free_memory import DeviceMemory

FOLDER = Path(sys.argv[1])
PROMPTS = [tiny.tokens(length, seed=length) for length in (40, 50, 30)]
OPTIONS = {"max_new_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 5, "logprobs": 1}


def pair(strategy="tensor_parallel", **options):
    one, many = (LLM.load(FOLDER / "model", distribute=None, precision="32-true", **options) for _ in range(2))
    many.distribute("cpu", 2, generate_strategy=strategy)
    return one, many


def ids_of(replies):
    return [reply.token_ids for reply in replies]


def assert_pools_agree(llm):
    held = {key: (each.tokens, sorted(each.checkpoints)) for key, each in llm.model.executor.pool.sequences.items()}
    first, second = llm.model.ranks.collect(held)
    assert first == second and first


def check_only_the_first_rank_keeps_the_training_state(patch):
    kept = []
    state = Replica.state

    def noted_state(*arguments):
        result = state(*arguments)
        kept.append(len(result.tensors))
        return result

    patch.setattr(Replica, "state", noted_state)
    llm = LLM.load(FOLDER / "model", distribute=None, precision="32-true")
    before = llm.model.lm_head.weight.clone()
    rows = [{"instruction": "Hi", "output": f"Hello {number}"} for number in range(4)]
    llm.finetune(rows, FOLDER / "out", method="full", devices=2, strategy="fsdp", train={"max_steps": 1})
    is_first = torch.distributed.get_rank() == 0
    assert kept == [4 * len(list(llm.model.parameters())) if is_first else 0]
    saved = LLM.load(FOLDER / "out", precision="32-true").model.lm_head.weight
    assert torch.equal(llm.model.lm_head.weight, saved) and not torch.equal(saved, before)


def check_only_the_first_rank_schedules(patch):
    one, many = pair(cache_bytes=60_000)
    assert isinstance(many.model.lm_head, ShardedHead) and len(many.model.lm_head.weight) == tiny.VOCAB // 2
    expected = one.complete(PROMPTS, **OPTIONS)
    scores = one.score(["Hi", "Bye"], [" there", " now"])
    if many.model.ranks.index > 0:
        patch.setattr(Scheduler, "schedule", None)
    prefix = many.prefill(PROMPTS[0][:20])
    actual = many.complete(PROMPTS, **OPTIONS)
    assert ids_of(actual) == ids_of(expected) and actual[0].text == expected[0].text and actual[0].cached_tokens == 20
    assert actual[1].logprobs[-1].logprob == pytest.approx(expected[1].logprobs[-1].logprob, abs=1e-2)
    for ours, theirs in zip(many.score(["Hi", "Bye"], [" there", " now"]), scores, strict=True):
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=1e-2)
    assert prefix.length == 20
    prefix.release()
    assert prefix.length == 0
    assert_pools_agree(many)


def check_memory_runs_out_on_the_second_rank_alone(patch):
    one, many = pair()
    expected = one.complete(PROMPTS, **OPTIONS)
    failures = []
    reserve = Storage.reserve

    def reserve_within_limit(storage, length):
        pool = many.model.executor.pool
        large = [each for each in pool.sequences.values() if each.storage.capacity > 64]
        if length > 128 or (length > storage.capacity and large):
            failures.append(length)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        reserve(storage, length)

    if many.model.ranks.index == 1:
        patch.setattr(Storage, "reserve", reserve_within_limit)
    assert ids_of(many.complete(PROMPTS, **OPTIONS)) == ids_of(expected)
    assert many.model.ranks.collect(bool(failures)) == [False, True]
    with pytest.raises(LitCacheError, match="Out of memory"):
        many.complete(tiny.tokens(150), **OPTIONS)
    assert ids_of(many.complete(PROMPTS[:1], **OPTIONS)) == ids_of(expected[:1])
    assert_pools_agree(many)


def check_the_rank_with_the_least_memory_decides(patch):
    _, many = pair("sequential")
    free = [10**9, 100_000][many.model.ranks.index]  # the second has the attention layer
    patch.setattr(free_memory, "device_memory", lambda device: DeviceMemory(free, free))
    with pytest.raises(LitCacheError, match="are left beside the model"):
        many.complete(tiny.tokens(2000), **OPTIONS)
    assert many.complete(PROMPTS[0], **OPTIONS).finish_reason == "length"


def check_graphs_replay_their_collectives(patch):
    options = OPTIONS | {"max_new_tokens": 5}
    expected = LLM.load(FOLDER / "model", precision="32-true").complete(PROMPTS, **options)
    for strategy in ("tensor_parallel", "sequential"):
        with pretend_gpu.installed() as gpu:
            _, many = pair(strategy)
            assert ids_of(many.complete(PROMPTS, **options)) == ids_of(expected)
            assert gpu.counts.replays >= 3 and many.model.executor.runner.graphs is not None


def check_failures_inside_a_pass(patch):
    one, many = pair()
    failing_ranks = {0, 1}

    def fail(*_):
        if many.model.ranks.index in failing_ranks:
            raise ZeroDivisionError

    many.model.transformer.h[2].register_forward_hook(fail)
    with pytest.raises(ZeroDivisionError):
        many.complete(PROMPTS, **OPTIONS)
    failing_ranks = set()
    assert ids_of(many.complete(PROMPTS, **OPTIONS)) == ids_of(one.complete(PROMPTS, **OPTIONS))


def fail_on_the_second_rank_alone():
    """That ends the run, although the first rank is waiting for it in a collective."""
    collectives._FAILING = timedelta(seconds=1)
    _, many = pair()
    if many.model.ranks.index == 1:
        many.model.transformer.h[2].register_forward_hook(lambda *_: {}["only the second"])
    many.complete(PROMPTS, **OPTIONS)
    print("went on", flush=True)


for check in [function for name, function in list(globals().items()) if name.startswith("check_")]:
    with pytest.MonkeyPatch.context() as patches:
        check(patches)
print("passed", flush=True)
fail_on_the_second_rank_alone()
