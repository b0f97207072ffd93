"""Whatever is drafted, the reply and the cache are those of plain decoding."""

import collections
import random

import pytest
import tiny
import torch
from tiny import assert_close

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.drafters.base import Draft, Drafter
from litcache.drafters.dflash.files import dflash_files
from litcache.drafters.dflash.model import DFlash, DFlashConfig
from litcache.drafters.ngram import _continuation
from litcache.generate.draft_pacing import Pacer
from litcache.generate.speculation import Speculation

PROMPT = tiny.tokens(5) * 3
CACHES = {
    "exact": {},
    "int4": {"kv_dtype": "int4"},
    "window": {"kv_cache": "window", "kv_budget": 8},
    "h2o": {"kv_cache": "h2o", "kv_budget": 8},
    "snapkv": {"kv_cache": "snapkv", "kv_budget": 16, "kv_dtype": "int8"},
    "own": {"kv_cache": "plain_cache.PlainCache"},
}


class Scripted(Drafter):
    """Knows the whole text, and is right for exactly `right` tokens."""

    def __init__(self, text, right):
        self.text, self.right = text, right

    def propose(self, target, asks):
        following = [(self.text[len(ask.tokens) :] + [0] * ask.count)[: ask.count] for ask in asks]
        return [
            Draft([(x + (i == self.right)) % tiny.VOCAB for i, x in enumerate(some)], [1.0] * len(some))
            for some in following
        ]


def scripted(llm, text, right, count=7):
    llm.session.loop.speculation = Speculation(Scripted(text, right), count)
    llm.model.clear_kv_caches()
    return llm


def latest_state(llm):
    with llm.session.loop.engine() as engine:
        pool = engine.executor.pool
        sequence = pool.sequences[engine.prefixes.cache.latest.key]
    return sequence.tokens, dict(sequence.storage.read(pool.layout.keys, len(sequence), len(sequence)))


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    for kind in ("dense", "hybrid"):
        tiny.llm(kind).save(root / kind)
    layers = tiny.config("dense", n_layer=2, norm_qk="head", block_size=16)
    config = DFlashConfig(layers=layers, target_layers=4, target_layer_ids=[1, 3], block_size=5, mask_token_id=0)
    (root / "dflash").mkdir()
    for name, content in dflash_files(tiny.randomize(DFlash(config)), torch.float32).items():
        (root / "dflash" / name).write_bytes(content)
    return {"ngram": "ngram"} | {path.name: path for path in root.iterdir()}


@pytest.mark.parametrize("cache", CACHES)
def test_every_drafter_gives_the_plain_tokens(kind, cache, drafters):
    if kind == "recurrent" and cache != "exact":
        pytest.skip("there is no attention to cache")

    def replies(llm):
        batch = [PROMPT, PROMPT[:7], [9]]
        return [
            [reply.token_ids for reply in llm.complete(batch, max_new_tokens=12, **options)]
            for options in ({}, {"temperature": 0.8, "seed": 1, "repetition_penalty": 1.2})
        ]

    expected = replies(tiny.llm(kind, **CACHES[cache]))
    for name, draft in drafters.items():
        assert replies(tiny.llm(kind, draft=draft, draft_tokens=3, **CACHES[cache])) == expected, name


@pytest.mark.parametrize("name", ["ngram", "hybrid", "dflash"])
def test_adaptive_drafting_gives_the_plain_tokens(name, drafters, backend, monkeypatch):
    verified, account = [], Pacer.account

    def with_a_steady_clock(self, sequences, rows, tokens, drafting, verifying):
        verified.append(rows - sequences)
        account(self, sequences, rows, tokens, drafting=0.0, verifying=1 + 0.01 * rows)

    monkeypatch.setattr(Pacer, "account", with_a_steady_clock)
    monkeypatch.setattr("litcache.generate.draft_pacing._ROW_COST", 0)  # so that even an unsure drafter is tried
    llm, prompt = tiny.llm("hybrid", draft=drafters[name], backend=backend), list(range(tiny.VOCAB))
    assert llm.complete(prompt, max_new_tokens=12).token_ids == tiny.greedy(llm.model, prompt, 12)
    assert verified[0] == 0 and any(verified)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_model_drafts_perfectly_for_itself(kind, drafters):
    llm = tiny.llm(kind, draft=drafters[kind], draft_tokens=5)
    first = llm.complete(PROMPT, max_new_tokens=25)
    again = llm.complete([*PROMPT, *first.token_ids[:9], 4], max_new_tokens=25)
    assert (first.steps, again.steps) == (4, 4)


@pytest.mark.parametrize("right", range(8))
def test_state_after_a_drafter_that_is_right_for_so_many_tokens(kind, right):
    llm = tiny.llm(kind)
    plain = llm.complete(PROMPT, max_new_tokens=18)
    tokens, expected = latest_state(llm)
    reply = scripted(llm, PROMPT + plain.token_ids, right).complete(PROMPT, max_new_tokens=18)
    held, actual = latest_state(llm)
    assert (reply.token_ids, held) == (plain.token_ids, tokens)
    assert reply.steps == -(-17 // (right + 1))
    for key, tensor in expected.items():
        assert_close(actual[key], tensor)


@pytest.mark.parametrize("offset", range(1, 9))
@pytest.mark.parametrize("ending", ["eos", "stop", "limit"])
def test_an_end_inside_an_accepted_block(ending, offset, tokenizer_dir):
    def letters(tokens, logits):
        return logits.index_fill(0, torch.tensor([text[len(tokens)]]), 1e4)

    llm = tiny.llm("hybrid", tokenizer_dir)
    text = PROMPT + llm.tokenizer.encode("abcdefghijklmnopq")
    if ending == "eos":
        text[len(PROMPT) + offset] = 2
    options = {"stop": "abcdefghij"[offset : offset + 2] if ending == "stop" else None, "logits_processor": letters}
    options["max_new_tokens"] = offset + 1 if ending == "limit" else 16
    plain, reply = llm.complete(PROMPT, **options), scripted(llm, text, 99).complete(PROMPT, **options)
    assert (reply.text, reply.token_ids, reply.finish_reason) == (plain.text, plain.token_ids, plain.finish_reason)
    assert reply.steps <= 2 and latest_state(llm)[0] == PROMPT + reply.token_ids[:-1]
    turn = [*PROMPT, *reply.token_ids, 7]
    later = llm.complete(turn, max_new_tokens=4, ignore_eos=True)
    assert (later.cached_tokens, later.token_ids) == (len(turn) - 2, tiny.greedy(llm.model, turn, 4))


@pytest.mark.parametrize("name", ["ngram", "hybrid", "dflash"])
def test_drafting_with_reuse_streams_and_saved_caches(name, drafters, tokenizer_dir, tmp_path):
    plain, llm = (tiny.llm("hybrid", tokenizer_dir, **x) for x in ({}, {"draft": drafters[name], "draft_tokens": 3}))
    turn = PROMPT + plain.complete(PROMPT, max_new_tokens=6).token_ids
    plain.save_cache(tmp_path / "cache")
    llm.load_cache(tmp_path / "cache")
    for prompt in ([*turn, 8], [*turn, 9], turn[:-3]):
        stream = llm.generate(prompt, max_new_tokens=9, stream=True)
        assert "".join(stream) == plain.generate(prompt, max_new_tokens=9)
        assert stream.completion.cached_tokens >= len(PROMPT) - 1


def test_a_draft_does_not_switch_long_rope_early():
    factors = {"short_factor": [1.0] * 6, "long_factor": [7.0] * 6, "original_max_position_embeddings": 20}
    config = tiny.config("dense", rope_scaling={"rope_type": "longrope", "factor": 2.0, **factors})
    llm = LLM.load(config, "random", precision="32-true")
    tiny.randomize(llm.model)
    expected = llm.complete(PROMPT, max_new_tokens=14).token_ids
    assert scripted(llm, PROMPT + expected, 99).complete(PROMPT, max_new_tokens=14).token_ids == expected


def test_sampling_keeps_its_distribution():
    llm = LLM.load(
        tiny.config("hybrid", vocab_size=5, n_layer=1), "random", draft="ngram", draft_tokens=2, batch_size=32
    )
    tiny.randomize(llm.model)
    options = {"max_new_tokens": 4, "top_p": 0.9, "repetition_penalty": 1.3, "num_samples": 300}
    prompt = [0, 1, 2, 3, 4, 0, 2, 4, 1, 3]
    drafted = llm.complete(prompt, seed=1, **options)
    assert sum(reply.steps for reply in drafted) < 3 * 300
    llm.session.loop.speculation = None
    llm.model.clear_kv_caches()
    assert [x.token_ids for x in llm.complete(prompt, seed=1, **options)] == [x.token_ids for x in drafted]
    a, b = (
        collections.Counter(x.token_ids[2] for x in some) for some in (drafted, llm.complete(prompt, seed=2, **options))
    )
    assert sum((a[token] - b[token]) ** 2 / (a[token] + b[token]) for token in a | b) < 18.5  # chi-squared, p = 0.001


def test_ngram_follows_the_longest_and_then_the_latest_match():
    assert _continuation([1, 2, 7, 8, 3, 2, 9, 1, 2], 3).tokens == [7, 8, 3]
    assert _continuation([2, 7, 2, 8, 2], 5).tokens == [8, 2, 8, 2, 8]
    assert not _continuation([1, 2, 3], 3).tokens


@pytest.mark.parametrize(
    ("acceptance", "cost", "speed"), [(0, 1, 0.93), (0.3, 0.5, 0.93), (0, 0, 0.93), (0.9, 0.03, 2.2)]
)
def test_pacing_on_a_simulated_clock(acceptance, cost, speed):
    pacer, draw, tokens, seconds = Pacer(), random.Random(0), 0, 0
    while tokens < 300:
        count = pacer.tokens_to_ask_for()
        draft = Draft([int(draw.random() < acceptance) for _ in range(count)], [0.9] * count)
        length = min(count, pacer.choose([draft]))
        new = [*draft.tokens[:length], 0].index(0) + 1
        pacer.learn(draft, [1] * new)
        pacer.account(1, length + 1, new, count * cost, 1 + 0.1 * length)
        tokens, seconds = tokens + new, seconds + count * cost + 1 + 0.1 * length
    assert tokens / seconds > speed


def test_the_statistics_show_tokens_a_step(folder, capsys):
    flags = ["--draft", str(folder), "--draft_tokens", "3", "--max_new_tokens", "9", "--precision", "32-true"]
    assert main(["generate", str(folder), "--prompt", "Hi", *flags]) == 0
    assert "4.00 tokens a step" in capsys.readouterr().err


def test_bad_drafters_are_refused(folder, drafters, tmp_path):
    other = tiny.write_tokenizer(tmp_path / "tokenizer", style="metaspace")
    for options, cause in [
        ({"draft": folder, "tokenizer_dir": other}, "another vocabulary"),
        ({"draft": "./ngrams"}, "draft must be"),
        ({"draft_tokens": 3}, "needs a drafter"),
        ({"draft": "ngram", "draft_tokens": 16}, "from 0 to 15"),
    ]:
        with pytest.raises(LitCacheError, match=cause):
            LLM.load(folder, **options)
    with pytest.raises(LitCacheError, match="number of layers is 4, and this one's is 3"):
        LLM.load(tiny.config("dense", n_layer=3), "random", draft=drafters["dflash"])
    with pytest.raises(LitCacheError, match="is a DFlash drafter"):
        LLM.load(drafters["dflash"])
