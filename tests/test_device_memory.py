"""The decode loop on a device whose memory is small: a limit on all that the pool's storage holds."""

import gc
import random
import weakref

import pretend_gpu
import pytest
import tiny
import torch

from litcache import LLM, CacheError, loading, session
from litcache.caches.storage import Storage, bytes_in
from litcache.generate.options import GenerationOptions
from litcache.model.block import Block
from litcache.parallel.joining import own_device
from litcache.runtime import free_memory
from litcache.runtime.free_memory import DeviceMemory, SequenceSizes
from litcache.runtime.runner import Runner

OPTIONS = {"ignore_eos": True, "temperature": 1, "seed": 1}


class SmallDevice:
    """Allocating storage fails past `total` bytes. Only if it `is_measurable` can it say how many are free."""

    def __init__(self, llm, patch, total_tokens, is_measurable):
        self.total = bytes_in([Storage(llm.session.executor().pool.layout, total_tokens)])
        self.failures = 0
        self._storages = weakref.WeakSet()
        for name in ("__init__", "_resize"):
            patch.setattr(Storage, name, self._limited(getattr(Storage, name), is_new=name == "__init__"))
        if is_measurable:
            patch.setattr(free_memory, "device_memory", lambda _: DeviceMemory(self.total - self.used, self.total))

    @property
    def used(self):
        return bytes_in(self._storages)

    def _limited(self, allocate, is_new):
        def limited(storage, *arguments):
            capacity = None if is_new else storage.capacity
            allocate(storage, *arguments)
            self._storages.add(storage)
            if self.used > self.total:
                self.failures += 1
                if is_new:
                    self._storages.discard(storage)
                else:
                    allocate(storage, capacity)
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

        return limited


def reply_ids(llm, prompts, length):
    return [reply.token_ids for reply in llm.complete(prompts, max_new_tokens=length, **OPTIONS)]


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int4"}, {"kv_cache": "h2o", "kv_budget": 32}])
def test_sizes_are_those_of_real_storage(kind, options):
    layout = tiny.llm(kind, **{} if kind == "recurrent" else options).session.executor().pool.layout
    for length in (1, 64, 65, 1000):
        assert SequenceSizes(layout).nbytes(length) == bytes_in([Storage(layout, length)])


def test_requests_wait_until_they_fit_and_warm_ones_make_way(monkeypatch):
    prompts = [tiny.tokens(150, seed) for seed in range(8)]
    expected = reply_ids(tiny.llm("dense"), prompts, 8)
    llm = tiny.llm("dense", cache_bytes=2**30)
    device = SmallDevice(llm, monkeypatch, total_tokens=700, is_measurable=True)
    assert reply_ids(llm, prompts, 8) == expected
    assert device.failures == 0


def test_requests_that_share_a_long_prefix_run_together(monkeypatch):
    llm = tiny.llm("dense")
    device = SmallDevice(llm, monkeypatch, total_tokens=1600, is_measurable=True)
    prefix = tiny.tokens(1000)
    llm.prefill(prefix)
    batches = []
    llm.model.lm_head.register_forward_hook(lambda module, inputs, output: batches.append(output.size(1)))
    reply_ids(llm, [[*prefix, token] for token in range(6)], 4)
    assert max(batches) == 6 and device.failures == 0


def test_the_prefix_cache_takes_half_of_what_is_free(monkeypatch):
    llm = tiny.llm("dense")
    device = SmallDevice(llm, monkeypatch, total_tokens=1280, is_measurable=True)
    for seed in range(12):
        reply_ids(llm, [tiny.tokens(120, seed)], 2)
    assert 0.35 * device.total < device.used < 0.5 * device.total


@pytest.mark.parametrize("is_measurable", [True, False])
def test_a_prompt_that_cannot_fit_fails_alone(is_measurable, monkeypatch):
    expected = reply_ids(tiny.llm("dense"), [[5, 6], [7]], 20)
    llm = tiny.llm("dense")
    device = SmallDevice(llm, monkeypatch, total_tokens=400, is_measurable=is_measurable)
    options = GenerationOptions(max_new_tokens=20, **OPTIONS)
    requests = list(llm.session.job([[5, 6], tiny.tokens(600), [7]], options))
    llm.session.loop.submit(requests)
    while unfinished := [request for request in requests if not request.done]:
        llm.session.loop.step(unfinished, budget=256)
    first, long, last = requests
    assert [first.completion().token_ids, last.completion().token_ids] == expected
    assert isinstance(long.error, CacheError) and isinstance(long.error, torch.OutOfMemoryError)
    assert "600 tokens" in str(long.error) and (device.failures == 0) == is_measurable


@pytest.mark.parametrize("seed", range(6))
def test_replies_that_outgrow_memory_go_back_in_line_and_stay_the_same(seed, monkeypatch):
    draw = random.Random(seed)
    kind = ("dense", "hybrid", "windowed_hybrid")[seed % 3]
    drafting = {"draft": "ngram", "draft_tokens": 3} if seed >= 3 else {}
    shared = tiny.tokens(30)
    prompts = [shared[: draw.randrange(30)] + tiny.tokens(draw.randint(20, 34), number) for number in range(7)]
    expected = reply_ids(tiny.llm(kind), prompts, 60)
    llm = tiny.llm(kind, **drafting)
    device = SmallDevice(llm, monkeypatch, total_tokens=128, is_measurable=False)
    device.total *= 2.6
    assert reply_ids(llm, prompts, 60) == expected
    assert 0 < device.failures < 30


def test_a_reply_that_outgrows_memory_alone_fails_and_the_next_works(monkeypatch):
    llm = tiny.llm("hybrid")
    expected = reply_ids(tiny.llm("hybrid"), [[9]], 5)
    SmallDevice(llm, monkeypatch, total_tokens=128, is_measurable=True)
    with pytest.raises(CacheError, match="Out of memory, for a request of 129 tokens"):
        reply_ids(llm, [tiny.tokens(100)], 50)
    assert reply_ids(llm, [[9]], 5) == expected


def test_memory_that_the_driver_lacks_is_taken_from_pytorchs_allocator(monkeypatch):
    """Triton loads a kernel at its first launch, by when the allocator may have cached all of the device."""
    llm = tiny.llm("hybrid")
    expected = reply_ids(tiny.llm("hybrid"), [[9]], 5)
    emptied = []
    run = Runner.run

    def loading_a_kernel(*arguments):
        if not emptied:
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        return run(*arguments)

    monkeypatch.setattr(Runner, "run", loading_a_kernel)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    assert reply_ids(llm, [[9]], 5) == expected


# Loading


@pytest.mark.parametrize(
    ("environment", "chosen", "expected"),
    [
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8"}, 0, "cuda:3"),
        ({"LOCAL_RANK": "3", "LITCACHE_PARENT_PID": "parent"}, 0, "cuda:3"),
        ({"SLURM_LOCALID": "5", "SLURM_NTASKS": "8"}, 0, "cuda:5"),
        ({"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "8"}, 2, "cuda"),
        ({"LOCAL_RANK": "3"}, 0, "cuda"),
        ({}, 0, "cuda"),
    ],
)
def test_each_process_loads_onto_its_own_gpu(environment, chosen, expected, monkeypatch):
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr("os.getppid", lambda: "parent")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    assert own_device(torch.device("cuda")) == torch.device(expected)


def test_weights_are_read_straight_to_their_device(folder, monkeypatch):
    llm = LLM.load(folder, distribute=None)
    devices = []
    fill = loading.fill
    monkeypatch.setattr(session, "own_device", lambda _: torch.device("cpu", 0))
    monkeypatch.setattr(loading, "fill", lambda *arguments: (devices.append(arguments[3]), fill(*arguments)))
    llm.distribute("cpu")
    assert devices == [torch.device("cpu", 0)]


def test_a_random_model_never_has_two_blocks_in_float32(monkeypatch):
    blocks = []
    build = Block.__init__

    def build_after_the_others_are_cast(block, *arguments):
        assert all(weight.dtype == torch.bfloat16 for earlier in blocks for weight in earlier.mlp.parameters())
        build(block, *arguments)
        blocks.append(block)

    expected = LLM.load(tiny.config("hybrid"), "random", precision="32-true").model.bfloat16().state_dict()
    torch.manual_seed(0)
    monkeypatch.setattr(Block, "__init__", build_after_the_others_are_cast)
    actual = LLM.load(tiny.config("hybrid"), "random", precision="bf16-true").model.state_dict()
    assert len(blocks) == 4
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_no_graph_outlives_the_caches():
    with pretend_gpu.installed() as gpu:
        graphs = weakref.WeakSet()
        make_graph = torch.cuda.CUDAGraph

        def noted_graph():
            graphs.add(graph := make_graph())
            return graph

        gpu.patch(torch.cuda, "CUDAGraph", noted_graph)
        llm = tiny.llm("hybrid")
        memory = llm.memory  # neither a handle nor the decode loop may keep them
        llm.complete([5], max_new_tokens=4)
        llm.model.step({0: [1, 2, 3]}, tentative=True)
        memory.truncate(0, 2)  # which is a graph too
        assert graphs
        llm.model.clear_kv_caches()
        gc.collect()
        assert not graphs
