"""Samples of a model's weights, by which models and changes are told apart."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightSamples(NamedTuple):
    """What the fingerprint hashes of each weight and of each adapter, by name."""

    weights: dict[str, bytes]
    adapters: dict[str, bytes]


class Origin(NamedTuple):
    """A model's samples before and after it was quantised or spread.

    While a weight's sample is still the one in `after`, the fingerprint hashes the one in `before`.
    """

    before: WeightSamples
    after: WeightSamples
    quantize: str | None


def sample_indices(size: int, count: int, device: torch.device) -> Tensor:
    """Where a weight is sampled, which must not change. A prime stride reaches every column, unlike even spacing."""
    return torch.arange(min(count, size), device=device) * 2_147_483_647 % max(size, 1)


def sample_values(weight: Tensor, count: int) -> Tensor:
    return weight.detach().reshape(-1)[sample_indices(weight.numel(), count, weight.device)].float()
