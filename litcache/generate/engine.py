"""One step of the decode loop: schedule, execute, sample."""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litcache.caches.history import SequenceKey, is_users
from litcache.caches.saved import LoadedCache
from litcache.caches.storage import bytes_in
from litcache.compression.base import Compressor
from litcache.compression.selection import Keep, checked_keep
from litcache.errors import CacheError, LitCacheError, first_line
from litcache.generate.prefix_cache import PoolView, PrefixCache
from litcache.generate.request import Request
from litcache.generate.scheduler import Scheduler
from litcache.generate.speculation import Speculation
from litcache.model.step import Output
from litcache.runtime.compress import compress, compressible_slots
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Append, Plan, Reuse


class _Outcome(NamedTuple):
    """What sampling came to for one request, as the first rank tells the others."""

    tokens: list[int]
    problem: str | None


class Engine:
    """Schedules, runs and samples steps on one executor. Call its methods inside the executor's `access`."""

    def __init__(self, executor: Executor, prefix_reuse: bool, speculation: Speculation | None) -> None:
        self.executor = executor
        self._speculation = speculation
        pool = executor.pool
        checkpoints_beyond = pool.layout.free_rewind_limit if pool.checkpoint_bytes else math.inf
        self.prefix_cache = PrefixCache(prefix_reuse, checkpoints_beyond)
        self.scheduler = Scheduler[Request](self.prefix_cache)

    def submit(self, requests: Sequence[Request]) -> None:
        ranks = self.executor.ranks
        if ranks.count > 1:
            terms = [request.terms for request in requests]
            if any(other != terms for other in ranks.collect(terms)):
                raise LitCacheError("The ranks were given different prompts, lengths or stops. Give each the same.")
        self.scheduler.submit(requests)

    def step(self, budget: int = MICRO_BATCH_TOKENS) -> None:
        """One step for the requests that have a reader, in which prompts take up to `budget` tokens."""
        start = time.perf_counter()
        self._retire()
        pool = self.executor.pool
        plan = self.scheduler.schedule(pool.histories(), pool.room_beside_users(), budget)
        requests = self.scheduler.requests_in(plan)
        replying = {request for request in requests.values() if request.is_replying}
        if self._speculation:
            plan = self._speculation.with_drafts(self.executor, plan, requests)

        outputs = self.executor.run(plan, borrow_logits=True)
        new_tokens = self._sample(plan, requests, outputs)

        if self._speculation:
            self._speculation.settle(self.executor, plan, requests, outputs, new_tokens)
        self.scheduler.complete()
        seconds = time.perf_counter() - start
        for request in requests.values():
            request.count_step(seconds, request in replying, self.executor.runner.backend)
        self._retire()

    def pin(self, tokens: list[int], compressor: Compressor | None, keep: Keep, adapter: str | None = None) -> str:
        """Reads a prefix, perhaps compresses it, and keeps it until `unpin`. Returns its key."""
        if not self.prefix_cache.reuse:
            raise CacheError("A prefix would not be used, because prefix_reuse is off. Turn it on.")
        pool = self.executor.pool
        if pool.fixed and pool.room_beside_users() == 1:
            raise CacheError("A prefix would leave no fixed cache to generate in. Free one, or raise batch_size.")
        if compressor is not None:
            checked_keep(keep, len(compressible_slots(self.executor)))
        source, reusable, _ = self.prefix_cache.match(tokens, PoolView(pool.histories()), exact=True, adapter=adapter)
        pinned = self.prefix_cache.new_sequence(is_pinned=True)
        reuses = [] if source is None else [Reuse(source.key, pinned.key, reusable)]
        try:
            self.executor.run(Plan(reuses=reuses, appends={pinned.key: Append(tokens[reusable:], adapter=adapter)}))
            if compressor is not None:
                compress(self.executor, pinned.key, compressor, keep)
                pool.checkpoint(pinned.key)  # which its forks take along, and so can go back to it
        except BaseException:
            pool.free(pinned.key)
            raise
        pool.sequences[pinned.key].is_pinned = True
        self.prefix_cache.take(pinned, len(tokens))
        return pinned.key

    def unpin(self, key: str) -> None:
        pool = self.executor.pool
        self.prefix_cache.unpin(key, PoolView(pool.histories()))
        for forgotten in self.prefix_cache.forgotten(pool.sequences):
            pool.free(forgotten)

    def save(self, path: Path, note: bytes) -> None:
        """Writes the conversation used last."""
        sequences = self.prefix_cache.sequences
        if not sequences or not self.executor.pool.tokens(sequences[-1].key):
            raise CacheError("There is no conversation to save. Generate something first.")
        self.executor.save(sequences[-1].key, path, note)

    def load(self, path: Path) -> LoadedCache:
        """Reads a saved conversation into the prefix cache. If the file is refused, nothing has made way for it."""
        capacity = self.executor.pool.room_beside_users()
        if not self.prefix_cache.reuse:
            raise CacheError("A saved cache would not be used, because prefix_reuse is off. Turn it on.")
        if not self.prefix_cache.has_room(capacity):
            raise CacheError("Every sequence is in use. Wait for a reply to finish, or raise batch_size.")
        sequence = self.prefix_cache.vacancy(capacity)
        loaded = self.executor.load(sequence.key, path)
        self.prefix_cache.take(sequence, len(loaded.tokens))
        return loaded

    def _sample(
        self, plan: Plan, requests: Mapping[SequenceKey, Request], outputs: Mapping[SequenceKey, Output]
    ) -> dict[SequenceKey, list[int]]:
        """Gives each request its new tokens, and returns them. The first rank chooses, and any others follow."""
        ranks = self.executor.ranks
        outcomes = {}
        if ranks.index == 0:
            outcomes = {key: _choose(request, plan.appends[key], outputs[key]) for key, request in requests.items()}
        outcomes = ranks.decide(outcomes)
        if ranks.index > 0:
            for key, request in requests.items():
                _follow(request, outputs[key], outcomes[key])
        return {key: outcome.tokens for key, outcome in outcomes.items()}

    def _retire(self) -> None:
        """Lets go of finished requests, and frees the sequences that the prefix cache does not keep."""
        if not self.scheduler.retire():
            return
        pool = self.executor.pool
        keys = [key for key in pool.sequences if not is_users(key)]
        by_rank = self.executor.ranks.collect([bytes_in([pool.sequences[key].storage]) for key in keys])
        largest = [max(sizes) for sizes in zip(*by_rank, strict=True)]  # so that every rank decides alike
        self.prefix_cache.evict(dict(zip(keys, largest, strict=True)))
        for key in self.prefix_cache.forgotten(keys):
            pool.free(key)


def _choose(request: Request, append: Append, output: Output) -> _Outcome:
    """Samples one token, and another for each drafted token that turns out to be the one sampled."""
    length = len(request.tokens)
    draft = append.tokens[1:] if append.tentative else []
    try:
        for logits, drafted in zip_longest(_logit_rows(output), draft):
            request.accept(logits)
            if request.finish_reason or request.tokens[-1] != drafted:
                break
    except Exception as error:  # such as from a logits_processor: it is its owner's alone
        request.error = error
        return _Outcome(request.tokens[length:], first_line(error))
    return _Outcome(request.tokens[length:], None)


def _follow(request: Request, output: Output, outcome: _Outcome) -> None:
    for logits, token in zip(_logit_rows(output), outcome.tokens, strict=False):
        request.accept(logits, token)
    if outcome.problem is not None:
        request.error = LitCacheError(outcome.problem)


def _logit_rows(output: Output) -> list[np.ndarray]:
    """None at all for a part of a prompt that is not its end."""
    return [] if output.logits is None else list(output.logits.float().cpu().numpy())
