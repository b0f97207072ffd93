"""Cached steps against one uncached forward, and the life cycle of caches."""

import copy
import random

import pytest
import tiny
import torch
from plain_cache import PlainCache
from tiny import assert_close

from litcache import GPT, Block, CacheError
from litcache.caches.storage import Storage
from litcache.kvcache import DenseKVCache, HybridKVCache, KVCache, Mutable, RecurrentKVCache


def feed(model, ids, sizes):
    parts = torch.tensor(ids).split(sizes)
    return torch.cat([model.step({0: part})[0] for part in parts])


@pytest.mark.parametrize("fixed", [False, True])
def test_any_split_gives_the_same_logits(kind, backend, fixed):
    model, ids, draw = tiny.model(kind, backend), tiny.tokens(131), random.Random(0)
    expected = tiny.uncached(model, ids)
    memory = model.set_kv_caches(1, 131, fixed=fixed)
    cuts = [sorted({0, 131, *draw.sample(range(131), 8)}) for _ in range(3)]
    for sizes in [1, 3, 4, 9, 131, *(torch.tensor(cut).diff().tolist() for cut in cuts)]:
        memory.reset()
        assert_close(feed(model, ids, sizes), expected)


def test_a_ragged_batch_longer_than_a_micro_batch(kind, backend):
    model, texts = tiny.model(kind, backend), [tiny.tokens(n, seed=n) for n in (5, 9, 700)]
    model.set_kv_caches(batch_size=3)
    outputs = [[], [], []]
    for step in [{0: 1, 1: 3, 2: 11}, {1: 1, 2: 1}, {2: 600, 1: 4}, {0: 4, 1: 1, 2: 88}]:
        starts = {seq: sum(map(len, outputs[seq])) for seq in step}
        for seq, logits in model.step({seq: texts[seq][starts[seq] :][:n] for seq, n in step.items()}).items():
            outputs[seq].append(logits)
    for text, output in zip(texts, outputs, strict=True):
        assert_close(torch.cat(output), tiny.uncached(model, text))


def test_choice_of_logits_and_hidden_states(backend):
    model, ids, seen = tiny.model("hybrid", backend), tiny.tokens(600), []
    with model.transformer.h[1].register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
        expected = tiny.uncached(model, ids)
    model.set_kv_caches(batch_size=2)
    assert model.step({0: ids[:5]}, logits="none")[0].shape == (0, tiny.VOCAB)
    output = model.step({0: ids[5:], 1: ids[:3]}, logits="last", hidden_layers=[3, 1])
    assert_close(torch.cat([output[0], output[1]]), expected[[-1, 2]])
    assert_close(output.hidden[0][:, 1], seen[0][5:])


def test_memory_follows_the_tokens():
    model = tiny.model("dense", block_size=262144)
    per_token = 4 * 2 * 2 * 12 * 4
    memory = model.set_kv_caches(batch_size=4)
    assert memory.nbytes == 0
    feed(model, tiny.tokens(1000), 100)
    assert 1000 * per_token <= memory.nbytes <= 1320 * per_token
    memory.truncate(0, 10)
    assert memory.nbytes == 64 * per_token


@pytest.fixture
def stores_made(monkeypatch):
    """Each sequence's storage that is allocated, even for a moment."""
    made, original = [], Storage.__init__
    monkeypatch.setattr(Storage, "__init__", lambda *arguments: made.append(original(*arguments)))
    return made


def test_fixed_storage_is_all_that_is_ever_allocated(stores_made, tmp_path):
    model, ids = tiny.model("dense", n_layer=1), tiny.tokens(128)
    memory = model.set_kv_caches(2, 128, fixed=True)
    model.step({0: ids[:100], 1: [1]})
    memory.save(0, tmp_path / "cache")
    for action, text in [
        (lambda: memory.fork(0, 1), ids[:100]),
        (lambda: memory.shift(1, 3, 50), ids[:3] + ids[50:101]),
        (lambda: memory.load(1, tmp_path / "cache"), ids[:100]),
        (memory.reset, []),
    ]:
        action()
        assert_close(model.step({1: ids[100:101]})[1], tiny.uncached(model, text + ids[100:101])[-1:])
        assert len(stores_made) == 2 and memory.nbytes == 2 * 128 * 2 * 2 * 12 * 4


def test_warm_conversations_make_way_in_fixed_storage(stores_made, tmp_path):
    llm, prompts = tiny.llm("hybrid", batch_size=3), [tiny.tokens(20) + tiny.tokens(9, seed) for seed in range(5)]
    expected = [tiny.greedy(llm.model, prompt, 4) for prompt in prompts]
    llm.distribute("cpu", fixed_kv_cache_size=64)
    for seq in range(3):
        assert [reply.token_ids for reply in llm.complete(prompts, max_new_tokens=4)] == expected
        llm.save_cache(tmp_path / "cache")
        llm.load_cache(tmp_path / "cache")
        llm.model.step({seq: [1, 2]})
    assert len(stores_made) == 3
    with pytest.warns(UserWarning, match="one more is allocated"):
        assert llm.complete(prompts[0], max_new_tokens=4).token_ids == expected[0]
    assert [llm.memory.length(seq) for seq in range(3)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("kind", "options"), [("windowed", {}), ("hybrid", {"kv_cache": "h2o", "kv_budget": 16})], ids=["window", "budget"]
)
def test_a_window_or_a_budget_cuts_only_its_own_attention(kind, options, backend):
    model, ids, sizes = tiny.model(kind, backend), tiny.tokens(300), []
    memory = model.set_kv_caches(batch_size=2, **options)
    expected = feed(model, ids, 1)
    memory.reset()
    model.step({1: ids[:7]})
    model.lm_head.register_forward_hook(lambda module, inputs, output: sizes.append(output.size(1)))
    logits = model.step({0: ids, 1: ids[7:50]})
    assert sizes == [343]
    assert_close(torch.cat([logits[0], logits[1]]), torch.cat([expected, expected[7:50]]))


def test_a_sliding_layer_holds_only_its_window(backend):
    model = tiny.model("windowed", backend, layer_types=["sliding_attention"])
    memory, ids = model.set_kv_caches(), tiny.tokens(900)
    model.step({0: ids[:40]})
    early = memory.nbytes
    assert_close(model.step({0: ids[40:]})[0], tiny.uncached(model, ids)[40:])
    assert memory.nbytes == early


def test_state_and_gates_stay_float32(backend):
    model, ids = tiny.model("hybrid", backend), tiny.tokens(2000)
    model.set_kv_caches(kv_dtype="float32")
    decay = model.transformer.h[0].attn.A_log.clone()
    model.to(torch.bfloat16)
    assert torch.equal(model.transformer.h[0].attn.A_log, decay)
    assert_close(feed(model, ids, [1800] + [1] * 200), tiny.uncached(copy.deepcopy(model).float(), ids))
    assert {tensor.dtype for tensor in model.executor.pool.sequences[0].storage.states[0].values()} == {torch.float32}


def test_a_readout_beyond_float16(backend):
    model, ids = tiny.model("recurrent", backend).half(), tiny.tokens(30)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.qkv.weight[40:] *= 2000
            block.attn.conv_weight[40:] *= 2000
    model.set_kv_caches()
    assert_close(feed(model, ids, 7), tiny.uncached(model, ids))


def test_16_bit_keys_are_read_as_they_are_stored(backend):
    model, ids = tiny.model("dense", backend), tiny.tokens(40)
    memory = model.set_kv_caches(kv_dtype="bfloat16")
    whole = feed(model, ids, 40)
    memory.reset()
    assert (feed(model, ids, 1) - whole).abs().mean() < 0.2 * (tiny.uncached(model, ids) - whole).abs().mean()


def test_a_step_reads_nothing_back(kind):
    with torch.device("meta"):
        model = GPT(tiny.config(kind)).eval()
    memory = model.set_kv_caches(batch_size=2)
    model.step({0: [1, 2, 3], 1: [4]})
    assert model.step({0: [5, 6]}, tentative=True)[0].shape == (2, tiny.VOCAB)
    memory.truncate(0, 4)
    assert memory.length(0) == 4


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ({0: [1], 1: [1] * 17}, {}, "17 tokens.* 16"),
        ({0: [1], 2: [1]}, {}, "no sequence 2"),
        ({0: [1], 1: [tiny.VOCAB]}, {}, "token id 300"),
        ({0: [1.0]}, {}, "whole numbers"),
        ({0: []}, {}, "at least one"),
        ([1, 2], {}, "dict"),
        ({0: [1]}, {"logits": "first"}, "logits"),
        ({0: [1]}, {"hidden_layers": [4]}, "hidden_layers"),
        ({0: [1]}, {"tentative": {1}}, "tentative"),
    ],
)
def test_a_refused_step_changes_nothing(tokens, options, message):
    model = tiny.model("hybrid")
    memory = model.set_kv_caches(2, 16)
    model.step({0: [7, 8]})
    before = memory.nbytes
    with pytest.raises(CacheError, match=message):
        model.step(tokens, **options)
    assert (memory.length(0), memory.length(1), memory.nbytes) == (2, 0, before)
    assert_close(model.step({0: [9]})[0], tiny.uncached(model, [7, 8, 9])[2:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"max_seq_length": 4097}, "1 to 4096"),
        ({"kv_cache": "recurrent"}, "RecurrentKVCache cannot serve block 2"),
        ({"kv_cache": "dence"}, "Did you mean 'dense'"),
        ({"kv_cache": "no_such_module.Cache"}, "Cannot import"),
        ({"kv_cache": lambda index: DenseKVCache()}, "cannot serve block 0"),
        ({"kv_dtype": "int3"}, "kv_dtype"),
    ],
)
def test_a_failed_set_up_leaves_no_cache(options, message):
    model = tiny.model("hybrid")
    old = model.set_kv_caches()
    with pytest.raises(CacheError, match=message):
        model.set_kv_caches(**options)
    assert all(block.attn.kv_cache is None for block in model.transformer.h)
    for stale in (lambda: old.length(0), lambda: model.step({0: [1]})):
        with pytest.raises(CacheError):
            stale()


def test_life_cycle():
    model, other = tiny.model("hybrid"), tiny.model("hybrid")
    model.clear_kv_caches()
    with pytest.raises(CacheError, match="eval"):
        model.train().set_kv_caches()
    model.eval().max_seq_length = 50
    kept = other.set_kv_caches()
    other.step({0: [1, 2]})
    assert model.set_kv_caches(batch_size=3).max_seq_length == 50
    model.step({2: [5, 6]})
    assert [type(block.attn.kv_cache) for block in model.transformer.h[1:3]] == [RecurrentKVCache, DenseKVCache]
    assert model.set_kv_caches(batch_size=3).length(2) == 0
    assert kept.length(0) == 2


def test_a_block_keeps_the_strategy_it_was_given():
    model, own = tiny.model("dense"), PlainCache()
    model.transformer.h[1] = Block(model.config, 1, own).eval()
    model.set_kv_caches(kv_cache="dense")
    assert type(model.transformer.h[1].attn.kv_cache) is DenseKVCache
    model.set_kv_caches()
    assert model.transformer.h[1].attn.kv_cache is own
    model.transformer.h[0].attn.kv_cache = own
    with pytest.raises(CacheError, match="replaced"):
        model.step({0: [1]})


class Counting(RecurrentKVCache):
    calls = 0

    def attend(self, *arguments):
        Counting.calls += 1
        return super().attend(*arguments)


@pytest.mark.parametrize("choice", ["plain_cache.PlainCache", HybridKVCache(PlainCache(), Counting())])
def test_caches_of_a_user(choice, backend):
    model, ids = tiny.model("hybrid", backend), tiny.tokens(90)
    Counting.calls = 0
    model.set_kv_caches(kv_cache=choice)
    assert_close(feed(model, ids, 9), tiny.uncached(model, ids))
    assert Counting.calls == (0 if isinstance(choice, str) else 30)


class RunningMean(KVCache):
    """Not attention at all, and mutable: the output is the mean of the values so far."""

    def allocate(self, layer, capacity):
        return {"sum": Mutable(torch.zeros(layer.value_heads, layer.value_size))}

    def attend(self, q, k, v, state, positions):
        sums = state["sum"] + v.cumsum(0)
        state["sum"] = sums[-1]
        return (sums / (positions[:, None, None] + 1)).repeat_interleave(2, dim=1)


def test_a_mutable_cache_of_a_user_rewinds_forks_and_saves(backend, tmp_path):
    model, ids = tiny.model("dense", backend), tiny.tokens(20)
    memory = model.set_kv_caches(batch_size=3, kv_cache=RunningMean())
    expected = model.step({2: ids})[2]
    model.step({0: ids[:10]})
    assert memory.reachable(0, 9) == 0
    model.step({0: [*ids[10:13], 1, 1]}, tentative=True)
    memory.truncate(0, 13)
    memory.fork(0, 1)
    memory.save(0, tmp_path / "cache")
    memory.load(2, tmp_path / "cache")
    for logits in model.step(dict.fromkeys(range(3), ids[13:])).values():
        assert_close(logits, expected[13:])


def test_a_fixed_size_that_does_not_fit_does_not_stay_in_force():
    llm = tiny.llm("dense", batch_size=2)

    def fail(*arguments):
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("litcache.caches.pool.Storage", fail)
        with pytest.raises(CacheError, match="do not fit"):
            llm.distribute("cpu", fixed_kv_cache_size=128)
    assert llm.complete(tiny.tokens(200), max_new_tokens=1).prompt_tokens == 200


def test_a_bounded_cache_is_refused_where_there_is_no_attention():
    model = tiny.model("hybrid", layer_types=["gdn"])
    with pytest.raises(CacheError, match="has no attention"):
        model.set_kv_caches(kv_cache="h2o", kv_budget=64)
