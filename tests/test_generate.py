"""`LLM.generate` and `LLM.complete`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from litcache import LLM, CacheError, LitCacheError

PROMPTS = [tiny.tokens(n, seed=n) for n in (1, 3, 11, 70, 5)]


@pytest.fixture
def llm(tokenizer_dir):
    return tiny.llm("hybrid", tokenizer_dir, batch_size=3)


def ids_of(llm, prompt, count=8, **options):
    return llm.complete(prompt, max_new_tokens=count, ignore_eos=True, **options).token_ids


def test_a_batch_larger_than_batch_size_equals_uncached_decoding(kind, backend):
    llm = tiny.llm(kind, backend=backend, batch_size=3)
    replies = llm.complete(PROMPTS, max_new_tokens=6)
    assert [reply.token_ids for reply in replies] == [tiny.greedy(llm.model, prompt, 6) for prompt in PROMPTS]
    assert [(r.prompt_tokens, r.steps, r.finish_reason) for r in replies] == [(len(p), 5, "length") for p in PROMPTS]


def test_forms_of_prompt(llm):
    rendered = "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ids, user = llm.tokenizer.encode(rendered), {"role": "user", "content": "Hi"}
    parts = {"role": "User", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}
    expected = llm.generate(ids, max_new_tokens=9)
    assert llm.generate("Hi", "Be brief", 9) == llm.generate([parts], "Be brief", 9) == expected
    assert llm.generate(rendered, max_new_tokens=9, raw=True) == expected
    assert (
        llm.generate([ids, torch.tensor(ids), [{"role": "system", "content": "Be brief"}, user]], None, 9)
        == [expected] * 3
    )
    assert llm.tokenizer.decode(llm.generate(ids, max_new_tokens=9, return_as_token_ids=True)) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        (None, {}, "NoneType"),
        (["a", ["b"]], {}, "Prompt 2: .*do not nest"),
        ([1, 999], {}, "999"),
        ([{"role": "user"}], {}, "Message 1"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "not text"),
        ("\udcff", {}, "Unicode"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"raw": True, "sys_prompt": "b"}, "raw"),
        ("a", {"template_kwargs": {"x": print}}, "plain data"),
        (["a", "b"], {"stream": True}, "one prompt"),
    ],
)
def test_bad_arguments_are_named(llm, prompt, options, message):
    with pytest.raises(LitCacheError, match=message):
        llm.generate(prompt, **options)


def test_a_full_context_ends_the_reply_or_refuses_the_prompt():
    llm = tiny.llm("hybrid", max_seq_length=16)
    reply = llm.complete(tiny.tokens(10), max_new_tokens=20)
    assert (reply.token_ids, reply.finish_reason) == (tiny.greedy(llm.model, tiny.tokens(10), 6), "length")
    for length in (16, 17):
        with pytest.raises(LitCacheError, match=f"{length} tokens.* 16"):
            llm.complete(tiny.tokens(length))


def test_a_seeded_reply_does_not_depend_on_its_batch(llm):
    options = {"temperature": 1.0, "top_p": 0.95, "seed": 7, "max_new_tokens": 12, "ignore_eos": True}
    together = [reply.token_ids for reply in llm.complete(PROMPTS, num_samples=2, **options)]
    assert together[::2] == [llm.complete(prompt, **options).token_ids for prompt in PROMPTS]
    assert together[0] != together[1]
    assert llm.complete(PROMPTS[0], **options | {"seed": 8}).token_ids != together[0]
    assert ids_of(llm, [1], temperature=1.0) != ids_of(llm, [1], temperature=1.0)


def test_logprobs_are_the_models_own(llm):
    reply = llm.complete(PROMPTS[2], max_new_tokens=4, temperature=2.0, repetition_penalty=1.5, seed=0, logprobs=3)
    expected = tiny.uncached(llm.model, PROMPTS[2] + reply.token_ids)[10:-1].log_softmax(-1)
    for entry, token, row in zip(reply.logprobs, reply.token_ids, expected, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert list(entry.alternatives) == row.topk(3).indices.tolist()


def scripted(llm, text):
    """A logits_processor that makes the reply to a one-token prompt this text."""
    ids = llm.tokenizer.encode(text)
    return lambda tokens, logits: torch.where(torch.arange(len(logits)) == ids[len(tokens) - 1], 0.0, -torch.inf)


@pytest.mark.parametrize(
    ("stop", "text"),
    [(None, "one, twö. END"), ("END", "one, twö. "), (["twö", ", tw"], "one"), ("ENDS", "one, twö. END")],
)
def test_stopping(llm, stop, text):
    options = {"stop": stop, "logits_processor": scripted(llm, "one, twö. END<|im_end|>")}
    stream = llm.generate([5], stream=True, **options)
    assert stream.completion is None
    assert "".join(stream) == stream.completion.text == llm.generate([5], **options) == text
    assert stream.completion.finish_reason == "stop"


@pytest.mark.parametrize("batch_size", [1, 3])
def test_streams_may_be_interleaved_and_abandoned(tokenizer_dir, batch_size):
    llm, options = tiny.llm("hybrid", tokenizer_dir, batch_size=batch_size), {"max_new_tokens": 30, "ignore_eos": True}
    streams = [llm.generate(prompt, stream=True, **options) for prompt in PROMPTS]
    for stream in streams * 2:
        next(stream)
    assert ids_of(llm, [9, 9]) == tiny.greedy(llm.model, [9, 9], 8)
    for stream, prompt in list(zip(streams, PROMPTS, strict=True))[1:]:
        list(stream)
        assert stream.completion.token_ids == tiny.greedy(llm.model, prompt, 30)


def test_threads_share_one_model(llm):
    prompts = [tiny.tokens(5 + i, seed=i) for i in range(16)]
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda prompt: ids_of(llm, prompt), prompts))
    assert replies == [tiny.greedy(llm.model, prompt, 8) for prompt in prompts]


def test_a_users_sequences_are_left_alone(llm):
    memory, ids = llm.model.set_kv_caches(batch_size=1), tiny.tokens(12)
    llm.model.step({0: ids[:10]})
    llm.complete(PROMPTS, max_new_tokens=3)
    assert llm.memory is memory
    tiny.assert_close(llm.model.step({0: ids[10:]})[0], tiny.uncached(llm.model, ids)[10:])


def test_clearing_the_caches_ends_open_streams(llm):
    assert not llm.kv_cache_initialized()
    stream = llm.generate("Hi", stream=True, ignore_eos=True)
    next(stream)
    assert llm.kv_cache_initialized()
    llm.model.clear_kv_caches()
    with pytest.raises(CacheError, match="cleared"):
        next(stream)
    assert ids_of(llm, [4]) == tiny.greedy(llm.model, [4], 8)


def test_training_mode_is_suspended_and_restored(llm):
    llm.model.transformer.h[0].post_mlp_norm = torch.nn.Dropout(0.9)
    expected = tiny.greedy(llm.model.eval(), [4, 5], 8)
    llm.model.train()
    assert ids_of(llm, [4, 5]) == expected
    assert all(module.training for module in llm.model.modules())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_call_after_a_failure_is_right(llm, error):
    def failing(tokens, logits):
        if len(tokens) == 13:
            raise error
        return logits

    with pytest.raises(error):
        llm.complete(PROMPTS, logits_processor=failing, ignore_eos=True)
    assert ids_of(llm, PROMPTS[2]) == tiny.greedy(llm.model, PROMPTS[2], 8)


def test_logits_that_are_not_finite_raise(backend):
    llm = tiny.llm("dense", backend=backend, kv_dtype="float16")
    llm.model.transformer.h[0].attn.qkv.weight.data *= 1e6
    with pytest.raises(LitCacheError, match="not finite"):
        llm.complete([1, 2, 3])


def test_precision_sets_the_width_of_weights_and_keys(folder):
    def widths(**options):
        llm = LLM.load(folder, distribute=None, **options)
        return llm.model.lm_head.weight.dtype, llm.session.executor().pool.layout.drivers[2].layer.dtype

    assert widths() == (torch.float32, torch.float16)
    assert widths(precision="32-true") == (torch.float32, torch.float32)
    assert widths(precision="bf16-true", kv_dtype="bfloat16") == (torch.bfloat16, torch.bfloat16)


def test_a_fixed_cache_never_grows():
    llm = tiny.llm("dense", batch_size=2)
    llm.distribute("cpu", fixed_kv_cache_size=80)
    before = llm.memory.nbytes
    assert [reply.token_ids for reply in llm.complete(PROMPTS, max_new_tokens=4)] == [
        tiny.greedy(llm.model, p, 4) for p in PROMPTS
    ]
    assert llm.memory.nbytes == before > 0


@pytest.mark.parametrize("accelerator", ["cuda", "mps"])
def test_on_an_accelerator(kind, accelerator):
    if not torch.get_device_module(accelerator).is_available():
        pytest.skip(f"no {accelerator} device")
    llm = tiny.llm(kind)
    expected = [tiny.greedy(llm.model, prompt, 6) for prompt in PROMPTS]
    llm.distribute(accelerator)
    assert [reply.token_ids for reply in llm.complete(PROMPTS, max_new_tokens=6)] == expected
