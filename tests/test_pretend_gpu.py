"""Faults planted in the GPU's path: the pretend GPU must catch each, and the product must get round those it can."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import gpu_cases
import oracles
import pretend_gpu
import pytest
import tiny
import torch
from tiny import assert_close

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.sharded import ShardedKVCache
from litcache.caches.span import Span
from litcache.caches.storage import Storage
from litcache.caches.store import Store
from litcache.caches.table import SequenceTable
from litcache.kvcache import LayerSpec
from litcache.model.rope import Rope
from litcache.ops import chunked
from litcache.ops.gpu import STATELESS_KERNELS, GPUOperators, launch
from litcache.runtime import self_check


@pytest.fixture
def gpu():
    with pretend_gpu.installed() as installed:
        yield installed


def decode(model, steps=3):
    model.set_kv_caches()
    return torch.cat([model.step({0: [token]})[0] for token in tiny.tokens(steps)])


def forget_the_upload(patch):
    patch.setattr(SequenceTable, "refill", SequenceTable._fill)


def read_a_position_back(patch):
    rotation = Rope.rotation
    patch.setattr(Rope, "rotation", lambda self, positions, long: rotation(self, positions, long * long[0].item()))


def copy_a_constant_from_the_host(patch):
    rotation = Rope.rotation
    patch.setattr(Rope, "rotation", lambda self, positions, long: rotation(self, positions, long * torch.tensor([1])))


def keep_old_addresses_after_growing(patch):
    resize = Storage._resize

    def keeping_the_table(self, length):
        table = self._table
        self.old_tensors = [dict(state) for state in self.states]  # or an address could recur
        resize(self, length)
        self._table = table

    patch.setattr(Storage, "_resize", keeping_the_table)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (forget_the_upload, "off by|stale address of a table"),
        (read_a_position_back, "stream is capturing: _local_scalar_dense"),
        (copy_a_constant_from_the_host, "stream is capturing: a tensor made of the host's data"),
        (keep_old_addresses_after_growing, "stale address of a state"),
    ],
)
def test_a_gpu_test_fails_on_each_planted_fault(plant, symptom, monkeypatch):
    monkeypatch.setattr(self_check, "_check_graphs", lambda *arguments: {})  # which would find most of them first
    plant(monkeypatch)
    with pytest.raises((AssertionError, UserWarning), match=symptom):
        gpu_cases.check_case("dense", pretend_gpu.as_device, layers=1)


def test_graphs_that_replay_wrongly_are_switched_off(gpu, monkeypatch):
    forget_the_upload(monkeypatch)
    model = tiny.model("dense", n_layer=1)
    with pytest.warns(UserWarning, match="A CUDA graph failed its check .it is off by"):
        assert_close(decode(model), tiny.uncached(model, tiny.tokens(3)))
    assert model.executor.runner.backend == "cuda" and not model.executor.runner.recordings


def test_a_shape_whose_capture_fails_runs_directly_and_others_are_still_captured(gpu, monkeypatch):
    model = tiny.model("dense", n_layer=1)
    decode(model)
    ids = tiny.tokens(3) + tiny.tokens(12, seed=1)
    expected = tiny.uncached(model, ids)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="steps of its shape run directly"):
        read_a_position_back(patch)
        assert_close(model.step({0: ids[3:5]})[0], expected[3:5])
    for start, stop, graphs in [(5, 7, (0, 0)), (7, 11, (1, 0)), (11, 15, (0, 1))]:
        with gpu.counting() as counts:
            logits = model.step({0: ids[start:stop]})[0]
        assert (counts.captures, counts.replays) == graphs
        assert_close(logits, expected[start:stop])


def test_a_capture_follows_a_direct_run_in_its_own_thread_with_no_garbage_collection(gpu):
    model = tiny.model("dense", n_layer=1)
    decode(model)
    seen = []
    rotation = Rope.rotation

    def noting(*arguments):
        seen.append((threading.current_thread().name, gpu.graph is not None, gc.isenabled()))
        return rotation(*arguments)

    gpu.patch(Rope, "rotation", noting)
    for name in ("first", "second"):
        thread = threading.Thread(target=model.step, args=[{0: [1, 2]}], name=name)
        thread.start()
        thread.join()
    assert seen == [("first", False, True), ("first", True, False)] and gc.isenabled()


def test_a_graph_shares_no_cublas_workspace_with_a_direct_run(gpu):
    model = tiny.model("dense", n_layer=1)
    decode(model)
    events = []
    rotation = Rope.rotation

    def noting(*arguments):
        events.append("run" if gpu.graph is None else "capture")
        return rotation(*arguments)

    gpu.patch(Rope, "rotation", noting)
    gpu.patch(torch._C, "_cuda_clearCublasWorkspaces", lambda: events.append("clear"))
    model.step({0: [1, 2]})
    assert events == ["run", "clear", "capture", "clear"]


def test_a_capture_gets_the_memory_that_the_allocator_has_cached(gpu):
    model = tiny.model("dense", n_layer=1)
    decode(model)
    emptied = []
    rotation = Rope.rotation

    def needing_memory(*arguments):
        if gpu.graph is not None and not emptied:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return rotation(*arguments)

    gpu.patch(Rope, "rotation", needing_memory)
    gpu.patch(torch.cuda, "empty_cache", lambda: emptied.append(True))
    model.step({0: [1, 2]})
    with gpu.counting() as counts:
        logits = model.step({0: [3, 4]})[0]
    assert counts.replays == 1
    assert_close(logits, tiny.uncached(model, [*tiny.tokens(3), 1, 2, 3, 4])[-2:])


@pytest.mark.parametrize(
    ("shape", "quantize", "graphs"), [({}, None, 1), ({}, "int4", 1), (gpu_cases.EXPERTS, None, 0)]
)
def test_no_capture_fails_on_the_operators_that_replace_failed_kernels(shape, quantize, graphs):
    model = tiny.llm("hybrid", quantize=quantize).model if quantize else tiny.model("hybrid", n_layer=3, **shape)
    with pretend_gpu.installed():
        decode(model, steps=1)
        runner = model.executor.runner
        runner.recordings.clear()
        for name in STATELESS_KERNELS:
            if name != "experts" or shape:
                runner.gpu.switch_off(name)
        model.step({0: tiny.tokens(40)})
    assert not runner.graphs.failed and len(runner.recordings) == graphs


@pytest.mark.parametrize("skipped", [0, 260, 300], ids=["in a segment", "at its end", "in the tail"])
def test_the_self_check_catches_attention_that_skips_one_key_in_bfloat16(gpu, skipped):
    decode_all = Store.decode

    def decode_all_but_one(store, side, oldest, end):
        entries = decode_all(store, side, oldest, end)
        if entries.size(1) <= max(skipped, 301):  # it is right for short sequences, and while it reads a prompt
            return entries
        return torch.cat([entries[:, :skipped], entries[:, skipped + 1 :]], dim=1)

    attend = gpu.twins.stored_attention

    def faulty(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Store, "decode", decode_all_but_one)
            return attend(*arguments)

    gpu.twins.stored_attention = faulty
    model = tiny.model("hybrid", head_size=128, n_layer=3).bfloat16()
    with pytest.warns(UserWarning, match="A GPU kernel, attention, failed its check .it is off by"):
        logits = decode(model)
    assert model.executor.runner.gpu.switched_off == {"attention"}
    assert_close(logits, tiny.uncached(model, tiny.tokens(3)), 0.05)


def test_the_self_check_passes_healthy_experts_in_bfloat16(gpu):
    model = tiny.model("hybrid", n_layer=3, **gpu_cases.EXPERTS | {"n_expert": 64, "n_expert_per_token": 8}).bfloat16()
    decode(model, steps=1)
    assert not model.executor.runner.gpu.switched_off


@pytest.mark.parametrize(("kernel", "name"), [("rotation", "rotation"), ("delta_rule", "delta")])
def test_a_kernel_that_raises_is_switched_off_alone(gpu, kernel, name):
    def failing(launched, *arguments, **constants):
        if launched.endswith(kernel):
            raise RuntimeError("no such architecture")
        gpu.launch_triton(launched)

    gpu.patch(launch, "launch", failing)
    model = tiny.model("hybrid", n_layer=3)
    with pytest.warns(UserWarning, match=f"{name}, failed its check .no such architecture"):
        assert_close(decode(model), tiny.uncached(model, tiny.tokens(3)))
    assert model.executor.runner.gpu.switched_off == {name}


def test_a_wrong_stateless_kernel_is_switched_off_and_the_graphs_stay(gpu):
    gpu.twins.gated_norm = lambda x, norm, gate, function: ops.REFERENCE.gated_norm(x, norm, gate, function) * 1.01
    model = tiny.model("hybrid", n_layer=1)
    with pytest.warns(UserWarning, match=r"gated_norm, failed its check \(it is off by 1.0%"):
        assert_close(decode(model), tiny.uncached(model, tiny.tokens(3)))
    assert model.executor.runner.recordings


def test_a_hook_sees_its_module_although_kernels_could_pass_over_it(gpu):
    model = tiny.model("hybrid", n_layer=3)
    block = model.transformer.h[1]
    for module in (block.norm_1, block.attn.erase, block.attn.norm, model.transformer.ln_f):
        module.register_forward_hook(lambda module, inputs, output: output * 0.5)
    assert_close(decode(model), tiny.uncached(model, tiny.tokens(3)))


class PeerThread(self_check.Mirror):
    """One of several peers that are threads, and pass their tensors through a list."""

    def __init__(self, index, posted, barrier):
        super().__init__(len(posted), index)
        self.posted, self.barrier = posted, barrier

    def stacked(self, x):
        self.posted[self.index] = x
        self.barrier.wait()
        everyones = torch.stack(self.posted)
        self.barrier.wait()
        return everyones


def test_peers_that_share_out_the_positions_attend_as_one_device_does(gpu):
    peers, heads, tokens = 3, 2, 9
    q, k, v = torch.randn(tokens, peers * heads, 8), *torch.randn(2, tokens, 1, 8)
    sizes = {"query_heads": heads, "key_heads": 1, "value_heads": 1, "key_size": 8, "value_size": 8}
    layer = LayerSpec(index=0, kind="attention", **sizes)
    posted, barrier = [None] * peers, threading.Barrier(peers, timeout=300)

    def attend(index):
        layout = Layout([layer], [ShardedKVCache(PeerThread(index, posted, barrier))], 16, layer.device)
        storage = Storage(layout, tokens)
        inputs = Inputs(q[:, index * heads :][:, :heads], k, v)
        with ops.using(GPUOperators()):
            tables = {past: SequenceTable([Span(storage, [0] * n, past)], layout) for past, n in [(0, 7), (7, 2)]}
            return torch.cat(
                [table.attend(inputs.rows(past, past + table.size), layer) for past, table in tables.items()]
            )

    with ThreadPoolExecutor(peers) as threads:
        actual = torch.cat(list(threads.map(attend, range(peers))), dim=1)
    whole = (x.transpose(0, 1)[None] for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True, scale=1, enable_gqa=True)
    assert_close(actual, expected[0].transpose(0, 1))
    assert gpu.counts.kernels[".attention:attend"] > 0


# flash-linear-attention, with its own naive recurrences in the place of its kernels


@pytest.fixture
def fla_calls(monkeypatch):
    """Notes the name, the tokens and the sequences of each call."""
    calls = []

    def operator(name):
        naive = oracles.fla_recurrence(name, f"naive_recurrent_{name}")

        def kernel(q, k, v, *gates, initial_state, use_qk_l2norm_in_kernel, output_final_state, **boundaries):
            assert use_qk_l2norm_in_kernel and output_final_state and q.dtype == torch.float16
            ends = boundaries["cu_seqlens_cpu"].tolist() if boundaries else [0, q.size(1)]
            calls.append((name, q.size(1), len(ends) - 1))
            q, k = (torch.nn.functional.normalize(x.float(), dim=-1) for x in (q, k))
            inputs = (q, k, v, *(gates[::-1] if name == "gated_delta_rule" else gates))
            results = []
            for index, rows in enumerate(map(slice, ends, ends[1:])):
                state = initial_state[index : index + 1] if boundaries else initial_state
                results.append(naive(*(x[:, rows] for x in inputs), initial_state=state, output_final_state=True))
            outputs, states = zip(*results, strict=True)
            return torch.cat(outputs, dim=1), torch.cat(states)

        return kernel

    monkeypatch.setattr(chunked, "_is_available", lambda device: True)
    monkeypatch.setattr(chunked, "_fla_operator", operator)
    chunked._passes_check.cache_clear()
    yield calls
    chunked._passes_check.cache_clear()


def test_a_long_step_is_one_call_of_fla_for_all_its_sequences(fla_calls, monkeypatch):
    for module in ("ops.gpu.recurrent", "runtime.graphs"):
        monkeypatch.setattr(f"litcache.{module}.LONGEST_GRAPH", 48)
    model, ids = tiny.model("recurrent", n_layer=3).half(), tiny.tokens(50)
    expected = tiny.uncached(model, ids)
    with pretend_gpu.installed():
        model.set_kv_caches(batch_size=2)
        model.step({0: ids[:2]})
        model.step({0: ids[2:49], 1: ids[:9]})
        actual = model.step({0: ids[49:], 1: ids[9:10]})
    assert_close(torch.cat([actual[0], actual[1]]), expected[[49, 9]], 0.02)
    assert [call for call in fla_calls if call[1] == 56] == [
        (name, 56, 2) for name in ("gated_delta_rule", "kda", "gdn2")
    ]


@pytest.mark.parametrize("backward_raises", [False, True])
def test_training_takes_fla_unless_its_backward_fails(gpu, fla_calls, backward_raises, monkeypatch):
    operator = chunked._fla_operator

    def refuse(gradient):
        raise RuntimeError("incorrect on Hopper")

    def with_broken_backward(*arguments, **options):
        output, state = operator("gated_delta_rule")(*arguments, **options)
        output.register_hook(refuse)
        return output, state

    if backward_raises:
        monkeypatch.setattr(chunked, "_fla_operator", lambda name: with_broken_backward)
    model = tiny.model("hybrid", n_layer=1).half()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(torch.tensor([tiny.tokens(64)])).square().mean().backward()
    assert model.transformer.h[0].attn.A_log.grad.abs().sum() > 0
    assert (("gated_delta_rule", 64, 1) in fla_calls) != backward_raises
    assert any("incorrect on Hopper" in str(warning.message) for warning in caught) == backward_raises


def test_every_kind_of_slot_has_kernels():
    model = tiny.model("dense", layer_types=["mamba2", "conv", "gdn", "attention"], **gpu_cases.MAMBA, **tiny.DELTA)
    model.set_kv_caches()
    assert all(driver.uses_kernels(GPUOperators()) for driver in model.executor.pool.layout.drivers)
