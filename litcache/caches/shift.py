"""Dropping a middle range of tokens."""

import torch

from litcache import ops
from litcache.caches.pool import Pool
from litcache.caches.sequence import Sequence


def why_no_shift(pool: Pool) -> str | None:
    for layer, strategy in zip(pool.layout.layers, pool.layout.strategies, strict=True):
        if layer.kind == "recurrent":
            return "the dropped tokens would stay inside the recurrent state"
        if layer.window:
            return "a sliding window no longer has the tokens that would come into view"
        if not strategy._has_kernels():
            return f"the positions in {type(strategy).__name__} are its own affair"
        if layer._rotation is None:
            return "the model's positions are not rotations by fixed angles"
        if layer._codecs[0].bits:
            return "quantised keys would be rounded again"
        if pool.layout.replayed:
            return "a bounded cache no longer has every token"
    return None


def shifted(pool: Pool, source: Sequence, start: int, stop: int) -> Sequence:
    """A copy without tokens [start, stop), whose later keys are rotated back by the gap."""
    tokens = source.tokens[:start] + source.tokens[stop:]
    result = pool.new_sequence(len(tokens))
    for key, tensor in source.storage.read(pool.layout.keys, len(source), floor=0):
        (index, name), tail = key, tensor[:, stop:]
        rotation_by = pool.layout.layers[index]._rotation
        if name == "keys" and rotation_by and (rotation := rotation_by(start - stop)) is not None:
            tail = ops.REFERENCE.rope(tail, rotation, tail.size(-1))
        result.storage.write([(key, torch.cat([tensor[:, :start], tail], dim=1))], len(tokens))
    result.tokens = tokens
    return result
