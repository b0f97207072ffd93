"""Sampling against transformers' logits processors."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from litcache.generate.penalties import Penalizer, Penalties
from litcache.generate.sampling import Sampler, Sampling, candidates


def probabilities(logits, sampling, tokens):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.tensor(logits).double()[None]
    return transformers.LogitsProcessorList(processors)(torch.tensor([tokens]), scores).softmax(-1)[0].numpy()


def test_the_same_tokens_survive():
    draw = random.Random(0)
    for _ in range(60):
        logits = torch.randn(3000).numpy()
        sampling = Sampling(
            draw.uniform(0.6, 2),
            draw.choice([0, 2, 50, 10**9]),
            draw.choice([1.0, 0.3, 0.95]),
            draw.choice([0.0, 0.05]),
        )
        ids, _ = candidates(logits, logits.max(), sampling)
        assert ids.tolist() == np.flatnonzero(probabilities(logits, sampling, [0])).tolist()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.8)])
def test_draws_follow_the_distribution(sampling):
    logits, tokens = np.array([1.0, -0.5, 0.3, -1.2, 0.0], np.float32), [0, 1, 1]
    draws = [Sampler(sampling, seed, 0, None).choose(logits, tokens) for seed in range(6000)]
    assert np.bincount(draws, minlength=5) / 6000 == pytest.approx(probabilities(logits, sampling, tokens), abs=0.02)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-8}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}],
)
def test_edges_that_are_greedy(options):
    logits = torch.randn(100).numpy()
    assert {Sampler(Sampling(**options), seed, 0, None).choose(logits, [0]) for seed in range(-5, 20)} == {
        logits.argmax()
    }


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, Sampling(temperature=0)),
        ({}, {"repetition_penalty": 2}, Sampling(temperature=0, repetition_penalty=2)),
        ({}, {"top_k": 5}, Sampling(top_k=5)),
        ({"temperature": 0.6}, {}, Sampling(temperature=0)),
        ({"temperature": 0.6}, {"min_p": 0.1}, Sampling(temperature=0.6, min_p=0.1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"top_k": 0}, Sampling(temperature=0.6)),
        ({"do_sample": True, "top_k": 20}, {"temperature": 0}, Sampling(temperature=0, top_k=20)),
    ],
)
def test_unset_options_come_from_the_checkpoint(config, given, expected):
    unset = dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
    assert Sampling.resolve(config, **unset | given) == expected


def penalised(logits, prompt, reply, repetition_penalty, penalties):
    """Worked out from the whole text: transformers' repetition penalty, and then OpenAI's formula."""
    processor = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)
    result = processor(torch.tensor([prompt + reply]), torch.tensor(logits)[None])[0].numpy()
    for token, count in Counter(reply).items():
        result[token] -= penalties.presence + count * penalties.frequency
    for token, bias in penalties.logit_bias.items():
        result[token] += bias
    return result


def test_running_penalties_equal_those_worked_out_afresh():
    draw = random.Random(0)
    for _ in range(60):
        repetition_penalty = draw.choice([1.0, 0.5, 1.7])
        biases = {token: draw.uniform(-9, 9) for token in draw.sample(range(20), draw.choice([0, 4]))}
        penalties = Penalties(draw.choice([0, -1.5, 0.4]), draw.choice([0, -0.2, 2]), biases)
        prompt = draw.choices(range(20), k=draw.randint(1, 8))
        reply = []
        penalizer = Penalizer(repetition_penalty, penalties, prompt, 20)
        for _ in range(15):
            logits = torch.randn(20).numpy()
            expected = penalised(logits, prompt, reply, repetition_penalty, penalties)
            untouched = logits.copy()
            assert penalizer.apply(logits, prompt + reply) == pytest.approx(expected, abs=1e-4)
            assert (logits == untouched).all()
            reply += draw.choices(range(20), k=draw.randint(0, 3))


class WatchedTokens(list):
    """Counts the tokens that are read from it."""

    reads = 0

    def __getitem__(self, index):
        items = super().__getitem__(index)
        self.reads += len(items) if isinstance(index, slice) else 1
        return items

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


def test_penalties_read_each_token_of_a_reply_once():
    sampler = Sampler(Sampling(repetition_penalty=1.3), 0, 0, None, penalties=Penalties(0.5, 0.1, {3: 1.0}))
    logits = torch.randn(50).numpy()
    tokens = WatchedTokens([1, 2, 3])
    tokens.append(sampler.choose(logits, tokens))
    tokens.reads = 0
    for _ in range(500):
        tokens.append(sampler.choose(logits, tokens))
    assert tokens.reads == 500
