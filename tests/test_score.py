"""`LLM.score`, and prompts that are scored before their reply, against the logits of a pass with no cache."""

import math
import random
from concurrent.futures import ThreadPoolExecutor

import oracles
import pytest
import tiny
import tokenizers
import torch
from test_peft import peft_logits, train_in_peft

from litcache import LLM, LitCacheError
from litcache.generate.options import GenerationOptions
from litcache.generate.scoring import ScoringRequest
from litcache.runtime.plan import MICRO_BATCH_TOKENS


def picked(logits, ids, start):
    """The log-probabilities of `ids[start:]`, given a row of logits for each id."""
    logprobs = logits.log_softmax(-1)
    return [float(logprobs[place - 1, ids[place]]) for place in range(start, len(ids))]


def expected(llm, context, continuation):
    ids = context + continuation
    return pytest.approx(picked(tiny.uncached(llm.model, ids), ids, len(context)), abs=2e-4)


def passes(llm, monkeypatch):
    """A list that gets the tokens and the rows of logits of each later plan."""
    executor = llm.session.executor()
    run = executor.run
    seen = []

    def counting(plan, *others, **options):
        appends = plan.appends.values()
        seen.append((sum(len(each.tokens) for each in appends), sum(each.logit_count for each in appends)))
        return run(plan, *others, **options)

    monkeypatch.setattr(executor, "run", counting)
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_texts_that_overlap_in_any_way_score_as_they_do_alone(kind, backend, seed):
    generator = random.Random(seed)
    llm = tiny.llm(kind, backend=backend, batch_size=generator.choice([2, 3, 8]))
    stems = [tiny.tokens(40, seed)]
    for _ in range(3):
        contexts, continuations = [], []
        for _ in range(5):
            stem = generator.choice(stems)
            ids = stem[: generator.randint(2, len(stem))] + tiny.tokens(generator.choice([0, 1, 9]), generator.random())
            stems.append(ids)
            cut = generator.randint(1, len(ids) - 1)
            contexts.append(ids[:cut])
            continuations.append(ids[cut:])
        for score, context, continuation in zip(
            llm.score(contexts, continuations), contexts, continuations, strict=True
        ):
            assert score.token_ids == continuation and score.token_logprobs == expected(llm, context, continuation)
        prompt = generator.choice(stems)  # what scoring leaves warm must serve a reply, and the other way round
        reply = llm.complete(prompt, max_new_tokens=3).token_ids
        assert reply == tiny.greedy(llm.model, prompt, 3)
        stems.append(prompt + reply)


@pytest.mark.parametrize("cache_bytes", [None, 1_000_000])
def test_choices_and_examples_are_computed_once(kind, cache_bytes, monkeypatch):
    llm = tiny.llm(kind, cache_bytes=cache_bytes)
    seen = passes(llm, monkeypatch)
    examples = tiny.tokens(200)
    contexts = [[*examples, 256 + question, *tiny.tokens(19, question)] for question in range(6) for _ in range(4)]
    choices = [[270 + choice, 5, 6] for _ in range(6) for choice in range(4)]
    scores = llm.score(contexts, choices)
    assert scores[-1].token_logprobs == expected(llm, contexts[-1], choices[-1])
    assert sum(tokens for tokens, _ in seen) == 200 + 6 * 19 + 24 * 3
    assert sum(rows for _, rows in seen) == 24 * 3
    assert scores[-1].cached_tokens == 219


@pytest.mark.parametrize("beginning", [0, 2])
def test_choices_that_differ_in_their_last_token_share_its_logits(beginning, monkeypatch):
    llm = tiny.llm("hybrid")
    context = tiny.tokens(30)
    *shared, likeliest = tiny.greedy(llm.model, context, beginning + 1)
    seen = passes(llm, monkeypatch)
    choices = [[*shared, last] for last in range(tiny.VOCAB)]
    scores = llm.score(context, choices)
    assert sum(rows for _, rows in seen) == beginning + 1
    assert [score.token_ids for score in scores] == choices
    assert [score.token_ids[-1] for score in scores if score.is_greedy] == [likeliest]
    assert [score.cached_tokens for score in scores[:2]] == [0, 30]
    for last in (0, 1, 17, tiny.VOCAB - 1):
        assert scores[last].token_logprobs == expected(llm, context, choices[last])


def test_a_prompt_on_disk_is_used_up_to_where_scoring_starts(tmp_path):
    ids = tiny.tokens(700)
    writer = tiny.llm("dense", cache_dir=tmp_path)
    writer.score(ids)
    writer.session.loop.clear_caches()
    reader = tiny.llm("dense", cache_dir=tmp_path)
    score = reader.score(ids[:600], ids[600:])
    assert 0 < score.cached_tokens < 600 and score.token_logprobs == expected(reader, ids[:600], ids[600:])


def test_a_long_text_never_has_all_its_logits(monkeypatch):
    llm = tiny.llm("hybrid")
    seen = passes(llm, monkeypatch)
    ids = tiny.tokens(1300)
    score = llm.score(ids)
    assert score.token_logprobs == expected(llm, ids[:1], ids[1:])
    assert score.logprob == pytest.approx(sum(score.token_logprobs))
    assert score.perplexity == pytest.approx(math.exp(-score.logprob / 1299))
    assert max(rows for _, rows in seen) == MICRO_BATCH_TOKENS


@pytest.mark.parametrize("wrong", [None, 0, 17, 39])
def test_is_greedy(wrong):
    llm = tiny.llm("dense")
    context = tiny.tokens(5)
    reply = llm.complete(context, max_new_tokens=40 if wrong is None else wrong + 1).token_ids
    if wrong is not None:
        reply[-1] = (reply[-1] + 1) % tiny.VOCAB
        reply += llm.complete(context + reply, max_new_tokens=20).token_ids
    assert llm.score(context, reply).is_greedy == (wrong is None)


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache": "window", "kv_budget": 32},
        {"kv_cache": "h2o", "kv_budget": 32},
        {"kv_dtype": "int4"},
        {"kv_dtype": "int4", "draft": "ngram", "prefix_reuse": False},
    ],
    ids=str,
)
def test_a_score_is_that_of_a_reply_through_the_same_cache(options):
    context = tiny.tokens(90)
    reply = tiny.llm("hybrid", **options).complete(context, max_new_tokens=30, logprobs=0, temperature=1, seed=1)
    score = tiny.llm("hybrid", **options).score(context, reply.token_ids)
    assert score.token_logprobs == pytest.approx([token.logprob for token in reply.logprobs], abs=2e-3)
    assert score.token_logprobs != pytest.approx(
        tiny.llm("hybrid").score(context, reply.token_ids).token_logprobs, 2e-3
    )


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_compressed_prefix_serves_only_what_comes_after_it(kind):
    llm = tiny.llm(kind)
    ids = tiny.tokens(70)
    memory = llm.memory
    llm.model.step({0: ids[:60]})
    memory.compress(0, "keydiff", keep=0.3)
    by_hand = picked(llm.model.step({0: ids[60:]})[0], ids[60:], 1)
    llm.prefill(ids[:60], compress="keydiff", keep=0.3)
    after, within = llm.score([ids[:61], ids[:50]], [ids[61:], ids[50:]])
    assert after.compressed_tokens == 60 and after.token_logprobs == pytest.approx(by_hand, abs=2e-4)
    assert after.token_logprobs != expected(llm, ids[:61], ids[61:])
    assert within.compressed_tokens == 0 and within.token_logprobs == expected(llm, ids[:50], ids[50:])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_each_text_has_its_adapter(tmp_path):
    oracles.make("llama").save_pretrained(tmp_path / "base")
    tuned = train_in_peft(tmp_path / "base", tmp_path / "lora", target_modules="all-linear")
    llm = LLM.load(tmp_path / "base", precision="32-true", adapters={"mine": tmp_path / "lora"})
    ids = tiny.tokens(23)
    with_it, without = llm.score([ids[:15]] * 2, ids[15:], adapter=["mine", None])
    assert with_it.token_logprobs == pytest.approx(
        picked(peft_logits(tmp_path / "base", tuned, ids), ids, 15), abs=2e-4
    )
    assert without.token_logprobs == expected(llm, ids[:15], ids[15:]) != with_it.token_logprobs


def test_long_rope_switches_where_it_does_in_a_reply():
    factors = {"short_factor": [1.0] * 6, "long_factor": [7.0] * 6, "original_max_position_embeddings": 20}
    config = tiny.config("dense", rope_scaling={"rope_type": "longrope", "factor": 2.0, **factors})
    llm = LLM.load(config, "random", precision="32-true")
    tiny.randomize(llm.model)
    ids = tiny.tokens(30)
    one_by_one = [float(tiny.uncached(llm.model, ids[:n])[-1].log_softmax(-1)[ids[n]]) for n in range(1, 30)]
    assert llm.score(ids).token_logprobs == pytest.approx(one_by_one, abs=2e-4)
    assert llm.score(ids[:12], ids[12:]).token_logprobs == pytest.approx(one_by_one[11:], abs=2e-4)


def test_a_step_that_is_cut_short_scores_nothing_twice(kind, monkeypatch):
    llm = tiny.llm(kind)
    ids = tiny.tokens(60)
    (request,) = llm.session.scoring_job(ids[:9], ids[9:], GenerationOptions())
    loop = llm.session.loop
    loop.submit([request])
    for _ in range(3):
        loop.step([request], budget=10)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ScoringRequest, "score", lambda *_: 1 / 0)
        loop.step([request], budget=10)
    while not request.done:
        loop.step([request], budget=10)
    assert [token.logprob for token in request.scored] == expected(llm, ids[:9], ids[9:])


def test_scores_and_replies_share_steps():
    llm = tiny.llm("hybrid", draft="ngram")
    ids = tiny.tokens(10) * 6
    with ThreadPoolExecutor(4) as threads:
        reply = threads.submit(llm.complete, ids, max_new_tokens=30)
        scores = [threads.submit(llm.score, ids[:cut], ids[cut:]) for cut in (1, 30, 59)]
    assert reply.result().token_ids == tiny.greedy(llm.model, ids, 30)
    for cut, score in zip((1, 30, 59), scores, strict=True):
        assert score.result().token_logprobs == expected(llm, ids[:cut], ids[cut:])


@pytest.mark.parametrize("wants_reply", [True, False])
def test_an_echo_scores_its_prompt_with_alternatives(kind, wants_reply):
    llm = tiny.llm(kind)
    prompts = [tiny.tokens(40), tiny.tokens(40), tiny.tokens(1)]
    job = llm.session.job(prompts, GenerationOptions(max_new_tokens=3, logprobs=2))
    echoes = llm.session.loop.completions(llm.session.echo_requests(job, wants_reply))
    for prompt, echo in zip(prompts, echoes, strict=True):
        assert [token.logprob for token in echo.scored] == expected(llm, prompt[:1], prompt[1:])
        likeliest = tiny.uncached(llm.model, prompt)[:-1].topk(2).indices.tolist()
        assert [list(token.alternatives) for token in echo.scored] == likeliest
        assert echo.token_ids == (tiny.greedy(llm.model, prompt, 3) if wants_reply else [])
        assert (echo.prompt_tokens, echo.finish_reason) == (len(prompt), "length")


def test_texts_become_the_tokens_that_a_reply_would_have(tmp_path):
    llm = tiny.llm("dense", tiny.write_tokenizer(tmp_path, "pieces"))
    core = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))

    def check(score, before, whole, add_special_tokens):
        start = len(core.encode(before, add_special_tokens=add_special_tokens).ids)
        ids = core.encode(whole, add_special_tokens=add_special_tokens).ids
        assert score.token_ids == ids[start:] and score.token_logprobs == expected(llm, ids[:start], ids[start:])

    check(llm.score("ab", "cd", raw=True), "ab", "abcd", True)  # alone, "cd" would get a space before it
    check(llm.score("ab ", " cd", raw=True), "ab", "ab  cd", True)  # the two spaces are one token
    check(llm.score("ab cd"), "", "ab cd", True)
    chat = "<|im_start|>system\nbe<|im_end|>\n<|im_start|>user\nab<|im_end|>\n"
    opened = chat + "<|im_start|>assistant\n"
    check(llm.score("ab", "cd", sys_prompt="be"), opened, opened + "cd", False)
    check(llm.score([{"role": "user", "content": "ab"}], sys_prompt="be"), "<|im_start|>", chat, False)
    assert llm.tokenizer.eos_id not in llm.score("ab", "<|im_end|>").token_ids
    assert llm.score("ab", "<|im_end|>", raw=True).token_ids == [llm.tokenizer.eos_id]


def test_lists_give_lists(tokenizer_dir):
    llm = tiny.llm("dense", tokenizer_dir)
    alone = [llm.score("Hi", "yes").logprob, llm.score("Hi", "no").logprob, llm.score("Ho", "no").logprob]
    assert [score.logprob for score in llm.score("Hi", ["yes", "no"])] == pytest.approx(alone[:2], abs=1e-4)
    assert [score.logprob for score in llm.score(["Hi", "Ho"], "no")] == pytest.approx(alone[1:], abs=1e-4)
    no = torch.tensor(llm.tokenizer.encode("no"))
    assert [score.logprob for score in llm.score(["Hi"], [no])] == pytest.approx(alone[1:2], abs=1e-4)


def test_the_last_token_needs_no_room():
    llm = tiny.llm("dense", max_seq_length=20)
    ids = tiny.tokens(22)
    assert len(llm.score(ids[:21]).token_logprobs) == 20
    with pytest.raises(LitCacheError, match="at most 21 can be scored"):
        llm.score(ids[:5], ids[5:])


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("Hi", ""), {}, "no token to score"),
        (("Hi", []), {}, "no token to score"),
        (("H",), {}, "no token to score"),
        (("", "a"), {}, "prompt is empty"),
        (("Hi", 5), {}, "not int"),
        (("Hi", [5, 999]), {}, "token id 999"),
        (("Hi", ["a", ["b"]]), {}, "Text 2: Batches do not nest"),
        ((["a", "b"], ["c"]), {}, "2 prompts and 1 continuations"),
        (("Hi",), {"sys_prompt": "a"}, "Leave sys_prompt out"),
        (([5], "a"), {"sys_prompt": "a"}, "token ids"),
        (("Hi", "a"), {"adapter": [None]}, "give one name"),
        (("Hi", "a"), {"adapter": "none"}, "none"),
    ],
)
def test_bad_input_is_refused(arguments, options, words, tokenizer_dir):
    with pytest.raises(LitCacheError, match=words):
        tiny.llm("dense", tokenizer_dir).score(*arguments, **options)


def test_logits_that_are_not_finite_are_refused():
    llm = tiny.llm("dense")
    with torch.no_grad():
        llm.model.lm_head.weight[7] = math.nan
    with pytest.raises(LitCacheError, match="not finite"):
        llm.score([3, 4], [5])
