"""Which part of a cache slot one rank has under tensor parallelism, and whole tensors to and from such parts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Place = Mapping[int, Sequence[int]]  # for each dimension that is shared out, the indices that a part has


class HeadShard(NamedTuple):
    """The heads of the whole layer that one rank has."""

    query_heads: range
    key_heads: range
    value_heads: range
    channels: Sequence[range]  # of q, k and v side by side
    ranks_per_head: int  # above 1, so many adjacent ranks have the same KV head


def part_of(whole: Tensor, place: Place) -> Tensor:
    for dim, indices in place.items():
        whole = whole.index_select(dim, torch.tensor(indices, dtype=torch.int64))
    return whole


def whole_of(parts: Sequence[tuple[Tensor, Place]]) -> Tensor:
    """The inverse of `part_of`, given every rank's part."""
    first, shared_dims = parts[0]
    if not shared_dims:
        return first
    shape = list(first.shape)
    for dim in shared_dims:
        shape[dim] = 1 + max(max(place[dim], default=-1) for _, place in parts)
    whole = first.new_empty(shape)
    for part, place in parts:
        indices = [place.get(dim, range(part.size(dim))) for dim in range(max(shared_dims) + 1)]
        axes = [torch.tensor(some, dtype=torch.int64) for some in indices]
        whole[torch.meshgrid(axes, indexing="ij")] = part
    return whole
