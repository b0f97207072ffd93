"""Sampling a whole step on the device, against the host's sampler, which test_sampling.py holds to transformers'."""

import math
import random

import numpy as np
import pretend_gpu
import pytest
import tiny
import torch

from litcache import LitCacheError
from litcache.generate.next_tokens import Turn, choose_on_device, choose_on_host
from litcache.generate.noise import Noise
from litcache.generate.penalties import Penalties
from litcache.generate.request import Request
from litcache.generate.sampling import Sampler, Sampling
from litcache.ops.noise import gumbel_noise

VOCAB = 700


def request_with(sampling, seed=0, penalties=None, alternatives=None, processor=None):
    sampler = Sampler(sampling, seed, 1, processor, penalties=penalties)
    return Request(tokens=[3, 4, 4], max_length=99, stop_ids=(), sampler=sampler, text=None, alternatives=alternatives)


def random_request(draw, top_ks):
    sampling = Sampling(
        temperature=draw.choice([0, 1e-300, 0.6, 1, 1, 2.5, 1e300]),
        top_k=draw.choice(top_ks),
        top_p=draw.choice([1, 1, 0.3, 0.9]) if top_ks != [0] else 1,
        min_p=draw.choice([0, 0, 0.05]),
        repetition_penalty=draw.choice([1, 1, 0.7, 1.5]),
    )
    penalties = draw.choice([None, None, Penalties(0.5, 1.5, {7: 4.0, 4: -2.0})])
    seed = draw.choice([0, -1, 2**32, draw.randrange(2**62)])
    return request_with(sampling, seed, penalties, alternatives=draw.choice([None, None, 0, 3]))


def take_turns(requests, logits, on_device):
    choose = choose_on_device if on_device else choose_on_host
    choose(logits, [Turn(request, row, ()) for row, request in enumerate(requests)])


@pytest.mark.parametrize("seed", [0, 5, 2**32 - 1, 2**32, -1, 2**61 + 12345])
def test_the_noise_is_numpys(seed):
    noise = Noise(seed, sample=3)
    positions = [0, 255, 256, 70_000, 9]
    ids = np.arange(0, 250_000, 7)
    offsets = torch.tensor([[noise.offset(position)] for position in positions])
    actual = gumbel_noise(offsets, torch.from_numpy(ids)).numpy()
    expected = np.stack([noise.at(position, ids) for position in positions])
    can_win = expected > -2
    assert np.abs(actual - expected)[can_win].max() < 1e-4 and np.abs(actual - expected).max() < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("top_ks", [[0], [1, 2, 40], [0, 40, 10**9]], ids=["unsorted", "top", "sorted"])
def test_any_mix_of_options_chooses_as_the_host_does(dtype, top_ks):
    on_host, on_device = ([random_request(random.Random(row), top_ks) for row in range(48)] for _ in range(2))
    for _ in range(8):
        logits = (torch.randn(48, VOCAB) * 2).to(dtype)
        logits[:, :9] += 4  # so that penalised tokens are in the running
        take_turns(on_host, logits, on_device=False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sampler, "choose", None)
            take_turns(on_device, logits, on_device=True)
    assert len({request.tokens[-1] for request in on_host}) > 12
    for actual, expected in zip(on_device, on_host, strict=True):
        assert actual.error is None and actual.tokens == expected.tokens
        for ours, theirs in zip(actual.logprobs, expected.logprobs, strict=True):
            assert [ours.logprob, *ours.alternatives.values()] == pytest.approx(
                [theirs.logprob, *theirs.alternatives.values()], abs=1e-5
            )
            assert dtype == torch.bfloat16 or list(ours.alternatives) == list(theirs.alternatives)


def test_more_ties_than_candidates_are_all_kept():
    on_host, on_device = ([request_with(Sampling(top_k=2), seed) for seed in range(20)] for _ in range(2))
    take_turns(on_host, torch.zeros(20, VOCAB), on_device=False)
    take_turns(on_device, torch.zeros(20, VOCAB), on_device=True)
    assert [request.tokens for request in on_device] == [request.tokens for request in on_host]


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(top_p=0.5), Sampling(top_k=5)])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_row_that_is_not_finite_fails_alone(sampling, fault):
    requests = [request_with(sampling) for _ in range(3)]
    logits = torch.randn(3, VOCAB)
    logits[1, 17] = fault
    take_turns(requests, logits, on_device=True)
    assert [len(request.tokens) for request in requests] == [4, 3, 4]
    assert isinstance(requests[1].error, LitCacheError) and "not finite" in str(requests[1].error)


def only_even(tokens, logits):
    return logits.masked_fill(torch.arange(len(logits)) % 2 == 1, -math.inf)


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({}, {"top_p": 0.8, "logprobs": 2}),
        ({}, {"json_schema": {"type": "array", "items": {"type": "integer"}}, "top_k": 30}),
        ({}, {"logits_processor": only_even}),
        ({"draft": "ngram", "draft_tokens": 3}, {"top_k": 2}),
        ({"draft": "ngram", "draft_tokens": 3}, {"top_k": 2, "repetition_penalty": 0.5}),
    ],
)
def test_seeded_replies_are_those_of_a_cpu(loading, options, tokenizer_dir):
    def replies():
        llm = tiny.llm("dense", tokenizer_dir, **loading)
        prompts = [list(range(5, 12)) * 3, tiny.tokens(9), [7]]
        return llm.complete(prompts, max_new_tokens=10, temperature=0.9, seed=4, **options)

    expected = replies()
    with pretend_gpu.installed():
        actual = replies()
    assert actual[0].backend == "cuda"
    assert [reply.token_ids for reply in actual] == [reply.token_ids for reply in expected]


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=0), Sampling(), Sampling(top_p=0.9), Sampling(top_k=20, top_p=0.9, repetition_penalty=1.1)],
)
def test_launches_do_not_grow_with_the_batch_and_there_is_one_read_back(sampling):
    counted = set()
    with pretend_gpu.installed(computes=False) as gpu:
        for batch in (1, 8, 64, 256):
            requests = [request_with(sampling, seed, alternatives=None) for seed in range(batch)]
            logits = torch.randn(batch, VOCAB).bfloat16()
            with gpu.counting() as counts:
                take_turns(requests, logits, on_device=True)
            assert all(len(request.tokens) == 4 for request in requests)
            counted.add((counts.launches, counts.uploads, counts.read_backs))
    ((launches, _, read_backs),) = counted
    assert read_backs == 1 and launches <= (4 if sampling.is_greedy else 60)
