"""Gumbel noise that is a hash of the seed, the sample, the position and the token id.

Since each token's noise is its own, rounding in other logits changes nothing.
"""

from collections.abc import Callable

import numpy as np

from litcache.ops.noise import ID_STEP, ROUNDS, UNIFORM_BITS

NOISE_RANGE = 21.0  # the noise lies in (-3, 18): a token further behind than this cannot win

_POSITIONS_AT_ONCE = 256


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
        bits = ids.astype(np.uint64) * np.uint64(ID_STEP) + offset
        for shift, factor in ROUNDS:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        uniform = ((bits >> np.uint64(64 - UNIFORM_BITS)).astype(np.int64) + 0.5) / 2**UNIFORM_BITS
        noise: np.ndarray = -np.log(-np.log(uniform))
        return noise

    def offset(self, position: int) -> int:
        """What the operator `add_gumbel_noise` needs to know of a position, as a signed 64-bit number."""
        if not 0 <= position - self._first_position < len(self._offsets):
            self._offsets = _offsets(self._seed, self._sample, position).tolist()
            self._first_position = position
        return self._offsets[position - self._first_position]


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
