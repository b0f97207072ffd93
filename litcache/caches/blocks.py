"""A sequence as files that later sequences can share: blocks of entries, and states to resume from.

A file is named by a hash of all the tokens up to its end, so a longer text adds files and rewrites none.
docs/formats.md describes the format.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.caches.layout import Layout
from litcache.caches.pool import Pool
from litcache.caches.saved import tensor_name
from litcache.caches.segment import total_length
from litcache.caches.sequence import Checkpoint, SequenceState
from litcache.caches.storage import SegmentsBySlot

BLOCK_TOKENS = 128

Tensors = Mapping[str, Tensor]


class PrefixHashes:
    """The hash of each beginning of a text. The `scope` stands for all else that decides what is cached."""

    def __init__(self, scope: str, tokens: Sequence[int]) -> None:
        self._tokens = np.asarray(tokens, dtype="<u4")
        self._by_block = [hashlib.sha256(scope.encode()).digest()]
        for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            self._by_block.append(self._extended(start, start + BLOCK_TOKENS))

    def at(self, length: int) -> str:
        return self._extended(block_start(length), length).hex()[:40]

    def _extended(self, start: int, stop: int) -> bytes:
        return hashlib.sha256(self._by_block[start // BLOCK_TOKENS] + self._tokens[start:stop].tobytes()).digest()


def block_start(length: int) -> int:
    """The tokens that whole blocks hold, of so many."""
    return length - length % BLOCK_TOKENS


def copy_entries(sequence: SequenceState, start: int, stop: int) -> dict[str, Tensor]:
    """The append-only tensors for tokens [start, stop)."""
    layout = sequence.layout
    copies = {}
    for key in layout.append_only:
        entries = layout.drivers[key.slot].read_range(sequence.storage.states[key.slot], key.name, start, stop)
        copies[tensor_name(layout, key)] = _copied(entries)
    return copies


def copy_state(sequence: SequenceState, length: int) -> dict[str, Tensor]:
    """What it takes, beside the whole blocks before it, to resume at a length that the history reaches."""
    layout = sequence.layout
    if length in sequence.checkpoints:  # it never changes, so it needs no copy
        overwritten = {key: tensor.cpu() for key, tensor in sequence.checkpoints[length].tensors.items()}
    else:
        overwritten = {key: _copied(x) for key, x in sequence.storage.read(layout.overwritten, length, length)}
    named = {tensor_name(layout, key): tensor for key, tensor in overwritten.items()}
    return named | copy_entries(sequence, block_start(length), length)


def first_missing(layout: Layout, shared: SegmentsBySlot, length: int) -> int:
    """Where the first block begins that a sequence of this length has to read, if it starts with these segments."""
    in_memory = [total_length(shared.get(key.slot, ())) for key in layout.append_only]
    return block_start(min(in_memory, default=length))


def restore(
    pool: Pool, key: SequenceKey, tokens: Sequence[int], shared: SegmentsBySlot, files: Sequence[Tensors]
) -> SequenceState:
    """Makes a sequence from segments in memory, the blocks from `first_missing` on, and last of all a state."""
    layout = pool.layout
    length = len(tokens)
    with pool.replacing(key, length, shared=shared) as sequence:
        for tensor_key in layout.append_only:
            dim = layout.drivers[tensor_key.slot].token_dim(tensor_key.name)
            entries = torch.cat([file[tensor_name(layout, tensor_key)] for file in files], dim)
            unshared = length - total_length(shared.get(tensor_key.slot, ()))
            sequence.storage.write([(tensor_key, entries.narrow(dim, entries.size(dim) - unshared, unshared))], length)
        sequence.tokens = list(tokens)
        if layout.overwritten:
            state = {each: files[-1][tensor_name(layout, each)] for each in layout.overwritten}
            sequence.restore(Checkpoint(length, state))
    return sequence


def _copied(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
