"""Forks that share a long beginning, and the store of segments behind them."""

import pytest
import stores
import tiny
import torch
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from safetensors.torch import load_file
from test_memory import RandomOperations
from tiny import assert_close

from litcache import ops
from litcache.caches import storage, store
from litcache.caches.segment import Segment

PER_TOKEN = 4 * 2 * 2 * 12 * 4  # bytes, in the dense model
IDS = tiny.tokens(1100)


@pytest.mark.parametrize("formats", [("float32", "float16"), ("int8", "int4")], ids="-".join)
def test_the_reference_reads_a_count_for_each_head(formats):
    stores.check_ragged_store(ops.REFERENCE, [(37, 0, 16), (1, 200, 5)], [(1, 0), (20, 3), (1, 1)], formats)


def test_a_fork_copies_no_keys_and_each_side_goes_its_own_way(backend):
    model = tiny.model("dense", backend)
    memory, other = model.set_kv_caches(batch_size=8), IDS[:1000] + IDS[:30]
    model.step({0: IDS[:1000]})
    for seq in range(1, 8):
        memory.fork(0, seq)
    assert memory.nbytes < 1.3 * 1000 * PER_TOKEN
    logits = model.step({0: IDS[1000:], 1: other[1000:]})
    assert_close(logits[0], tiny.uncached(model, IDS)[1000:])
    assert_close(logits[1], tiny.uncached(model, other)[1000:])
    assert memory.nbytes < 1.5 * 1000 * PER_TOKEN


def test_a_sequence_lets_go_of_a_segment_that_it_hardly_uses():
    model = tiny.model("dense")
    memory, expected = model.set_kv_caches(batch_size=2), tiny.uncached(model, IDS)
    model.step({0: IDS[:1000]})
    memory.fork(0, 1)
    memory.free(0)
    for length, most in ((900, 1100), (100, 128)):
        memory.truncate(1, length)
        assert length * PER_TOKEN <= memory.nbytes <= most * PER_TOKEN
        assert_close(model.step({1: IDS[length : length + 9]})[1], expected[length : length + 9])


def test_segments_stay_few_however_often_a_sequence_is_forked():
    model = tiny.model("dense", n_layer=1, block_size=8192)
    memory = model.set_kv_caches(batch_size=2)
    for _ in range(80):
        model.step({0: IDS[:100]}, logits="none")
        memory.fork(0, 1)
    assert 1 < len(model.executor.pool.sequences[1].storage.states[0].segments) <= 14


@pytest.mark.parametrize("kv_dtype", ["float32", "int4"])
def test_a_shared_sequence_is_saved_as_an_unshared_one_is(kv_dtype, tmp_path):
    model = tiny.model("hybrid")
    memory = model.set_kv_caches(batch_size=2, kv_dtype=kv_dtype)
    model.step({0: IDS[:300]})
    memory.save(0, tmp_path / "alone")
    memory.fork(0, 1)
    assert model.executor.pool.sequences[1].storage.states[2].segments
    memory.save(1, tmp_path / "shared")
    alone, shared = (load_file(tmp_path / name) for name in ("alone", "shared"))
    assert alone.keys() == shared.keys() and all(torch.equal(alone[name], shared[name]) for name in alone)


def test_shifting_a_fork_leaves_its_source_alone():
    model = tiny.model("dense", n_layer=1)
    memory = model.set_kv_caches(batch_size=2)
    model.step({0: IDS[:400]})
    memory.fork(0, 1)
    memory.shift(1, 4, 104)
    logits = model.step({0: IDS[400:405], 1: IDS[400:405]})
    assert_close(logits[0], tiny.uncached(model, IDS[:405])[-5:])
    assert_close(logits[1], tiny.uncached(model, IDS[:4] + IDS[104:405])[-5:])


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
def test_random_operations_on_shared_segments_equal_an_uncached_forward(kind, backend, monkeypatch):
    made, from_tail = [], Segment.from_tail
    monkeypatch.setattr(store, "MIN_SEGMENT_TOKENS", 8)
    monkeypatch.setattr(storage, "_CAPACITY_STEP", 16)
    monkeypatch.setattr(Segment, "from_tail", lambda *arguments: made.append(1) or from_tail(*arguments))
    model = tiny.model(kind, backend)
    quick = settings(max_examples=14, stateful_step_count=40, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(lambda: RandomOperations(model, fixed=False), settings=quick)
    assert made
