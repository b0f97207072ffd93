"""Cutting a plan's appends into passes through the network, and joining what the passes give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from litcache.caches.history import SequenceKey
from litcache.model.step import Output
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Append

Appends = Mapping[SequenceKey, Append]

_WORTH_A_PASS = 64  # the fewest tokens without logits that get a pass of their own


def split_off_tokens_without_logits(appends: Appends) -> tuple[Appends, Appends]:
    """The long beginnings that need no logits, and all that is left of the appends after them."""
    beginnings = {}
    rest = {}
    for key, append in appends.items():
        length = len(append.tokens) - append.logit_count
        if append.tentative or length < _WORTH_A_PASS:
            rest[key] = append
            continue
        beginnings[key] = replace(append, tokens=append.tokens[:length], logit_count=0)
        if append.logit_count:
            rest[key] = replace(append, tokens=append.tokens[length:])
    return beginnings, rest


def split_into_micro_batches(
    appends: Appends, longest_span: Callable[[SequenceKey, int], float], size: int = MICRO_BATCH_TOKENS
) -> Sequence[Appends]:
    """Fills one pass of `size` tokens after another, so the memory for activations does not grow with the input.

    `longest_span` says how many tokens of a sequence one pass may take, once so many of its append have run.
    """
    if 0 < len(appends) <= size and all(len(append.tokens) == 1 for append in appends.values()):
        return [appends]  # plain decoding, which is most steps
    micro_batches: list[dict[SequenceKey, Append]] = []
    room = 0
    for key, append in appends.items():
        first_logit = len(append.tokens) - append.logit_count
        start = 0
        while start < len(append.tokens):
            if room == 0 or key in micro_batches[-1]:
                micro_batches.append({})
                room = size
            stop = int(min(len(append.tokens), start + room, start + longest_span(key, start)))
            logit_count = max(0, stop - max(start, first_logit))
            micro_batches[-1][key] = replace(append, tokens=append.tokens[start:stop], logit_count=logit_count)
            room -= stop - start
            start = stop
    return micro_batches


def join_outputs(parts: Sequence[Output]) -> Output:
    """The rows of several micro-batches, one under the other."""

    def join(tensors: Sequence[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(present) if present else None

    if len(parts) == 1:
        return parts[0]
    return Output(join([part.logits for part in parts]), join([part.hidden for part in parts]))
