"""Dropping a middle range of tokens."""

import torch

from litcache.caches.history import SequenceKey
from litcache.caches.layout import Layout
from litcache.caches.pool import Pool
from litcache.caches.tail import Side, moved_keys
from litcache.errors import CacheError


def why_no_shift(layout: Layout) -> str | None:
    """The reason that these caches cannot shift, if there is one."""
    for driver in layout.drivers:
        layer = driver.layer
        if layer.kind == "recurrent":
            return "the dropped tokens would stay inside the recurrent state"
        if layer.window:
            return "a sliding window no longer has the tokens that would come into view"
        if not driver.has_kernels or driver.kind == "sharded_attention":
            return f"the positions in {type(driver.strategy).__name__} are its own affair"
        if not layer.movable_keys:
            return "the model's positions are not rotations by fixed angles"
        if layer.codecs[Side.KEYS].bits:
            return "quantised keys would be rounded again"
        if layout.replayed:
            return "a bounded cache no longer has every token"
    return None


def shift(pool: Pool, key: SequenceKey, start: int, stop: int) -> None:
    """Drops tokens [start, stop) of a sequence, and rotates its later keys back by the gap."""
    source = pool.sequences[key]
    if source.compression is not None:
        raise CacheError("A compressed sequence cannot shift, as it no longer has every token. Feed the text again.")
    tokens = source.tokens[:start] + source.tokens[stop:]
    # With fixed storage the result overwrites the source, each tensor after it has been read.
    with pool.replacing(key, len(tokens)) as result:
        for tensor_key, entries in source.storage.read(pool.layout.keys, len(source), min_rewind_length=0):
            later = entries[:, stop:]
            if tensor_key.name == "keys":
                later = moved_keys(pool.layout.drivers[tensor_key.slot].layer, later, start - stop)
            result.storage.write([(tensor_key, torch.cat([entries[:, :start], later], dim=1))], len(tokens))
        result.tokens = tokens
        result.adapter = source.adapter
