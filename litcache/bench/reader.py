"""The model's side of a bench: it reads contexts, compresses them, and carries on from them in forks."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from litcache.bench.settings import CacheSetting
from litcache.bench.tasks import FOLLOWING_TOKENS, Query
from litcache.caches.storage import bytes_in
from litcache.compression.base import Compressor
from litcache.compression.selection import Keep, checked_keep
from litcache.errors import CacheError
from litcache.runtime.compress import ScoredSequence, compressible_slots
from litcache.runtime.memory import Memory
from litcache.session import Session

_QUESTIONS_AT_ONCE = 4

# The sequences, by number: first a fork for each question, then the compressed context, and then those that were read.
_COMPRESSED_SEQ = _QUESTIONS_AT_ONCE
_FIRST_CONTEXT_SEQ = _COMPRESSED_SEQ + 1

_MAX_CONTEXTS = 64
_MAX_CONTEXT_BYTES = 2**30  # contexts wait for the next compressor up to this size; any others are read again


class HeldContext(NamedTuple):
    """A context in the caches."""

    seq: int
    nbytes: int
    seconds: float  # the time to read it, and to compress it
    hidden: Tensor | None = None  # the last block's output for each token, if it was asked for


class Reader:
    """Runs one model under one cache after another. Call `use` first."""

    _memory: Memory

    def __init__(self, session: Session) -> None:
        self._session = session
        self._model = session.model
        self._last_block = [session.config.n_layer - 1]
        self._cache: CacheSetting | None = None
        self._contexts: dict[tuple[int, ...], HeldContext] = {}

    def use(self, cache: CacheSetting, max_seq_length: int | None = None) -> None:
        """Gives the model caches of this kind, unless it has them. It raises if the model cannot have them."""
        if cache == self._cache and max_seq_length is None:
            return
        self._memory = self._model.set_kv_caches(
            _FIRST_CONTEXT_SEQ + _MAX_CONTEXTS + 1,
            max_seq_length,
            kv_cache=cache.kv_cache,
            kv_budget=cache.kv_budget,
            kv_dtype=cache.kv_dtype,
        )
        self._cache = cache if max_seq_length is None else None
        self._contexts = {}

    def read(self, context: list[int], *, again_later: bool = False, with_hidden: bool = False) -> HeldContext:
        """Reads a context into a sequence. That lasts until the next is read, or longer if it is wanted again."""
        if tuple(context) in self._contexts:
            return self._contexts[tuple(context)]
        seq = _FIRST_CONTEXT_SEQ + len(self._contexts)
        self._memory.free(seq)
        start = self._clock()
        output = self._model.step({seq: context}, logits="last", hidden_layers=self._last_block if with_hidden else ())
        seconds = self._clock() - start
        held = HeldContext(seq, self._bytes_of(seq), seconds, output.hidden[seq][:, 0] if with_hidden else None)
        if again_later and len(self._contexts) < _MAX_CONTEXTS and self._memory.nbytes <= _MAX_CONTEXT_BYTES:
            self._contexts[tuple(context)] = held
        return held

    def compressed(self, held: HeldContext, compressor: Compressor, shares: Sequence[Keep]) -> Iterator[HeldContext]:
        """Scores the context once, and yields it at each share in turn, with the time that it would take alone."""
        executor = self._session.executor()
        with executor.access():
            shares = [checked_keep(keep, len(compressible_slots(executor, compressor))) for keep in shares]
            start = self._clock()
            scored = ScoredSequence(executor, held.seq, compressor)
            seconds = held.seconds + self._clock() - start
        for keep in shares:
            with executor.access():
                start = self._clock()
                scored.compress_into(_COMPRESSED_SEQ, keep)
            yield HeldContext(_COMPRESSED_SEQ, self._bytes_of(_COMPRESSED_SEQ), seconds + self._clock() - start)
        self._memory.free(_COMPRESSED_SEQ)

    def hidden_after(self, held: HeldContext, tokens: Sequence[int]) -> Tensor:
        """The last block's output for tokens that follow the context."""
        self._memory.fork(held.seq, 0)
        hidden = self._model.step({0: tokens}, logits="none", hidden_layers=self._last_block).hidden[0][:, 0]
        self._memory.free(0)
        return hidden

    def logprobs(self, hidden: Tensor) -> Tensor:
        with self._session.executor().operators():
            logits = self._model.logits_of(self._model.transformer.ln_f(hidden))
        return logits.float().log_softmax(-1)

    def decode_speed(self, held: HeldContext, token: int) -> float:
        """The tokens a second of greedy decoding. The first step is not timed, since it records the kernel calls."""
        self._memory.fork(held.seq, 0)
        token = int(self._model.step({0: [token]})[0].argmax())
        start = self._clock()
        for _ in range(FOLLOWING_TOKENS - 1):
            token = int(self._model.step({0: [token]})[0].argmax())
        seconds = self._clock() - start
        self._memory.free(0)
        return (FOLLOWING_TOKENS - 1) / seconds

    def replies(self, held: HeldContext, queries: Sequence[Query]) -> list[str]:
        """The greedy reply to each question, in a fork of its own, so that none sees another."""
        replies = []
        for start in range(0, len(queries), _QUESTIONS_AT_ONCE):
            replies += self._reply_together(held, queries[start : start + _QUESTIONS_AT_ONCE])
        return replies

    def kept(self, held: HeldContext) -> dict[int, list[Tensor]]:
        """`Memory.kept` for each block that can tell."""
        kept = {}
        for block in range(self._session.config.n_layer):
            try:
                kept[block] = self._memory.kept(held.seq, block)
            except CacheError:  # it is recurrent, or its cache stores entries in its own way
                continue
        return kept

    def _reply_together(self, held: HeldContext, queries: Sequence[Query]) -> list[str]:
        replies: list[list[int]] = [[] for _ in queries]
        unfed = {}
        for seq, query in enumerate(queries):
            self._memory.fork(held.seq, seq)
            unfed[seq] = query.tokens
        while unfed:
            for seq, logits in self._model.step(unfed, logits="last").items():
                token = int(logits.argmax())
                is_stop = token in self._session.assets.stop_ids
                if not is_stop:
                    replies[seq].append(token)
                unfed[seq] = [token]
                if is_stop or len(replies[seq]) == queries[seq].max_new_tokens:
                    del unfed[seq]
                    self._memory.free(seq)
        return [self._session.tokenizer.decode(reply) for reply in replies]

    def _bytes_of(self, seq: int) -> int:
        """What `Memory.nbytes` would be with no other sequence."""
        return bytes_in([self._session.executor().pool.sequences[seq].storage])

    def _clock(self) -> float:
        if self._model.weights_device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()
