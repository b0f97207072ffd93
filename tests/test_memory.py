"""Rewinding, forking and shifting."""

import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from tiny import assert_close

from litcache import GPT, CacheError, Config
from litcache.runtime.runner import Runner

SEQUENCES = st.integers(0, 2)


class RandomOperations(RuleBasedStateMachine):
    """The model of `Memory` is a list of tokens for each sequence, and an uncached forward."""

    def __init__(self, model, fixed):
        super().__init__()
        self.model, self.memory = model, model.set_kv_caches(3, 400, checkpoint_bytes=20_000, fixed=fixed)
        self.texts, self.settled, self.count = [[], [], []], [0, 0, 0], 0

    def fresh(self, count):
        self.count += 1
        return tiny.tokens(count, seed=self.count)

    def become(self, seq, text):
        self.texts[seq], self.settled[seq] = list(text), len(text)

    @rule(
        counts=st.dictionaries(SEQUENCES, st.sampled_from([1, 2, 5, 9, 40]), min_size=1), tentative=st.sets(SEQUENCES)
    )
    def step(self, counts, tentative):
        tokens, tentative = {seq: self.fresh(n) for seq, n in counts.items()}, tentative & counts.keys()
        ends = {seq: len(self.texts[seq]) + n for seq, n in counts.items()}
        if max(ends.values()) > 400 or any(ends[seq] - self.settled[seq] > 16 for seq in tentative):
            with pytest.raises(CacheError):
                self.model.step(tokens, tentative=tentative)
            return
        for seq, logits in self.model.step(tokens, tentative=tentative).items():
            self.texts[seq] += tokens[seq]
            self.settled[seq] = self.settled[seq] if seq in tentative else ends[seq]
            assert_close(logits, tiny.uncached(self.model, self.texts[seq])[-counts[seq] :])

    @rule(seq=SEQUENCES, back=st.sampled_from([0, 1, 2, 3, 7, 20, 45]))
    def truncate(self, seq, back):
        wanted = max(0, len(self.texts[seq]) - back)
        reached = self.memory.reachable(seq, wanted)
        assert reached == wanted if wanted >= self.settled[seq] else reached <= wanted
        if reached < wanted:
            with pytest.raises(CacheError, match=f"Truncate to {reached}"):
                self.memory.truncate(seq, wanted)
        self.memory.truncate(seq, reached)
        self.become(seq, self.texts[seq][:reached])

    @rule(seq=SEQUENCES)
    def checkpoint(self, seq):
        self.memory.checkpoint(seq)
        self.become(seq, self.texts[seq])
        self.step({seq: 40}, set())
        assert (
            self.memory.reachable(seq, max(0, len(self.texts[seq]) - 40)) >= len(self.texts[seq]) - 40
            or len(self.texts[seq]) > 360
        )

    @rule(src=SEQUENCES, dst=SEQUENCES, through_file=st.booleans())
    def copy(self, src, dst, through_file):
        if through_file and self.texts[src]:
            with tempfile.TemporaryDirectory() as folder:
                self.memory.save(src, Path(folder, "cache"))
                self.memory.load(dst, Path(folder, "cache"))
        else:
            self.memory.fork(src, dst)
        self.become(src, self.texts[src])
        self.become(dst, self.texts[src])
        for n in range(len(self.texts[src])):
            assert self.memory.reachable(dst, n) == self.memory.reachable(src, n)

    @rule(seq=SEQUENCES, how=st.sampled_from(["free", "free", "keep", "reset"]))
    def drop(self, seq, how):
        getattr(self.memory, how)(*([] if how == "reset" else [seq]))
        for dropped in {"free": {seq}, "keep": {0, 1, 2} - {seq}, "reset": {0, 1, 2}}[how]:
            self.become(dropped, [])

    @rule(seq=SEQUENCES, count=st.sampled_from([1, 6, 70]), block=st.integers(0, 3))
    def interrupted_step(self, seq, count, block):
        def interrupt(*_):
            raise KeyboardInterrupt

        if len(self.texts[seq]) + count > 400:
            return
        with self.model.transformer.h[block].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            self.model.step({seq: self.fresh(count)})
        self.become(seq, self.texts[seq] if self.memory.length(seq) else [])
        self.memory.truncate(seq, len(self.texts[seq]))

    @invariant()
    def lengths_and_budget_hold(self):
        assert [self.memory.length(seq) for seq in range(3)] == list(map(len, self.texts))
        pool = self.model.executor.pool
        assert pool.bytes_in_checkpoints(pool.sequences) <= 20_000

    def teardown(self):
        self.step(dict.fromkeys(range(3), 1), set())


@pytest.mark.parametrize("fixed", [False, True])
def test_random_operations_always_equal_an_uncached_forward(kind, backend, fixed):
    model = tiny.model(kind, backend)
    quick = settings(
        max_examples=6 if fixed else 14, stateful_step_count=30, deadline=None, derandomize=True, database=None
    )
    run_state_machine_as_test(lambda: RandomOperations(model, fixed), settings=quick)


def test_every_number_of_tentative_tokens_can_be_kept(kind, backend):
    model, ids = tiny.model(kind, backend), tiny.tokens(70)
    memory, expected = model.set_kv_caches(batch_size=2), tiny.uncached(model, ids)
    model.step({1: ids[:50]})
    for kept in range(17):
        memory.fork(1, 0)
        drafted = ids[50 : 50 + kept] + [1] * (16 - kept)
        model.step({0: drafted[:5]}, tentative=True)
        model.step({0: drafted[5:]}, tentative=True)
        memory.truncate(0, 50 + kept)
        assert_close(model.step({0: ids[50 + kept :]})[0], expected[50 + kept :])


@pytest.mark.parametrize("failing_call", [0, 1])
def test_a_failure_in_any_micro_batch_restores_or_drops(kind, backend, failing_call, monkeypatch):
    model, ids = tiny.model(kind, backend), tiny.tokens(600)
    memory, run, calls = model.set_kv_caches(batch_size=3), Runner.run, []
    model.step(dict.fromkeys(range(3), ids[:9]))
    memory.checkpoint(1)

    def failing(*arguments, **options):
        calls.append(run(*arguments, **options))
        if len(calls) > failing_call:
            raise MemoryError
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Runner, "run", failing)
        model.step({0: [1, 2], 1: ids[9:]})
    assert [memory.length(seq) for seq in range(3)] == [9 if kind in ("dense", "windowed") else 0, 9, 9]
    for seq in range(3):
        assert_close(model.step({seq: ids[memory.length(seq) : 12]})[seq][-3:], tiny.uncached(model, ids[:12])[-3:])


def test_tentative_tokens_cost_under_three_states_at_the_size_of_qwen3_5(backend):
    config = Config(vocab_size=16, n_layer=1, n_embd=64, layer_types=["gdn"], delta_key_heads=16, delta_key_size=128)
    model = GPT(config).eval()
    model.backend = backend
    memory, state = model.set_kv_caches(), 16 * 128 * 128 * 4
    model.step({0: [1, 2, 3]})
    settled = memory.nbytes
    model.step({0: list(range(16))}, tentative=True)
    assert settled < memory.nbytes <= 3 * state
    memory.truncate(0, 10)
    assert memory.nbytes == settled


def test_checkpoints_share_a_budget_and_do_not_copy_keys():
    model = tiny.model("hybrid")
    size = 3 * (4 * 10 * 6 + 3 * 64) * 4
    memory = model.set_kv_caches(batch_size=2, checkpoint_bytes=3 * size)
    for turn in range(200):
        model.step({0: [5, 6]})
        before = memory.nbytes
        memory.checkpoint(0)
        assert memory.nbytes - before == (size if turn < 3 else 0)
    assert [memory.reachable(0, n) for n in (399, 397, 395)] == [398, 396, 0]
    memory = model.set_kv_caches(checkpoint_bytes=size - 1)
    model.step({0: [5]})
    with pytest.raises(CacheError, match="checkpoint_bytes"):
        memory.checkpoint(0)


@pytest.mark.parametrize(
    "scaling", [None, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}]
)
def test_shift_rotates_keys_to_their_new_positions(backend, scaling):
    # With one layer, keys and values depend on no other token, so shifting is exact.
    model, ids = tiny.model("dense", backend, n_layer=1, rope_scaling=scaling, rotary_percentage=0.5), tiny.tokens(60)
    memory = model.set_kv_caches()
    model.step({0: ids[:50]})
    memory.shift(0, 4, 23)
    assert memory.can_shift and memory.length(0) == 31
    assert_close(model.step({0: ids[50:]})[0], tiny.uncached(model, ids[:4] + ids[23:])[-10:])


@pytest.mark.parametrize(("kind", "reason"), [("hybrid", "recurrent state"), ("windowed", "sliding window")])
def test_shift_is_refused_where_tokens_would_linger(kind, reason):
    model, ids = tiny.model(kind), tiny.tokens(12)
    memory = model.set_kv_caches()
    model.step({0: ids[:10]})
    with pytest.raises(CacheError, match=reason):
        memory.shift(0, 2, 5)
    assert not memory.can_shift
    assert torch.allclose(model.step({0: ids[10:]})[0], tiny.uncached(model, ids)[10:], atol=1e-4)
