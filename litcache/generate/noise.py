"""Gumbel noise that is a hash of the seed, the sample, the position and the token id, in NumPy and on a device.

Since each token's noise is its own, rounding in other logits changes nothing.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

NOISE_RANGE = 21.0  # the noise lies in (-3, 18): a token further behind than this cannot win

_LEAST_NOISE = -3.0
_BITS = 24
_POSITIONS_AT_ONCE = 256

# SplitMix64: a step between ids, and the shift and the factor of each round.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Noise:
    """One reply's noise."""

    def __init__(self, seed: int, sample: int) -> None:
        self._seed = seed % 2**64
        self._sample = sample
        self._first_position = 0
        self._offsets: list[int] = []

    def at(self, position: int, ids: np.ndarray) -> np.ndarray:
        """The noise of these token ids."""
        offset = np.random.SeedSequence([self._seed, self._sample, position]).generate_state(1, np.uint64)
        bits = ids.astype(np.uint64) * np.uint64(_STEP) + offset
        for shift, factor in _ROUNDS:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        uniform = ((bits >> np.uint64(64 - _BITS)).astype(np.int64) + 0.5) / 2**_BITS
        noise: np.ndarray = -np.log(-np.log(uniform))
        return noise

    def offset(self, position: int) -> int:
        """What `noise_on_device` needs to know of a position, as a signed 64-bit number."""
        if not 0 <= position - self._first_position < len(self._offsets):
            self._offsets = _offsets(self._seed, self._sample, position).tolist()
            self._first_position = position
        return self._offsets[position - self._first_position]


def noise_on_device(offsets: Tensor, ids: Tensor) -> Tensor:
    """`Noise.at` in float32, for the offsets of [rows, 1] positions. PyTorch's signed integers wrap in the same way."""
    bits = torch.add(offsets, ids, alpha=_signed(_STEP))
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_(_top_bits(bits, 64 - shift)).mul_(_signed(factor))
    # One minus the uniform number is exact in float32 where that matters: near 1, where the noise is large.
    rest = _top_bits(bits.bitwise_not_(), _BITS).float().add_(0.5)
    exponential = rest.mul_(-(2.0**-_BITS)).log1p_().neg_()
    return exponential.log_().neg_().clamp_(min=_LEAST_NOISE)


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def _top_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)).bitwise_and_(2**count - 1)


def _offsets(seed: int, sample: int, first_position: int) -> np.ndarray:
    """What NumPy's `SeedSequence` gives `Noise.at`, for a run of positions.

    NumPy takes one at a time, which for a batch would be most of the host's time in a step.
    """
    positions = np.arange(first_position, first_position + _POSITIONS_AT_ONCE, dtype=np.uint32)
    leading = [seed, sample] if seed < 2**32 else [seed % 2**32, seed >> 32, sample]
    entropy = np.zeros((4, len(positions)), np.uint32)
    entropy[: len(leading)] = np.array(leading)[:, None]
    entropy[len(leading)] = positions

    hashed = _hash_chain(0x43B0D7E5, 0x931E8875)
    pool = [hashed(word) for word in entropy]
    for source in range(len(pool)):
        for target in range(len(pool)):
            if source != target:
                mixed = np.uint32(0xCA01F9DD) * pool[target] - np.uint32(0x4973F715) * hashed(pool[source])
                pool[target] = mixed ^ (mixed >> 16)

    hashed = _hash_chain(0x8B51F9DD, 0x58F38DED)
    low, high = (hashed(word).astype(np.int64) for word in pool[:2])
    offsets: np.ndarray = low | (high << 32)
    return offsets


def _hash_chain(constant: int, factor: int) -> Callable[[np.ndarray], np.ndarray]:
    """A hash of 32-bit words, whose constant moves on with each call."""

    def hashed(words: np.ndarray) -> np.ndarray:
        nonlocal constant
        result: np.ndarray = words ^ np.uint32(constant)
        constant = constant * factor % 2**32
        result *= np.uint32(constant)
        result ^= result >> 16
        return result

    return hashed
