"""Compressing a sequence: against kvpress, and against a pass without a cache under the same mask."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import tiny
import torch
from attention_sum import AttentionSum
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import assert_close

from litcache import LLM, CacheError
from litcache.attention import MultiHeadSelfAttention
from litcache.compression.choice import BUILT_IN, choose_compressor
from litcache.kvcache import Compressor, EvictingKVCache, Probe
from litcache.testing import check_kv_cache

FIXTURES = Path(__file__).parent / "fixtures"
KVPRESS = load_file(FIXTURES / "kvpress/results.tensors")
IDS = tiny.tokens(330)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


class Random(Compressor):
    """Some heads keep much more than others, and some nothing."""

    across = "layers"

    def score(self, entries):
        return torch.rand(entries.positions.shape) + torch.rand(len(entries.positions), 1) * 2


def full_attention_blocks(model):
    return [index for index, kind in enumerate(model.config.layer_types) if kind == "attention"]


def what_is_kept(model, seq=0):
    """By block, [KV heads, tokens]."""
    memory, masks = model.memory_handle(), {}
    for block in full_attention_blocks(model):
        masks[block] = torch.zeros(model.config.n_query_groups, memory.length(seq), dtype=torch.bool)
        for mask, positions in zip(masks[block], memory.kept(seq, block), strict=True):
            mask[positions] = True
    return masks


def under_masks(model, ids, *compressions):
    """A pass without a cache, in which tokens after each compression see only what it kept."""
    blocks = (index for index, kind in enumerate(model.config.layer_types) if "attention" in kind)

    class Masked(MultiHeadSelfAttention):
        def scaled_dot_product_attention(self, query, k_and_v, mask=None, *, is_causal=False):
            block, heads = next(blocks), query.size(1)
            mask = torch.ones(len(ids), len(ids), dtype=torch.bool).tril() if mask is None else mask
            mask = mask.repeat(heads, 1, 1)
            for kept in (masks[block] for masks in compressions if block in masks):
                length = kept.size(1)
                mask[:, length:, :length] &= kept.repeat_interleave(heads // len(kept), dim=0)[:, None]
            return super().scaled_dot_product_attention(query, k_and_v, mask)

    oracle = copy.deepcopy(model)
    oracle.mha = Masked(model.mha.scale)
    return tiny.uncached(oracle, ids)


@pytest.mark.parametrize("case", [name for name in KVPRESS if "/" in name and "scores" not in name])
def test_scores_and_kept_sets_equal_kvpress(case, backend):
    method, across = case.split("/")
    compressor, scores = choose_compressor(method), []
    compressor.across, select = across, compressor.select
    compressor.select = lambda given, keep: select(scores.extend(given) or given, keep)
    llm = LLM.load(FIXTURES / "kvpress", precision="32-true", backend=backend)
    memory = llm.memory
    llm.model.step({0: KVPRESS["ids"]})
    memory.compress(0, compressor, keep=0.375)

    scores, expected = torch.stack(scores), KVPRESS[f"{method}/scores"]
    protected = scores.isinf()  # kvpress gives these one more than the highest of the others
    assert torch.equal(protected, expected > expected[~protected].max())
    assert torch.allclose(scores[~protected], expected[~protected], rtol=1e-3, atol=1e-5)
    assert torch.equal(torch.stack(list(what_is_kept(llm.model).values())), KVPRESS[case])


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
@pytest.mark.parametrize("method", [Random, "kvzip", "snapkv", "expected_attention", "keydiff"], ids=str)
def test_logits_equal_a_dense_pass_under_the_same_mask(kind, method, backend):
    model = tiny.model(kind, backend)
    memory = model.set_kv_caches(batch_size=2)
    model.step({0: IDS[:250], 1: IDS[:7]})
    memory.compress(0, method, keep=0.6)
    first = what_is_kept(model)
    logits = [model.step({1: [3], 0: part})[0] for part in torch.tensor(IDS[250:300]).split([1, 1, 28, 20])]
    memory.compress(0, method, keep=0.5)
    second = what_is_kept(model)
    logits.append(model.step({0: IDS[300:]})[0])
    assert_close(torch.cat(logits), under_masks(model, IDS, first, second)[250:])
    entries = [sum(int(mask.sum()) for mask in masks.values()) / (2 * len(masks)) for masks in (first, second)]
    assert entries == pytest.approx([150, 100], abs=1) and memory.length(0) == len(IDS)


@pytest.mark.parametrize("kv_dtype", ["float16", "int8", ("int8", "int4")], ids=str)
def test_keeping_everything_moves_codes_as_they_are(kv_dtype, backend):
    model = tiny.model("dense", backend, n_layer=1)
    memory = model.set_kv_caches(batch_size=2, kv_dtype=kv_dtype)
    model.step({0: IDS[:100]})
    memory.fork(0, 1)
    memory.compress(1, "keydiff", keep=1)
    assert_close(*model.step({0: IDS[100:120], 1: IDS[100:120]}).values(), 1e-5)


@pytest.mark.parametrize("across", ["head", "heads", "layers"])
@pytest.mark.parametrize("kv_dtype", ["float16", "int4"])
def test_the_bytes_are_really_freed(across, kv_dtype):
    model = tiny.model("dense", head_size=64, n_layer=2)
    memory = model.set_kv_caches(max_seq_length=4000, kv_dtype=kv_dtype)
    model.step({0: tiny.tokens(4000)}, logits="none")
    before = memory.nbytes
    memory.compress(0, f"keydiff(across={across})", keep=0.25)
    assert 0.25 <= memory.nbytes / before <= 0.275


def test_where_entries_compete():
    class ByPlace(Compressor):
        def score(self, entries):
            return entries.positions / 1000 + torch.arange(2)[:, None] + 2 * entries.layer.index

    def counts(across, keep):
        memory = model.set_kv_caches()
        model.step({0: IDS[:100]})
        memory.compress(0, ByPlace(across), keep)
        return [len(head) for block in range(2) for head in memory.kept(0, block)]

    model = tiny.model("dense", n_layer=2)
    assert counts("head", 0.29) == [29, 29, 29, 29]
    assert counts("heads", 0.3) == [6, 54, 6, 54]
    assert counts("layers", 0.3) == [0, 0, 20, 100]
    assert counts("head", [0.1, 0.9]) == [10, 10, 90, 90]
    assert counts("layers", [0.5, 1]) == [10, 90, 100, 100]


def test_biases_and_new_values_are_what_attention_then_uses(backend):
    class Halving(Compressor):
        """Every token comes twice, with no positions. One of each pair, at twice the weight, is the same."""

        def score(self, entries):
            return entries.positions % 2

        def rewrite(self, entries, kept):
            return entries.values * self.factor, entries.biases + torch.tensor(2.0).log()

    def after(factor):
        memory = model.set_kv_caches()
        model.step({0: twice})
        compressor = Halving()
        compressor.factor = factor
        memory.compress(0, compressor, keep=0.5)
        return torch.cat([model.step({0: part})[0] for part in (IDS[:1], IDS[1:9])])

    model = tiny.model("dense", backend, n_layer=1, rope_base=None)
    twice = [token for token in IDS[:200] for _ in range(2)]
    expected = tiny.uncached(model, twice + IDS[:9])[-9:]
    assert_close(after(1), expected, 1e-3)
    assert not torch.allclose(after(2), expected, atol=1e-2)


@pytest.mark.parametrize("method", ["kvzip", "snapkv", "expected_attention", "keydiff"])
def test_refitting_brings_any_method_closer_to_the_exact_cache(method):
    def error(choice):
        memory = model.set_kv_caches()
        model.step({0: IDS[:200]})
        memory.compress(0, choice, keep=0.25)
        return (model.step({0: IDS[200:260]})[0] - expected).norm()

    model = tiny.model("dense", n_layer=2)
    expected = tiny.uncached(model, IDS[:260])[200:]
    assert error(f"{method}(refit=true)") < 0.8 * error(method)


class Noting:
    uses_queries = uses_inputs = uses_received = True

    def score(self, entries):
        if entries.layer.index == 2 and not self.seen:
            names = ("queries", "queries_before_rope", "keys_before_rope", "inputs", "value_output_norms", "received")
            self.seen.update({name: getattr(entries, name).clone() for name in (*names, "query_positions")})
        return entries.positions


@pytest.mark.parametrize("user", [Compressor, EvictingKVCache])
def test_entries_show_what_the_layer_computed(user, backend):
    model = tiny.model("hybrid", backend, rope_scaling=YARN, rotary_percentage=0.5)
    attn, inputs = model.transformer.h[2].attn, []
    with attn.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0][0])):
        tiny.uncached(model, IDS[:40])
    with torch.no_grad():
        q, k, v = (x.transpose(0, 1) for x in attn.split_heads(*attn.qkv(inputs[0]).split(attn.widths, -1)))
        outputs = [v[head // 2] @ attn.proj.weight[:, 12 * head : 12 * head + 12].T for head in range(4)]

    method = type("Method", (Noting, user), {"seen": {}})
    memory = model.set_kv_caches(kv_cache=method(32) if user is EvictingKVCache else None)
    model.step({0: IDS[:40]})
    model.step({0: [1]}) if user is EvictingKVCache else memory.compress(0, method(), keep=0.5)
    seen, first = method.seen, 32 if user is EvictingKVCache else 0
    assert seen["query_positions"].tolist() == list(range(first, 40))
    assert_close(seen["inputs"], inputs[0][first:])
    assert_close(seen["queries_before_rope"].flatten(0, 1), q[:, first:])
    assert not torch.allclose(seen["queries"], seen["queries_before_rope"], atol=0.1)
    assert_close(seen["keys_before_rope"], k)
    assert_close(seen["value_output_norms"].flatten(0, 1), torch.stack(outputs).norm(dim=-1))
    assert_close(seen["received"].sum(1), torch.full((2,), 40.0))


def test_probes_are_taken_back_and_score_only_their_span(backend):
    class Probing(Compressor):
        def probes(self, context):
            return [Probe([5, 6, 7], range(10)), Probe(context.tokens[:9], range(90, 100))]

        def score(self, entries):
            assert entries.query_positions[0] == 100 and entries.probe_keys.size(1) in (3, 9)
            assert (entries.attention.sum(-1) < 1).all()
            return -entries.positions

    model = tiny.model("hybrid", backend)
    memory = model.set_kv_caches()
    model.step({0: IDS[:100]})
    memory.compress(0, Probing(), keep=0.15)
    assert memory.kept(0, 2)[0].tolist() == [*range(10), *range(90, 95)]
    kept = what_is_kept(model)
    assert_close(model.step({0: IDS[100:110]})[0], under_masks(model, IDS[:110], kept)[100:])


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_nothing_inside_a_compressed_sequence_can_be_reached_but_0(kind):
    model = tiny.model(kind)
    memory = model.set_kv_caches()
    for part in (IDS[:50], IDS[50:100]):
        model.step({0: part})
        memory.checkpoint(0)
    memory.compress(0, "keydiff")
    model.step({0: IDS[100:110]})
    assert [memory.reachable(0, n) for n in (50, 99, 100, 105)] == [0, 0, 100, 105 if kind == "dense" else 100]
    with pytest.raises(CacheError, match="Truncate to 0"):
        memory.truncate(0, 99)
    with pytest.raises(CacheError, match="cannot shift"):
        memory.shift(0, 1, 5)


@pytest.mark.parametrize("kv_dtype", [None, ("int8", "int4")], ids=str)
@pytest.mark.parametrize("method", ["best", "snapkv", AttentionSum], ids=str)
def test_a_compressed_sequence_batches_forks_rewinds_and_saves(method, kv_dtype):
    check_kv_cache(choose_compressor(method), kv_dtype=kv_dtype)


def test_the_check_catches_a_compressor_that_is_not_repeatable():
    with pytest.raises(AssertionError, match="same entries"):
        check_kv_cache(Random)


def test_what_other_caches_keep():
    model = tiny.model("windowed")
    memory = model.set_kv_caches(batch_size=2, kv_cache="window", kv_budget=8)
    model.step({0: IDS[:21]})
    assert [head.tolist() for head in memory.kept(0, 0)] == [[17, 18, 19, 20]] * 2
    assert [head.tolist() for head in memory.kept(0, 1)] == [[0, 1, 2, 3, 16, 17, 18, 19, 20]] * 2
    assert [len(head) for head in memory.kept(1, 1)] == [0, 0]
    with pytest.raises(CacheError, match="recurrent"):
        tiny.model("hybrid").set_kv_caches().kept(0, 0)


def broken(**methods):
    return type("Broken", (Compressor,), {"score": lambda self, entries: entries.positions} | methods)


@pytest.mark.parametrize(
    ("caches", "method", "keep", "message"),
    [
        ({}, "kvzap", 0.5, "Did you mean 'kvzip'"),
        ({}, "kvzip(across=all)", 0.5, "across must be one of"),
        ({}, "kvzip(size=3)", 0.5, "size"),
        ({}, "kvzip(open('x'))", 0.5, "Cannot read the arguments"),
        ({}, "os.getcwd", 0.5, "or a Compressor"),
        ({}, "keydiff", 0, "keep must be"),
        ({}, "keydiff", 30, "such as 0.3"),
        ({}, "keydiff", [0.5, 0.5], "has 1 layers"),
        ({"max_seq_length": 60}, "kvzip", 0.5, "room for only 10"),
        ({"fixed": True, "max_seq_length": 60}, "keydiff", 0.5, "fixed"),
        ({"kv_cache": "h2o", "kv_budget": 8}, "keydiff", 0.5, "needs the dense cache"),
        ({"kv_cache": "plain_cache.PlainCache"}, "keydiff", 0.5, "needs the dense cache"),
        ({}, broken(score=lambda self, entries: entries.keys), 0.5, r"Broken.score must return a tensor of \[2, 50\]"),
        ({}, broken(score=lambda self, entries: entries.biases / 0), 0.5, "not numbers"),
        ({}, broken(score=lambda self, entries: entries.queries), 0.5, "uses_queries"),
        ({}, broken(select=lambda self, scores, keep: scores), 0.5, "boolean mask"),
        ({}, broken(probes=lambda self, context: [Probe([tiny.VOCAB])]), 0.5, "token id 300"),
        ({}, broken(rewrite=lambda self, x, kept: (x.values * 1e9, x.biases + 1e9)), 0.5, "too large"),
    ],
)
def test_a_refused_compression_changes_nothing(caches, method, keep, message):
    model = tiny.model("hybrid")
    memory = model.set_kv_caches(batch_size=2, **caches)
    model.step({0: IDS[:50], 1: IDS[:50]})
    with pytest.raises(CacheError, match=message):
        memory.compress(0, method, keep)
    assert set(model.executor.pool.sequences) == {0, 1}
    assert_close(*model.step({0: IDS[50:55], 1: IDS[50:55]}).values())


@pytest.mark.parametrize(("method", "length"), list(itertools.product(BUILT_IN, [1, 3, 6])))
def test_the_shortest_sequences_can_be_compressed(method, length):
    model = tiny.model("dense", n_layer=2)
    memory = model.set_kv_caches()
    model.step({0: IDS[:length]})
    for _ in range(2):
        memory.compress(0, method, keep=0.1)
    assert model.step({0: [1]})[0].isfinite().all()


def test_only_a_compressed_sequence_is_saved_as_version_2(tmp_path):
    model, versions = tiny.model("hybrid"), []
    memory = model.set_kv_caches()
    model.step({0: IDS[:50]})
    for _ in range(2):
        memory.save(0, tmp_path / "cache")
        with safe_open(tmp_path / "cache", "pt") as file:
            versions.append(file.metadata()["version"])
        memory.compress(0, "best")
    assert versions == ["1", "2"]
    with pytest.raises(CacheError, match="not fixed"):
        model.set_kv_caches(1, 64, fixed=True).load(0, tmp_path / "cache")


def test_version_2_of_the_saved_cache_opens(backend):
    llm = LLM.load(FIXTURES / "model-v1", precision="32-true", kv_dtype="int8,int4", backend=backend)
    expected = json.loads((FIXTURES / "cache-v2.json").read_text())
    llm.memory.load(0, FIXTURES / "cache-v2.safetensors")
    assert [head.tolist() for head in llm.memory.kept(0, expected["block"])] == expected["kept"]
    assert_close(llm.model.step({0: expected["tokens"]})[0][-1], torch.tensor(expected["logits"]), 2e-2)


@pytest.mark.parametrize("across", ["heads", "layers"])
def test_ties_go_to_the_latest_entries_of_every_head(across):
    model = tiny.model("dense", n_layer=2)
    memory = model.set_kv_caches()
    model.step({0: IDS[:120]})
    memory.compress(0, f"snapkv(across={across})", keep=0.25)
    assert [head.tolist() for block in range(2) for head in memory.kept(0, block)] == [list(range(90, 120))] * 4
