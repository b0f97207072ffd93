"""Every cache with every type and kind of model, and the conformance check itself."""

import warnings
from pathlib import Path

import pytest
import tiny
import torch
from plain_cache import PlainCache

from litcache import CacheError
from litcache.caches.saved import describe_cache
from litcache.kvcache import AppendOnly, EvictingKVCache, HybridKVCache, RecurrentKVCache
from litcache.testing import check_kv_cache

CACHES = [
    "dense",
    "recurrent",
    "hybrid",
    "window",
    "h2o",
    "snapkv",
    "key_norm_policy.KeyNormPolicy",
    "plain_cache.PlainCache",
]
DTYPES = ["float32", "float16", "int8", "int4", "int8,int4"]
KINDS = {  # with as few layers as keep each kind, for the conformance check
    "dense": {"n_layer": 1},
    "windowed": {"n_layer": 2},
    "hybrid": {"n_layer": 2, "layer_types": ["gdn", "attention"]},
    "recurrent": {"n_layer": 2},
}


def documented(cache, kind, dtype):
    """What the table in the manual says of this combination."""
    text = (Path(__file__).parents[1] / "docs/caches.md").read_text().split("## What works together")[1]
    row = next(line for line in text.splitlines() if line.startswith("|") and f"`{cache.rpartition('.')[2]}`" in line)
    column = list(KINDS).index(kind)
    return {"All": True, "Floats": "float" in dtype, "Refused": False}[row.split("|")[2 + column].strip()]


def same_slots_as(cache, kind, dtype):
    """The first combination that gives this model the same slots. Only that one takes the slow conformance check."""
    if kind == "recurrent":  # it has no keys or values to store
        return {"kv_cache": "recurrent", "kv_dtype": "float32"}
    return {"kv_cache": "dense" if cache == "hybrid" else cache, "kv_dtype": dtype}


def slots_of(llm):
    return describe_cache(llm.session.executor().pool.layout)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache", CACHES)
def test_it_batches_rewinds_forks_saves_and_reuses_or_is_refused(cache, dtype, kind):
    options = {"kv_cache": cache, "kv_dtype": dtype, "kv_budget": 64 if cache in CACHES[3:7] else None}
    if not documented(cache, kind, dtype):
        with pytest.raises(CacheError):
            tiny.llm(kind, **options)
        return
    llm, document = tiny.llm(kind, **options), tiny.tokens(120)
    checked = options | same_slots_as(cache, kind, dtype)
    if checked == options:
        check_kv_cache(config=tiny.config(kind, **KINDS[kind]), **options)
    else:
        assert slots_of(llm) == slots_of(tiny.llm(kind, **checked))
    llm.complete([*document, 1, 1], max_new_tokens=2)
    warm = llm.complete([*document, 2], max_new_tokens=1, logprobs=tiny.VOCAB)
    llm.memory.reset()
    cold = llm.complete([*document, 2], max_new_tokens=1, logprobs=tiny.VOCAB)
    assert warm.cached_tokens >= 106 and cold.cached_tokens == 0
    tolerance = 1e-3 if dtype == "float32" else 0.05
    assert warm.logprobs[0].alternatives == pytest.approx(cold.logprobs[0].alternatives, abs=tolerance)


@pytest.mark.parametrize("cache", ["dense", RecurrentKVCache(), HybridKVCache(), PlainCache])
def test_the_exact_caches_are_exact(cache):
    check_kv_cache(cache, exact=True)


class SeesTheFuture(PlainCache):
    def attend(self, q, k, v, state, positions):
        return super().attend(q, k, v, state, positions[-1:].expand(len(q)))


class RemembersOnItself(PlainCache):
    def attend(self, q, k, v, state, positions):
        lengths = vars(self).setdefault("_lengths", {})
        state.length = min(state.length, lengths.get(state.layer.index, 0))
        lengths[state.layer.index] = state.length + len(q)
        return super().attend(q, k, v, state, positions)


class MarksMutableStateAppendOnly(PlainCache):
    def allocate(self, layer, capacity):
        return super().allocate(layer, capacity) | {"sum": AppendOnly(torch.zeros(capacity, 1, layer.value_size))}

    def attend(self, q, k, v, state, positions):
        sums = state["sum"][0] + v[:, :1].cumsum(0)
        state["sum"][0] = sums[-1]
        return super().attend(q, k, v, state, positions) + sums / 10


class SharesItsTensors(PlainCache):
    def allocate(self, layer, capacity):
        return vars(self).setdefault("_made", {}).setdefault(layer, super().allocate(layer, 1000))


class ReadsUnwrittenEntries(PlainCache):
    def attend(self, q, k, v, state, positions):
        state["v"][state.length :] = torch.nan
        return super().attend(q, k, v, state, positions) + 0 * state["v"].sum()


class ForgetsTheScale(PlainCache):
    def attend(self, q, k, v, state, positions):
        return super().attend(q / state.layer.scale, k, v, state, positions)


@pytest.mark.parametrize(
    ("cache", "promise"),
    [
        (SeesTheFuture, "No token may see a later one"),
        (RemembersOnItself, "its batch"),
        (MarksMutableStateAppendOnly, "leave no trace"),
        (SharesItsTensors, "its batch"),
        (ReadsUnwrittenEntries, "off by nan"),
        (ForgetsTheScale, "An exact cache"),
    ],
)
def test_the_check_catches_a_broken_cache(cache, promise):
    with pytest.raises(AssertionError, match=promise):
        check_kv_cache(cache, exact=cache is ForgetsTheScale)


class ScoresAtRandom(EvictingKVCache):
    def score(self, entries):
        return torch.rand(entries.positions.shape)


@pytest.mark.parametrize(
    "cache",
    [f"{__name__}.ScoresAtRandom(budget=128)", HybridKVCache(ScoresAtRandom(128)), lambda block: ScoresAtRandom(128)],
    ids=["brackets", "hybrid", "function"],
)
def test_the_check_reads_past_a_budget_however_that_is_given(cache):
    with pytest.raises(AssertionError, match="steps of 1 must equal one step"):
        check_kv_cache(cache)


def test_the_check_says_when_a_budget_is_too_large_to_reach():
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="may never evict"):
        warnings.simplefilter("error")  # which spares the check itself
        check_kv_cache(ScoresAtRandom(1000))


def test_a_budget_is_given_once():
    assert "budget=16" in slots_of(tiny.llm("dense", kv_cache="h2o(budget=16)", kv_budget=16))
    with pytest.raises(CacheError, match="kv_budget is 32, but kv_cache has budget=16"):
        tiny.llm("dense", kv_cache="h2o(budget=16)", kv_budget=32)
