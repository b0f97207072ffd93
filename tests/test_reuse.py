"""Prefix reuse: always the same as a cold run, and really skipping what it reports."""

import random

import pytest
import tiny
import torch

from litcache.runtime.runner import Runner


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each pass of a model."""
    counts, run = [], Runner.run

    def counting(self, network, layout, spans, *arguments, **options):
        counts.append(sum(len(span.tokens) for span in spans))
        return run(self, network, layout, spans, *arguments, **options)

    monkeypatch.setattr(Runner, "run", counting)
    return counts


def exact(llm, prompt, count=4):
    reply = llm.complete(prompt, max_new_tokens=count, ignore_eos=True, logprobs=0)
    expected = tiny.uncached(llm.model, prompt + reply.token_ids)[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert reply.token_ids == expected.indices.tolist()
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)
    return reply


@pytest.mark.parametrize("length", [5, 100])
def test_the_next_turn_runs_only_unseen_tokens(kind, backend, length, computed):
    llm, first = tiny.llm(kind, backend=backend), tiny.tokens(length)
    second = first + exact(llm, first).token_ids + [7, 8, 9]
    computed.clear()
    assert exact(llm, second).cached_tokens == length + 3
    assert sum(computed) == 4 + 3


def test_questions_on_one_document(kind):
    llm, document = tiny.llm(kind), tiny.tokens(200)
    a, b, c = (document + [i] * 20 for i in (0, 1, 2))
    cached = [exact(llm, prompt).cached_tokens for prompt in (a, b, c, a, a)]
    assert cached[0] == 0 and 188 <= cached[1] <= 200
    assert cached[2:] == [200, 219, 219]


def test_several_conversations_stay_warm(kind):
    llm = tiny.llm(kind, batch_size=3)
    chats = [tiny.tokens(30) + tiny.tokens(10, seed=i + 1) for i in range(3)]
    for turn in range(3):
        for chat in chats:
            reply = exact(llm, chat)
            assert turn == 0 or reply.cached_tokens == len(chat) - 3
            chat += [*reply.token_ids, 5, 6]


def test_a_template_that_drops_earlier_thinking(tmp_path):
    source = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n", "assistant\n<think>"
    )
    llm = tiny.llm("hybrid", tiny.write_tokenizer(tmp_path, template=source))
    messages = [{"role": "user", "content": "A long question. " * 10}]
    first = llm.complete(messages, max_new_tokens=5)
    messages += [{"role": "assistant", "content": "Hmm.</think>Yes."}, {"role": "user", "content": "Why?"}]
    second = llm.complete(messages, max_new_tokens=5)
    assert first.prompt_tokens - 16 <= second.cached_tokens < first.prompt_tokens
    llm.memory.reset()
    assert llm.complete(messages, max_new_tokens=5).token_ids == second.token_ids


def test_a_system_prompt_is_computed_once(tokenizer_dir):
    llm = tiny.llm("hybrid", tokenizer_dir)
    cached = [llm.complete(f"{i} " * 200, "Be brief. " * 9, max_new_tokens=2).cached_tokens for i in range(3)]
    assert cached == [0, 8 + 89, 8 + 90 + 2 + 6]


@pytest.mark.parametrize("checkpoint_bytes", [None, 0])
def test_a_batch_computes_a_shared_prefix_once(kind, checkpoint_bytes, computed):
    llm = tiny.llm(kind, checkpoint_bytes=checkpoint_bytes)
    prompts = [tiny.tokens(600) + [i] * 10 for i in range(5)]
    replies = llm.complete(prompts, max_new_tokens=1)
    assert [reply.cached_tokens for reply in replies] == [0, 600, 600, 600, 600]
    assert sum(computed) == 650
    assert [reply.token_ids for reply in replies] == [tiny.greedy(llm.model, prompt, 1) for prompt in prompts]


@pytest.mark.parametrize("length", [3, 50])
def test_samples_share_their_prompt(kind, length):
    replies = tiny.llm(kind, batch_size=3).complete(tiny.tokens(length), None, 20, temperature=1.0, num_samples=7)
    assert [reply.cached_tokens for reply in replies] == [0] + [length - 1] * 6


@pytest.mark.parametrize("room", [3, 0])
def test_200_turns_stay_within_the_budget(room):
    size = 3 * (4 * 10 * 6 + 3 * 64) * 4
    llm, chat = tiny.llm("hybrid", checkpoint_bytes=room * size), [1]
    for turn in range(200):
        reply = exact(llm, chat, 2) if turn % 20 == 19 else llm.complete(chat, max_new_tokens=2)
        assert reply.cached_tokens == max(0, len(chat) - 2)
        pool = llm.model.executor.pool
        assert pool.bytes_in_checkpoints(pool.sequences) <= room * size
        chat += [*reply.token_ids, turn]


def test_random_edits_equal_cold_runs(kind):
    llm, draw, prompts = tiny.llm(kind, batch_size=3, checkpoint_bytes=40_000), random.Random(0), [[1]]
    for i in range(30):
        base = draw.choice(prompts)
        prompt = base[: draw.choice([len(base), draw.randint(1, len(base))])] + tiny.tokens(draw.choice([0, 1, 30]), i)
        prompts += [prompt, prompt + exact(llm, prompt).token_ids]


def optimise(model, fused):
    model(torch.tensor([tiny.tokens(9)])).square().mean().backward()
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: optimise(model, fused=False),
        lambda model: optimise(model, fused=True),
        lambda model: model.load_state_dict(tiny.model("hybrid", seed=1).state_dict()),
        lambda model: model.transformer.h[0].mlp.proj.weight.data[:, 40:].mul_(3),
        lambda model: model.transformer.h[0].register_forward_hook(lambda module, x, y: y * 2),
    ],
)
def test_a_changed_model_starts_cold(change):
    llm, prompt = tiny.llm("hybrid"), tiny.tokens(40)
    exact(llm, prompt)
    for _ in range(2):
        change(llm.model)
        assert exact(llm, prompt).cached_tokens == 0
    assert exact(llm, prompt).cached_tokens == 39


def test_reuse_can_be_turned_off(computed):
    llm = tiny.llm("hybrid", prefix_reuse=False)
    replies = llm.complete([tiny.tokens(40)] * 2, max_new_tokens=1) + [exact(llm, tiny.tokens(40), 1)]  # noqa: RUF005
    assert ([reply.cached_tokens for reply in replies], computed) == ([0, 0, 0], [80, 40])


def test_10000_prompts_run_in_order_in_bounded_memory():
    llm, peak = tiny.llm("dense", batch_size=16, cache_bytes=100 * 64 * 768), 0
    prompts = [[i % 100, 100 + i // 100] for i in range(10_000)]

    def echo(tokens, logits):
        nonlocal peak
        if tokens[0] == 0:
            peak = max(peak, llm.memory.nbytes)
            assert len(llm.session.loop._engine.scheduler.requests) <= 32 * 16
        logits[tokens[0]] = 1e9
        return logits

    replies = llm.complete(prompts, max_new_tokens=1, logits_processor=echo)
    assert [reply.token_ids for reply in replies] == [prompt[:1] for prompt in prompts]
    assert peak <= (16 + 100) * 64 * 768


def test_a_finished_reply_makes_room_at_once(tokenizer_dir, computed):
    def ends_at_its_first_token(tokens, logits):
        logits[2] = 1e9 if len(tokens) >= tokens[0] else -1e9
        return logits

    llm = tiny.llm("dense", tokenizer_dir, batch_size=2, prefix_reuse=False)
    replies = llm.complete([[30], *[[3]] * 10], logits_processor=ends_at_its_first_token)
    assert [len(reply.token_ids) for reply in replies] == [30] + [3] * 10
    assert computed == [2] * 30
