"""Tokens that a compressor feeds after a sequence, to see what they attend to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from litcache.caches.entries import Entries
from litcache.errors import CacheError

# KVzip's instructions, and the tokens of the last chunk by which the second says where to begin.
_REPEAT_ALL = "\n\nRepeat the previous context exactly."
_REPEAT_PART = "\n\nRepeat the part of the previous context exactly, starting with"
_CUE_TOKENS = 8

CHUNK_TOKENS = 2048
_SHORTEST_CHUNK = 16


class Probe(NamedTuple):
    """Tokens to feed after the sequence, and the positions of the entries that they are about."""

    tokens: Sequence[int]
    span: range | None = None  # None is all


class Wording(NamedTuple):
    """How text becomes a model's tokens. The default is for a model with no tokenizer, and gives none."""

    encode: Callable[[str], list[int]] = lambda text: []
    reply_opening: Callable[[], list[int]] = list
    of_adapters: Mapping[str, "Wording"] = {}  # a named adapter may have its own tokenizer and template

    def under(self, adapter: str | None) -> "Wording":
        return self if adapter is None else self.of_adapters.get(adapter, self)


class ProbeContext(NamedTuple):
    """What a compressor can make its probes from."""

    tokens: Sequence[int]  # of the sequence
    room: int  # the most tokens that a probe may have
    encode: Callable[[str], list[int]]  # gives no tokens if the model has no tokenizer
    reply_opening: Sequence[int]  # what the chat template puts between a user's text and the reply


def in_span(entries: Entries) -> Tensor:
    """[heads, entries]: True for those that the present probe is about. Without a probe, that is all but padding."""
    return (entries.positions >= entries.span.start) & (entries.positions < entries.span.stop)


def repetitions(context: ProbeContext, chunk_tokens: int = CHUNK_TOKENS) -> Iterator[Probe]:
    """Asks the model to repeat the sequence, a chunk at a time, and feeds it the right answer."""
    tokens = context.tokens
    first_opening = [*context.encode(_REPEAT_ALL), *context.reply_opening]
    instruction = context.encode(_REPEAT_PART)
    if len(first_opening) + len(tokens) > context.room:
        overhead = len(instruction) + _CUE_TOKENS + len(context.reply_opening)
        if context.room < overhead + _SHORTEST_CHUNK:
            raise CacheError(
                f"This method feeds at least {overhead + _SHORTEST_CHUNK} tokens after the sequence, but there is room "
                f"for only {context.room}. Shorten the text, raise max_seq_length, or use keydiff or snapkv."
            )
        chunk_tokens = min(chunk_tokens, context.room - overhead)
    for start in range(0, len(tokens), chunk_tokens):
        stop = min(len(tokens), start + chunk_tokens)
        cue = tokens[max(0, start - _CUE_TOKENS) : start]
        opening = [*instruction, *cue, *context.reply_opening] if start else first_opening
        yield Probe([*opening, *tokens[start:stop]], range(start, stop))
