"""Gumbel noise from a hash of each token id (SplitMix64). generate/noise.py has the same in NumPy, and the seeds."""

import torch
from torch import Tensor

UNIFORM_BITS = 24
ID_STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # the shift and the factor of each

_LEAST_NOISE = -3.0


def gumbel_noise(offsets: Tensor, ids: Tensor) -> Tensor:
    """The float32 noise of each id, at [rows, 1] offsets. PyTorch's signed integers wrap as unsigned ones would."""
    bits = torch.add(offsets, ids, alpha=_signed(ID_STEP))
    for shift, factor in ROUNDS:
        bits.bitwise_xor_(_top_bits(bits, 64 - shift)).mul_(_signed(factor))
    # One minus the uniform number is exact in float32 where that matters: near 1, where the noise is large.
    rest = _top_bits(bits.bitwise_not_(), UNIFORM_BITS).float().add_(0.5)
    exponential = rest.mul_(-(2.0**-UNIFORM_BITS)).log1p_().neg_()
    return exponential.log_().neg_().clamp_(min=_LEAST_NOISE)


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number


def _top_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)).bitwise_and_(2**count - 1)
