"""Prefixes that are read once, pinned, and perhaps compressed."""

import json
import sys

import pytest
import tiny
from test_reuse import computed  # noqa: F401

from litcache import LLM, CacheError, LitCacheError
from litcache.cli import main

IDS = tiny.tokens(300)
TEXT = "the llama eats grass and hay. " * 12
GREEDY = {"max_new_tokens": 6, "ignore_eos": True}


def test_a_pinned_prefix_outlasts_other_prompts_until_it_is_released(kind):
    llm = tiny.llm(kind, batch_size=1, cache_bytes=0)
    prefix = llm.prefill(IDS)
    assert prefix.length == 300 and 0 < prefix.nbytes <= llm.memory.nbytes
    for seed in range(1, 4):
        llm.complete(tiny.tokens(9, seed), **GREEDY)
        reply = llm.complete([*IDS, seed], **GREEDY)
        assert (reply.cached_tokens, reply.token_ids) == (300, tiny.greedy(llm.model, [*IDS, seed], 6))
    prefix.release()
    llm.complete([1], **GREEDY)
    assert (prefix.length, prefix.nbytes, llm.complete([*IDS, 1], **GREEDY).cached_tokens) == (0, 0, 0)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "windowed"])
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_a_compressed_prefix_serves_only_prompts_that_contain_all_of_it(kind, draft):
    llm = tiny.llm(kind, draft=draft)
    questions = [[*IDS, *tiny.tokens(5, seed)] for seed in range(3)]
    exact = [reply.token_ids for reply in llm.complete(questions, **GREEDY)]
    llm.model.step({0: IDS})
    llm.memory.compress(0, "keydiff", keep=0.1)

    def by_hand(question):
        llm.memory.fork(0, 1)
        tokens = question[300:]
        for _ in range(6):
            tokens = [int(llm.model.step({1: tokens})[1][-1].argmax())]
            yield tokens[0]

    prefix = llm.prefill(IDS, compress="keydiff", keep=0.1)
    replies = llm.complete(questions, **GREEDY)
    assert [reply.token_ids for reply in replies] == [list(by_hand(question)) for question in questions] != exact
    assert [reply.cached_tokens for reply in replies] == [300] * 3
    for other in (IDS, [*IDS[:299], 1, 2]):
        assert llm.complete(other, **GREEDY).token_ids == tiny.greedy(llm.model, other, 6)
    prefix.release()
    assert [reply.token_ids for reply in llm.complete(questions, **GREEDY)] == exact


@pytest.mark.parametrize("style", ["bytes", "metaspace"])
def test_later_prompts_carry_on_from_text_and_from_conversations(style, tmp_path):
    llm = tiny.llm("hybrid", tiny.write_tokenizer(tmp_path, style))
    system, question = {"role": "system", "content": TEXT}, {"role": "user", "content": "why?"}
    for beginning, options, later in [
        (TEXT, {}, TEXT + " why?"),
        (TEXT, {"sys_prompt": "be brief"}, TEXT + "\n\nwhy?"),
        (TEXT, {"raw": True}, TEXT + " and"),
        ([system], {}, [system, question]),
        ([system, question], {}, [system, question]),
    ]:
        prefix = llm.prefill(beginning, compress="snapkv", **options)
        assert llm.complete(later, **options, **GREEDY).cached_tokens == prefix.length > len(TEXT) - 3
        prefix.release()


@pytest.mark.parametrize("after_a_reply", [False, True])
def test_a_compressed_prefix_is_saved_and_serves_several_questions(folder, tmp_path, after_a_reply):
    llm, questions = LLM.load(folder), [[*IDS, number] for number in range(3)]
    llm.prefill(IDS, keep=0.2)
    if after_a_reply:
        llm.complete(questions[0], **GREEDY)
    llm.save_cache(tmp_path / "cache")
    later = LLM.load(folder, batch_size=1)
    later.load_cache(tmp_path / "cache")
    for question in questions:
        reply = later.complete(question, **GREEDY)
        assert (reply.cached_tokens, reply.token_ids) == (300, llm.complete(question, **GREEDY).token_ids)


def test_a_hybrid_reads_a_prefix_only_once(computed):  # noqa: F811
    llm = tiny.llm("hybrid")
    llm.prefill(IDS)
    assert [llm.complete(prompt, **GREEDY).cached_tokens for prompt in (IDS, [*IDS[:-10], 1])] == [299, 284]
    computed.clear()
    tiny.llm("hybrid").prefill(IDS, compress="snapkv")
    assert sum(computed) == 300 + 64


def test_the_later_of_an_exact_and_a_compressed_pin_serves():
    llm = tiny.llm("dense")

    def compressed_tokens():
        return llm.complete([*IDS, 1], **GREEDY).compressed_tokens

    llm.prefill(IDS)
    llm.prefill(IDS[:200], compress="keydiff")
    assert compressed_tokens() == 200
    exact = llm.prefill(IDS)
    assert compressed_tokens() == 0
    exact.release()
    assert compressed_tokens() == 200


def test_a_prefix_goes_with_the_caches():
    llm = tiny.llm("dense")
    prefix = llm.prefill(IDS)
    llm.distribute("cpu")
    assert (prefix.length, prefix.nbytes) == (0, 0)
    prefix.release()


@pytest.mark.parametrize(
    ("load", "arguments", "message"),
    [
        ({"prefix_reuse": False}, {"prompt": IDS}, "prefix_reuse"),
        ({}, {"prompt": [IDS, IDS]}, "not a batch"),
        ({"max_seq_length": 100}, {"prompt": IDS}, "no room"),
        ({}, {"prompt": IDS, "keep": 2}, "keep must be"),
        ({"kv_cache": "window", "kv_budget": 8}, {"prompt": IDS, "compress": "best"}, "dense cache"),
    ],
)
def test_a_refused_prefix_leaves_nothing(load, arguments, message):
    llm = tiny.llm("dense", **load)
    with pytest.raises(LitCacheError, match=message):
        llm.prefill(**arguments)
    assert llm.memory.nbytes == 0


def test_a_model_with_no_growing_cache_says_so():
    with pytest.raises(CacheError, match="nothing to compress"):
        tiny.llm("recurrent").prefill(IDS, compress="best")


@pytest.fixture
def ask(folder, tmp_path, capsys):
    (tmp_path / "report.txt").write_text(TEXT)

    def run(*flags, question="why?", status=0):
        arguments = ["generate", folder, "--prompt_file", tmp_path / "report.txt", "--json", "--max_new_tokens", 6]
        assert main([*map(str, [*arguments, *flags, *["--prompt", question] * bool(question)])]) == status
        out, err = capsys.readouterr()
        return out and json.loads(out), err

    return run


def test_the_command_compresses_the_file_and_keeps_it(ask, folder, tmp_path):
    llm, cache = LLM.load(folder), tmp_path / "cache"
    prefix = llm.prefill(TEXT.rstrip(), compress="kvzip", keep=0.2)
    expected = llm.complete(TEXT.rstrip() + "\n\nwhy?", max_new_tokens=6).token_ids
    flags = ("--compress", "kvzip", "--keep", 0.2)
    for more in ((), ("--prompt_cache", cache)):
        reply, err = ask(*flags, *more)
        assert (reply["token_ids"], reply["cached_tokens"]) == (expected, prefix.length) and "compressed" in err
    saved = cache.read_bytes()
    reply, err = ask(*flags, "--prompt_cache", cache, question="how?")
    assert reply["cached_tokens"] == prefix.length and "compressed" not in err and cache.read_bytes() == saved
    assert "is compressed" in ask("--prompt_cache", cache)[1] and cache.read_bytes() == saved
    assert "compressed" in ask("--keep", ".6", "--prompt_cache", cache)[1] and len(cache.read_bytes()) > len(saved)
    assert ask(*flags, question=None)[0]["cached_tokens"] > len(TEXT) - 3


def test_an_edited_compressor_does_not_get_its_old_file(ask, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    lines = ["from litcache.kvcache import Compressor", "class Mine(Compressor):"]
    compressed = []
    for sign in ("", "", "-"):
        (tmp_path / "changed.py").write_text("\n".join([*lines, f"    def score(self, x): return {sign}x.positions"]))
        monkeypatch.delitem(sys.modules, "changed", raising=False)
        _, err = ask("--compress", "changed.Mine", "--prompt_cache", tmp_path / "cache")
        compressed.append(("read and compressed" in err, "in place of" in err))
    assert compressed == [(True, False), (False, False), (True, True)]


def test_the_command_needs_a_text_to_compress(folder, capsys):
    assert main(["generate", str(folder), "--prompt", "hi", "--compress", "kvzip"]) == 1
    assert "--prompt_file" in capsys.readouterr().err
