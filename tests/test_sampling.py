"""Sampling against transformers' logits processors."""

import random

import numpy as np
import pytest
import torch
import transformers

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
