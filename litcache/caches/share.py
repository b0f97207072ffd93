"""Which part of a layer one rank has, and whole tensors to and from such parts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Place = Mapping[int, Sequence[int]]  # for each dimension that is shared out, the indices that a part has


class Peers(Protocol):
    """The ranks that have one KV head between them."""

    count: int
    index: int

    def stacked(self, x: Tensor) -> Tensor: ...


class Share(NamedTuple):
    query_heads: range
    key_heads: range
    value_heads: range
    channels: Sequence[range]  # of q, k and v side by side
    peers: Peers | None


def part_of(whole: Tensor, place: Place) -> Tensor:
    for dim, indices in place.items():
        whole = whole.index_select(dim, torch.tensor(indices, dtype=torch.int64))
    return whole


def whole_of(parts: Sequence[tuple[Tensor, Place]]) -> Tensor:
    first, dims = parts[0]
    if not dims:
        return first
    shape = list(first.shape)
    for dim in dims:
        shape[dim] = 1 + max(max(place[dim], default=-1) for _, place in parts)
    whole = first.new_empty(shape)
    for part, place in parts:
        indices = [
            torch.tensor(place.get(dim, range(part.size(dim))), dtype=torch.int64) for dim in range(max(dims) + 1)
        ]
        whole[torch.meshgrid(indices, indexing="ij")] = part
    return whole
