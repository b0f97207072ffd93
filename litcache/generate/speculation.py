"""Drafts in the decode loop: drafted greedily, and accepted for as long as the target samples the same tokens."""

import time
from collections.abc import Hashable, Mapping, Sequence

from litcache.caches.pool import MICRO_BATCH_TOKENS, Append, Pool
from litcache.drafters.base import MAX_DRAFT, Ask, Draft, Drafter
from litcache.generate.pacing import Pacer
from litcache.generate.request import Request


class Speculation:
    """With a fixed number of `tokens`, it measures nothing. Of several ranks, only the first drafts."""

    def __init__(self, pool: Pool, drafter: Drafter, tokens: int | None) -> None:
        self._pool, self.drafter, self._tokens = pool, drafter, tokens
        self._pacer = Pacer()
        self._drafts: dict[Hashable, Draft] = {}
        self._started = self._drafted = 0.0

    def extend(self, requests: Sequence[Request], appends: Mapping[Hashable, Append]) -> None:
        """Adds a tentative draft to the step of each reply that has begun."""
        self._started, ranks = time.perf_counter(), self._pool.model.ranks
        drafts = self._draft(requests, appends) if ranks.index == 0 else None
        for append, tokens in zip(appends.values(), ranks.decide(drafts) or (), strict=False):
            if tokens:
                append.tokens, append.logit_count, append.tentative = [*append.tokens, *tokens], 1 + len(tokens), True
        self._drafted = time.perf_counter()

    def settle(self, requests: Sequence[Request], appends: Mapping[Hashable, Append], new: Sequence[list[int]]) -> None:
        """Takes back all that the requests have not accepted, given each one's `new` tokens."""
        first = self._pool.model.ranks.index == 0
        for request, (key, append), tokens in zip(requests, appends.items(), new, strict=True):
            start = len(self._pool.tokens(key)) - len(append.tokens)
            if append.tentative:
                self._pool.truncate(key, len(request.tokens) - 1)
            if first and append.hidden is not None and (kept := len(self._pool.tokens(key)) - start):
                self.drafter.observe(self._pool, key, start, append.hidden[:kept])
            self._pacer.learn(self._drafts.get(key, Draft()), tokens)
        if self._tokens is None and len(self._drafts) == len(appends) > 0:
            rows, seconds = sum(len(append.tokens) for append in appends.values()), time.perf_counter() - self._drafted
            self._pacer.account(len(appends), rows, sum(map(len, new)), self._drafted - self._started, seconds)

    def _draft(self, requests: Sequence[Request], appends: Mapping[Hashable, Append]) -> list[Sequence[int]]:
        replying = [r for r in requests if len(r.tokens) > r.prompt_length and len(appends[r.key].tokens) == 1]
        replying = [request for request in replying if appends[request.key].logit_count]
        count = (MAX_DRAFT if self.drafter.is_free else self._pacer.wanted()) if self._tokens is None else self._tokens
        count = min(count, MICRO_BATCH_TOKENS // max(1, len(replying)) - 1)
        asks = [Ask(request.key, request.tokens, min(count, self._room(request))) for request in replying]
        asks = [ask for ask in asks if ask.count > 0]
        self._drafts = {request.key: Draft() for request in replying}
        length = 0
        if asks:
            self._drafts |= zip([ask.key for ask in asks], self.drafter.propose(self._pool, asks), strict=True)
            length = self._pacer.choose(list(self._drafts.values())) if self._tokens is None else self._tokens
        return [self._drafts.get(key, Draft()).tokens[:length] for key in appends]

    def _room(self, request: Request) -> int:
        """A draft must not carry a sequence into LongRoPE's other angles before its own tokens do."""
        length, switch = len(request.tokens), self._pool.model.long_rope_after
        room = request.max_length - length - 1
        return min(room, switch - length) if switch and length <= switch else room
