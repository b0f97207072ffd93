"""A run of keys and values that never changes again, so that sequences can share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litcache.ops.table import SegmentRow
from litcache.ops.tiles import untile

# The tensors of a store. The scales exist only beside codes, and all but the values are in tiles.
STORED_NAMES = ("keys", "key_scales", "values", "value_scales")


@dataclass(frozen=True, eq=False)
class Segment:
    """The entries of a stretch of tokens in one cache slot. Each KV head has its own number of them.

    Attributes:
        tensors: By name, with the heads one after another: [tiles, width, KEY_TILE], or [places, width] for the values.
        starts: Each head's first place, which begins a tile.
        counts: Each head's number of entries.
        length: The tokens that it stands for.
    """

    tensors: Mapping[str, Tensor]
    starts: tuple[int, ...]
    counts: tuple[int, ...]
    length: int

    @classmethod
    def from_tail(cls, tail: Mapping[str, Tensor], length: int) -> "Segment":
        """Takes over a tail's tensors, which hold `length` tokens, without copying them."""
        heads, capacity, _ = tail["values"].shape
        tensors = {name: tensor.flatten(0, 1) for name, tensor in tail.items()}
        return cls(tensors, tuple(range(0, heads * capacity, capacity)), (length,) * heads, length)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def capacity(self) -> int:
        """The entries that its tensors have room for, on average for a head."""
        return len(self.tensors["values"]) // len(self.counts)

    def first(self, length: int) -> "Segment":
        """Its first tokens, in the same memory. Every head must have an entry for each token."""
        return replace(self, counts=(length,) * len(self.counts), length=length)

    def read(self, name: str) -> Tensor:
        """[heads, entries, width]. A head with fewer entries than the most is padded with zeros."""
        tensor = self.tensors[name]
        entries = tensor.new_zeros(len(self.counts), max(self.counts), tensor.size(1))
        for head, (start, count) in enumerate(zip(self.starts, self.counts, strict=True)):
            if name == "values":
                entries[head, :count] = tensor[start : start + count]
            else:
                entries[head, :count] = untile(tensor[None], start, start + count)[0]
        return entries

    def filled(self) -> Tensor:
        """[heads, entries]: True where `read` gives an entry rather than padding."""
        device = self.tensors["values"].device
        return torch.arange(max(self.counts), device=device) < torch.tensor(self.counts, device=device)[:, None]

    def row(self, head: int) -> SegmentRow:
        """Where the kernels find one head's entries."""
        keys, key_scales, values, value_scales = (self._address(name, self.starts[head]) for name in STORED_NAMES)
        return SegmentRow(keys, key_scales, values, value_scales, self.counts[head])

    def _address(self, name: str, place: int) -> int:
        if name not in self.tensors:
            return 0
        tensor = self.tensors[name]
        return tensor.data_ptr() + place * tensor.size(1) * tensor.element_size()


def total_length(segments: Sequence[Segment]) -> int:
    return sum(segment.length for segment in segments)
