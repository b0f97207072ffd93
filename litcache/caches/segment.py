"""A run of keys and values that never changes again, so that sequences can share it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from litcache.ops.table import SegmentRow
from litcache.ops.tiles import KEY_TILE, untile, whole_tiles

# The tensors of a store. The scales exist only beside codes, and a latent has only keys.
STORED_NAMES = ("keys", "key_scales", "values", "value_scales")
_TILED_NAMES = ("keys", "key_scales", "value_scales")


@dataclass(frozen=True, eq=False)
class Segment:
    """The entries of a stretch of tokens in one cache slot. Each KV head has its own number of them.

    Attributes:
        tensors: By name, with the heads one after another: [tiles, width, KEY_TILE] for keys and scales, and otherwise
            [places, width]. A compressed segment also has its entries' "positions", and perhaps "biases" on their
            scores, each of width 1.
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
        heads, tiles, *_ = tail["keys"].shape
        capacity = tiles * KEY_TILE
        tensors = {name: tail[name].flatten(0, 1) for name in STORED_NAMES if name in tail}
        return cls(tensors, tuple(range(0, heads * capacity, capacity)), (length,) * heads, length)

    @classmethod
    def from_entries(cls, entries: Mapping[str, Tensor], counts: Sequence[int], length: int) -> "Segment":
        """Packs tensors of [entries, width], which have all of the first head's entries, then the next head's."""
        *starts, places = itertools.accumulate(map(whole_tiles, counts), initial=0)
        tensors = {}
        for name, rows in entries.items():
            tensor = rows.new_zeros(places, rows.size(1))
            for start, own in zip(starts, rows.split(list(counts)), strict=True):
                tensor[start : start + len(own)] = own
            if name in _TILED_NAMES:
                tensor = tensor.view(places // KEY_TILE, KEY_TILE, rows.size(1)).transpose(1, 2).contiguous()
            tensors[name] = tensor
        return cls(tensors, tuple(starts), tuple(counts), length)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def capacity(self) -> int:
        """The entries that its tensors have room for, on average for a head."""
        return len(self.tensors["keys"]) * KEY_TILE // len(self.counts)

    @property
    def is_compressed(self) -> bool:
        """Whether a head may lack an entry for some of its tokens. Only the first segment of a store can be so."""
        return "positions" in self.tensors

    def first(self, length: int) -> "Segment":
        """Its first tokens, in the same memory. It must not be compressed."""
        return replace(self, counts=(length,) * len(self.counts), length=length)

    def read(self, name: str) -> Tensor:
        """[heads, entries, width]. A head with fewer entries than the most begins with zeros."""
        tensor = self.tensors[name]
        most = max(self.counts)
        entries = tensor.new_zeros(len(self.counts), most, tensor.size(1))
        for head, (start, count) in enumerate(zip(self.starts, self.counts, strict=True)):
            entries[head, most - count :] = self._places(name, start, start + count)
        return entries

    def read_range(self, name: str, start: int, stop: int) -> Tensor:
        """[heads, entries, width], for these of its tokens. It must not be compressed."""
        return torch.stack([self._places(name, first + start, first + stop) for first in self.starts])

    def held(self) -> Tensor:
        """[heads, entries]: True where `read` gives an entry rather than padding."""
        device = self.tensors["keys"].device
        most = max(self.counts)
        return torch.arange(most, device=device) >= most - torch.tensor(self.counts, device=device)[:, None]

    def row(self, head: int) -> SegmentRow:
        """Where the kernels find one head's entries."""
        keys, key_scales, values, value_scales = (self._address(name, self.starts[head]) for name in STORED_NAMES)
        biases = self._address("biases", self.starts[head])
        return SegmentRow(keys, key_scales, values, value_scales, biases, self.counts[head])

    def _places(self, name: str, start: int, stop: int) -> Tensor:
        tensor = self.tensors[name]
        return untile(tensor[None], start, stop)[0] if name in _TILED_NAMES else tensor[start:stop]

    def _address(self, name: str, place: int) -> int:
        if name not in self.tensors:
            return 0
        tensor = self.tensors[name]
        return tensor.data_ptr() + place * tensor.size(1) * tensor.element_size()


def position_dtype(length: int) -> torch.dtype:
    """The narrowest type for the positions of a compressed segment, which would otherwise weigh on its entries."""
    return torch.int16 if length <= 2**15 else torch.int32


def total_length(segments: Sequence[Segment]) -> int:
    return sum(segment.length for segment in segments)
