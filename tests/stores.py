"""Stores whose heads hold different numbers of entries, and attention over them worked out head by head."""

import itertools
from dataclasses import replace

import torch
from tiny import assert_close

from litcache import ops
from litcache.caches.inputs import Inputs
from litcache.caches.layout import Layout
from litcache.caches.segment import Segment
from litcache.caches.span import Span
from litcache.caches.storage import Storage
from litcache.caches.stored_basis import change_basis
from litcache.caches.table import SequenceTable
from litcache.caches.tail import Side, Tail, allocate_tail
from litcache.kvcache import DenseKVCache, LayerSpec, Mutable, State
from litcache.ops.tiles import whole_tiles

SIZE, GROUP, SCALE, CAP = 16, 2, 0.3, 1.5


def few_bits(*shape):
    """So that sums are exact on every backend, and no code can be rounded the other way."""
    return (torch.randn(shape) * 64).round() / 64


def as_stored(layer, side, entries):
    """What [entries, size] have become once they are stored."""
    codec = layer.codecs[side]
    encoded = codec.encode(change_basis(ops.REFERENCE, layer, side, entries))
    return change_basis(ops.REFERENCE, layer, side, codec.decode(*encoded).float())


def packed_segment(layer, keys, values, biases=None):
    """From a list of [entries, size] for each head. Between heads is only the rest of a tile, full of NaN."""
    counts = tuple(map(len, keys))
    *starts, places = itertools.accumulate(map(whole_tiles, counts), initial=0)
    tensors = {name: tensor[:1].clone() for name, tensor in allocate_tail(layer, places).items()}
    for tensor in tensors.values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else 255)
    tail = Tail(State(layer, {name: Mutable(tensor) for name, tensor in tensors.items()}))
    for side, by_head in zip(Side, (keys, values), strict=True):
        for start, entries in zip(starts, by_head, strict=True):
            tail.encode(side, start, change_basis(ops.REFERENCE, layer, side, entries)[None].to(layer.device))
    tensors = {name: tensor[0] for name, tensor in tensors.items()}
    if biases is not None:
        tensors["positions"] = torch.zeros(places, 1, dtype=torch.int16, device=layer.device)
        tensors["biases"] = torch.full((places, 1), torch.nan, dtype=torch.float16, device=layer.device)
        for start, own in zip(starts, biases, strict=True):
            tensors["biases"][start : start + len(own), 0] = own
    return Segment(tensors, tuple(starts), counts, max(counts) + 7)


def check_ragged_store(operators, counts, steps, formats=("float32", "float32"), device="cpu", capped=False):
    """Two sequences share segments with these `counts`, [segment][head], of which the first is compressed.

    A step is how many tokens each gets. If `capped`, scores have a soft cap, and each query head has a sink.
    """
    heads = len(counts[0])
    sizes = {"key_heads": heads, "value_heads": heads, "key_size": SIZE, "value_size": SIZE}
    device = torch.empty(0, device=device).device
    layer = LayerSpec(
        index=0, kind="attention", query_heads=heads * GROUP, scale=SCALE, formats=formats, device=device, **sizes
    )
    sinks = torch.linspace(-1, 6, heads * GROUP) if capped else torch.full((heads * GROUP,), -torch.inf)
    if capped:
        layer = replace(layer, softcap=CAP, sinks=sinks.to(device))
    shared = [[[few_bits(count, SIZE) for count in segment] for _ in Side] for segment in counts]
    biases = [few_bits(count) for count in counts[0]]
    segments = (packed_segment(layer, *shared[0], biases), *(packed_segment(layer, *sides) for sides in shared[1:]))
    layout, past = Layout([layer], [DenseKVCache()], 4096, device), sum(segment.length for segment in segments)
    storages, pasts = [Storage(layout, past + 100, {0: segments}) for _ in range(2)], [past, past]
    # By sequence, side and head.
    held = [[[torch.cat([x[side][head] for x in shared]) for head in range(heads)] for side in Side] for _ in storages]

    for step in steps:
        q, k, v = torch.randn(sum(step), heads * GROUP, SIZE), *few_bits(2, sum(step), heads, SIZE)
        spans = [Span(storage, [0] * n, past) for storage, n, past in zip(storages, step, pasts, strict=True) if n]
        with ops.using(operators):
            actual = SequenceTable(spans, layout).attend(Inputs(q.to(device), k.to(device), v.to(device)), layer)
        expected = torch.empty_like(q)
        for row, sequence in enumerate([0] * step[0] + [1] * step[1]):
            keys, values = held[sequence]
            for head in range(heads):
                keys[head] = torch.cat([keys[head], k[row, head][None]])
                values[head] = torch.cat([values[head], v[row, head][None]])
                group = slice(head * GROUP, (head + 1) * GROUP)
                scores = q[row, group] @ as_stored(layer, Side.KEYS, keys[head]).T * SCALE
                if capped:
                    scores = CAP * (scores / CAP).tanh()
                scores[:, : len(biases[head])] += biases[head]
                weights = torch.cat([scores, sinks[group, None]], dim=1).softmax(-1)[:, :-1]
                expected[row, group] = weights @ as_stored(layer, Side.VALUES, values[head])
        assert_close(actual.cpu(), expected, 1e-4)
        pasts = [past + n for past, n in zip(pasts, step, strict=True)]
