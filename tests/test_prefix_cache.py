"""What stays warm under a budget, what it costs, and what a reply says about it."""

import random

import pytest
import tiny
from test_reuse import exact

from litcache import LitCacheError
from litcache.caches.history import common_length
from litcache.cli import shared
from litcache.generate.prefixes.tree import PrefixTree

SYSTEM = tiny.tokens(600)
ONE = {"max_new_tokens": 1}


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_equals_a_search_of_all_texts(seed):
    draw, tree, texts = random.Random(seed), PrefixTree(), {}
    for _ in range(300):
        key, tokens = str(draw.randrange(12)), [draw.randrange(2) for _ in range(draw.randrange(9))]
        if draw.random() < 0.3:
            tree.remove(key)
            texts.pop(key, None)
        else:
            tree.put(key, tokens)
            texts[key] = tokens
            tree.node_at(tokens[:2])
        probe = [draw.randrange(2) for _ in range(9)]
        common = {key: common_length(text, probe) for key, text in texts.items()}
        assert tree.longest_common(probe) == max(common.values(), default=0)
        for node, agreed in tree.walk(probe):
            assert set(node.holders) == {key for key, length in common.items() if length >= agreed}


def test_more_conversations_stay_warm_than_run_together(kind):
    llm = tiny.llm(kind, batch_size=2)
    chats = [SYSTEM + [number] * 10 for number in range(9)]
    first = [llm.complete(chat, **ONE).cached_tokens for chat in chats]
    assert first[0] == 0 and first[1] >= 590 and first[2:] == [600] * 7
    for chat in chats:
        assert llm.complete([*chat, 5, 6], **ONE).cached_tokens == 610
    exact(llm, [*chats[0], 5, 6, 7])


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed_hybrid"])
@pytest.mark.parametrize("limit", ["cache_bytes", "checkpoint_bytes"])
def test_a_branch_point_outlives_its_leaves(kind, limit):
    one = tiny.llm(kind)
    one.prefill(SYSTEM)
    budget = one.memory.nbytes * (6 if kind == "windowed_hybrid" else 2)
    llm = tiny.llm(kind, **{limit: budget})
    for number in range(15):
        reply = llm.complete(SYSTEM + tiny.tokens(20, seed=number + 1), **ONE)
        assert number < 3 or reply.cached_tokens >= 600
        for other in range(3):
            llm.complete([number, other, 7], **ONE)
        assert limit != "cache_bytes" or llm.memory.nbytes <= budget


def test_a_long_prompt_outlives_many_tiny_ones_whose_states_are_as_large():
    llm = tiny.llm("recurrent", cache_bytes=60_000)
    llm.complete(SYSTEM, **ONE)
    for number in range(40):
        llm.complete([number, 1, 2], **ONE)
    assert exact(llm, [*SYSTEM, 1]).cached_tokens == 600


def test_of_equal_conversations_the_least_recently_used_goes():
    llm = tiny.llm("dense", cache_bytes=int(3.5 * 64 * 768))
    a, b, c, d = (tiny.tokens(60, seed) for seed in range(4))
    for prompt in (a, b, c, a, d):
        llm.complete(prompt, **ONE)
    assert [llm.complete(prompt, **ONE).cached_tokens for prompt in (a, c, d, b)] == [59, 59, 59, 0]


def test_a_chat_larger_than_the_budget_can_still_go_back_a_turn():
    llm = tiny.llm("hybrid", cache_bytes=20_000)
    llm.complete(SYSTEM, **ONE)
    assert exact(llm, [*SYSTEM[:-3], 1, 1, 1, 1]).cached_tokens == 600 - 16


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_64_samples_store_their_prompt_once(kind):
    llm, prompt, peak = tiny.llm(kind, batch_size=64), tiny.tokens(2000), 0

    def watch(tokens, logits):
        nonlocal peak
        if len(tokens) == 2001:
            peak = max(peak, llm.memory.nbytes)
        return logits

    def bytes_for(tokens):
        model = tiny.model(kind)
        memory = model.set_kv_caches()
        model.step({0: tokens}, logits="none")
        return memory.nbytes

    llm.complete(prompt, max_new_tokens=3, temperature=1.0, num_samples=64, logits_processor=watch)
    assert 64 * bytes_for([1]) < peak <= 1.5 * bytes_for(prompt) + 64 * bytes_for([1])


@pytest.mark.parametrize("kv_cache", ["h2o", "window"])
def test_checkpoints_never_make_a_bounded_cache_larger_than_the_exact_one(kv_cache):
    llm, chat = tiny.llm("dense", kv_cache=kv_cache, kv_budget=32), tiny.tokens(120)
    for turn in range(60):
        chat += [*llm.complete(chat, max_new_tokens=2).token_ids, *tiny.tokens(5, turn)]
        assert llm.memory.nbytes <= len(chat) * 768
    assert llm.complete([*chat[:-10], 1], **ONE).cached_tokens >= len(chat) - 30


def test_a_reply_says_why_reuse_stopped():
    def miss(llm, prompt):
        reply = llm.complete(prompt, **ONE)
        return reply.cached_tokens, reply.miss_reason, reply.missed_tokens

    llm = tiny.llm("hybrid")
    assert miss(llm, SYSTEM) == (0, "new_text", 0)
    assert miss(llm, [*SYSTEM, 1]) == (600, "new_text", 0)
    assert miss(llm, [*SYSTEM[:400], 1]) == (600 - 256, "no_checkpoint", 56)
    assert "cached) in" in shared.statistics(llm.complete(SYSTEM, **ONE), drafting=False)

    llm = tiny.llm("dense", cache_bytes=0)
    llm.complete([SYSTEM, [1, 2]], **ONE)
    llm.complete([1, 2], **ONE)
    reply = llm.complete([*SYSTEM[:400], 1], **ONE)
    assert "(0 cached, 400 computed again: evicted)" in shared.statistics(reply, drafting=False)
    assert miss(tiny.llm("dense", prefix_reuse=False), SYSTEM) == (0, "reuse_off", 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_bytes": -1}, "cache_bytes must be"),
        ({"cache_dir_bytes": 10**9}, "Give cache_dir too"),
        ({"cache_dir": "unused", "cache_dir_bytes": 10}, "counts bytes"),
        ({"cache_dir": ""}, "cache_dir is empty"),
        ({"cache_dir": "unused", "prefix_reuse": False}, "prefix_reuse is off"),
        ({"cache_dir": __file__}, "Give another cache_dir"),
    ],
)
def test_impossible_options_are_refused_at_load(options, message):
    with pytest.raises(LitCacheError, match=message):
        tiny.llm("dense", **options)
