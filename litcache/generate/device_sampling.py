"""Choosing a whole step's tokens on the device, as `Sampler` would choose each on the host.

The number of launches does not depend on the number of rows, and one small tensor is read back.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litcache import ops
from litcache.generate.noise import NOISE_RANGE
from litcache.generate.request import Request
from litcache.generate.sampling import Sampling, TokenLogprob

_ROOM_FOR_TIES = 128  # candidates beyond top_k, since tokens that tie with the last one stay too
_TEMPERATURES = (1e-30, 1e30)  # in float32, more extreme ones would give NaN, and they would choose no differently


class Draw(NamedTuple):
    """One token that is to be chosen."""

    row: int  # of the step's logits
    request: Request
    position: int
    bitmask: bytes | None  # the tokens that its grammar allows, if that forbids any


class Drawn(NamedTuple):
    """A chosen token, with its log-probability if that was asked for."""

    token: int
    logprob: TokenLogprob | None


def sample_on_device(logits: Tensor, draws: Sequence[Draw]) -> dict[int, Drawn]:
    """The tokens by row. It leaves out a row that only the host can settle, such as one that is not finite."""
    if not draws:
        return {}
    rows = [draw.row for draw in draws]
    if len(rows) < len(logits):
        logits = logits.index_select(0, _upload(np.array(rows), logits))

    adjusted = _restricted(_penalized(logits, draws), draws)
    peaks, tokens = adjusted.max(-1, keepdim=True)  # NaN counts as the largest
    if not all(draw.request.sampler.sampling.is_greedy for draw in draws):
        tokens, peaks = _sampled(adjusted, peaks, tokens, draws)
    if adjusted is not logits:
        peaks = peaks + logits.amax(-1, keepdim=True)  # a grammar must not hide a logit that is not finite

    columns = [peaks, tokens]  # they are read back as float32, which holds any token id exactly
    alternatives = [draw.request.alternatives for draw in draws]
    if wanted := [count for count in alternatives if count is not None]:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        columns += [logprobs.gather(1, tokens), *logprobs.topk(min(max(wanted), logits.size(1)))]
    results = torch.cat([column.float() for column in columns], dim=1).tolist()

    drawn = {}
    for row, count, result in zip(rows, alternatives, results, strict=True):
        if math.isfinite(result[0]):
            token = int(result[1])
            drawn[row] = Drawn(token, None if count is None else _token_logprob(token, result[2:], count))
    return drawn


def _token_logprob(token: int, values: list[float], count: int) -> TokenLogprob:
    """Unpacks `values`: the token's own log-probability, those of the likeliest tokens, and then their ids."""
    logprob, *top = values
    middle = len(top) // 2
    pairs = zip(map(int, top[middle:]), top[:middle][:count], strict=False)
    return TokenLogprob(token, logprob, dict(pairs))


def _upload(array: np.ndarray, beside: Tensor) -> Tensor:
    """Copies an array to the device without waiting for the step, so that later launches queue up behind it."""
    return torch.from_numpy(array).to(beside.device, non_blocking=True)


# Before the choice


def _penalized(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The logits after each row's penalties, which are sent as a list of the tokens that they touch."""
    vocab_size = logits.size(1)
    places = []
    terms = []
    for index, draw in enumerate(draws):
        sampler = draw.request.sampler
        if sampler.has_penalties:
            ids, own_terms = sampler.penalizer(draw.request.tokens, vocab_size).touched(draw.request.tokens)
            places.append(ids + index * vocab_size)
            terms.append(own_terms)
    if not places:
        return logits
    where = _upload(np.concatenate(places), logits)
    factors, shifts = _upload(np.concatenate(terms, axis=1), logits)
    penalized = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values = penalized.view(-1).index_select(0, where)
    penalized.view(-1).index_copy_(0, where, torch.where(values > 0, values / factors, values * factors) + shifts)
    return penalized


def _restricted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """The logits, with minus infinity for each token that a row's grammar does not allow."""
    masks = {index: draw.bitmask for index, draw in enumerate(draws) if draw.bitmask is not None}
    if not masks:
        return logits
    vocab_size = logits.size(1)
    allowed = np.full((len(draws), math.ceil(vocab_size / 8), 1), 0xFF, np.uint8)
    for index, mask in masks.items():
        allowed[index, :, 0] = np.frombuffer(mask, np.uint8, count=allowed.shape[1])
    bits = _upload(allowed, logits) & _upload(1 << np.arange(8, dtype=np.uint8), logits)
    return logits.masked_fill(bits.flatten(1)[:, :vocab_size] == 0, -math.inf)


# The choice


def _sampled(logits: Tensor, peaks: Tensor, likeliest: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
    """Each row's token; and its peak, which becomes NaN if more tokens tie than there was room for.

    `candidates` in sampling.py says in plain NumPy which tokens can be chosen.
    """
    vocab_size = logits.size(1)
    samplers = [draw.request.sampler for draw in draws]
    limits = [_limits(sampler.sampling, vocab_size) for sampler in samplers]
    offsets = [sampler.noise.offset(draw.position) for sampler, draw in zip(samplers, draws, strict=True)]
    top_ks, *floats = zip(*limits, strict=True)
    offset, last_of_top_k = _upload(np.array([offsets, np.subtract(top_ks, 1)]), logits)[..., None]
    temperature, top_p, lowest = _upload(np.array(floats, np.float32), logits)[..., None]
    is_sampled = last_of_top_k > 0

    has_top_k = any(1 < top_k < vocab_size for top_k in top_ks)
    has_top_p = any(limit.top_p < math.inf for limit in limits)
    width = min(max(top_ks) + _ROOM_FOR_TIES, vocab_size)
    if has_top_k or has_top_p:
        values, ids = logits.topk(width) if width < vocab_size else logits.sort(descending=True)
    else:
        values, ids = logits, torch.arange(vocab_size, device=logits.device).expand_as(logits)

    scores = (values - peaks.float()).div_(temperature)
    if has_top_k:
        scores.masked_fill_(values < values.gather(1, last_of_top_k), -math.inf)
    if width < vocab_size:
        has_more_ties = (scores[:, -1:] > -NOISE_RANGE) & is_sampled
        peaks = peaks.masked_fill(has_more_ties, math.nan)
    if has_top_p:
        lowest = torch.maximum(lowest, _nucleus_edge(scores, top_p))
    scores.masked_fill_(scores < lowest, -math.inf)

    winners = ops.current().add_gumbel_noise(scores, offset, ids).argmax(-1, keepdim=True)
    return torch.where(is_sampled, ids.gather(1, winners), likeliest), peaks


class _Limits(NamedTuple):
    """A row's options, with those that are off set to values that cut nothing."""

    top_k: int
    temperature: float
    top_p: float
    lowest_score: float


@functools.lru_cache(maxsize=256)
def _limits(sampling: Sampling, vocab_size: int) -> _Limits:
    """The limits for these options. A top_k of 1 stands for every way of being greedy."""
    if sampling.is_greedy:
        return _Limits(top_k=1, temperature=1, top_p=math.inf, lowest_score=0)
    coldest, hottest = _TEMPERATURES
    return _Limits(
        top_k=min(sampling.top_k or vocab_size, vocab_size),
        temperature=min(max(sampling.temperature, coldest), hottest),
        top_p=sampling.top_p if sampling.top_p < 1 else math.inf,
        lowest_score=max(math.log(sampling.min_p), -NOISE_RANGE) if sampling.min_p else -NOISE_RANGE,
    )


def _nucleus_edge(scores: Tensor, top_p: Tensor) -> Tensor:
    """In each row of sorted scores, the lowest among the fewest that reach top_p."""
    masses = torch.threshold(scores, -NOISE_RANGE, -math.inf).exp_().cumsum(-1)
    edges = torch.searchsorted(masses, top_p * masses[:, -1:])
    return scores.gather(1, edges.clamp_(max=scores.size(1) - 1))
