"""Drafts in the decode loop: drafted greedily, and accepted for as long as the target samples the same tokens."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from litcache.caches.history import SequenceKey
from litcache.drafters.base import MAX_DRAFT, Ask, Draft, Drafter
from litcache.generate.draft_pacing import Pacer
from litcache.generate.followers import on_every_rank
from litcache.generate.request import Request
from litcache.model.step import Output
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Plan, Reuse

Requests = Mapping[SequenceKey, Request]


class Speculation:
    """Adds a drafter's tokens to a plan as tentative ones, and takes back those that the requests do not accept.

    With a fixed number of `tokens`, it measures nothing. Of several ranks, only the first drafts.
    """

    def __init__(self, drafter: Drafter, tokens: int | None) -> None:
        self.drafter = drafter
        self._tokens = tokens
        self._pacer = Pacer()
        self._drafts: dict[SequenceKey, Draft] = {}
        self._started = 0.0
        self._drafted = 0.0

    def with_drafts(self, executor: Executor, plan: Plan, requests: Requests) -> Plan:
        """The plan, with a draft after the token of each reply that has begun."""
        self._started = time.perf_counter()
        appends = dict(plan.appends)
        for key, draft in self._draft(executor, plan, requests).items():
            if draft:
                tokens = [*appends[key].tokens, *draft]
                appends[key] = replace(appends[key], tokens=tokens, logit_count=1 + len(draft), tentative=True)
        self._drafted = time.perf_counter()
        return replace(plan, appends=appends, hidden_layers=self.drafter.hidden_layers)

    def settle(
        self,
        executor: Executor,
        plan: Plan,
        requests: Requests,
        outputs: Mapping[SequenceKey, Output],
        earlier_lengths: Mapping[SequenceKey, int],
    ) -> None:
        """Takes back all that the requests have not accepted, and tells the drafter and the pacer what happened."""
        new_tokens = {key: request.tokens[earlier_lengths[key] :] for key, request in requests.items()}
        starts = {key: len(executor.pool.tokens(key)) - len(append.tokens) for key, append in plan.appends.items()}
        if drafted := [key for key, append in plan.appends.items() if append.tentative]:
            rewinds = [Reuse(key, key, len(requests[key].tokens) - 1) for key in drafted]
            on_every_rank(executor, Executor.run, Plan(reuses=rewinds), spoils=drafted)

        for reuse in plan.reuses:
            if reuse.source != reuse.target:
                self.drafter.forked(executor, reuse.source, reuse.target)
        for key, start in starts.items():
            kept = len(executor.pool.tokens(key)) - start
            hidden = outputs[key].hidden
            if hidden is not None and kept > 0:
                self.drafter.observe(executor, key, start, hidden[:kept])
            self._pacer.learn(self._drafts.get(key, Draft()), new_tokens[key])

        only_replies_ran = len(self._drafts) == len(plan.appends) > 0
        if self._tokens is None and only_replies_ran:
            self._pacer.account(
                sequences=len(plan.appends),
                rows=sum(len(append.tokens) for append in plan.appends.values()),
                tokens=sum(map(len, new_tokens.values())),
                drafting=self._drafted - self._started,
                verifying=time.perf_counter() - self._drafted,
            )

    def _draft(self, executor: Executor, plan: Plan, requests: Requests) -> dict[SequenceKey, Sequence[int]]:
        # A drafter reads the pool, which does not yet hold what this plan reuses.
        moving = {reuse.target for reuse in plan.reuses}
        replies = {
            key: requests[key]
            for key, append in plan.appends.items()
            if requests[key].is_replying and len(append.tokens) == append.logit_count == 1 and key not in moving
        }
        count = min(self._tokens_to_ask_for(), MICRO_BATCH_TOKENS // max(1, len(replies)) - 1)
        asks = []
        for key, request in replies.items():
            room = _room_for_draft(request, executor.long_rope_after)
            if min(count, room) > 0:
                asks.append(Ask(key, request.tokens, min(count, room)))
        self._drafts = dict.fromkeys(replies, Draft())
        if not asks:
            return {}
        self._drafts |= zip([ask.key for ask in asks], self.drafter.propose(executor, asks), strict=True)
        length = self._pacer.choose(list(self._drafts.values())) if self._tokens is None else self._tokens
        return {key: draft.tokens[:length] for key, draft in self._drafts.items()}

    def _tokens_to_ask_for(self) -> int:
        if self._tokens is not None:
            return self._tokens
        return MAX_DRAFT if self.drafter.is_free else self._pacer.tokens_to_ask_for()


def _room_for_draft(request: Request, long_rope_after: int | None) -> int:
    """The longest draft that neither passes the reply's end, nor takes it into LongRoPE's other angles too soon."""
    length = len(request.tokens)
    room = request.max_length - length - 1
    if long_rope_after is not None and length <= long_rope_after:
        return min(room, long_rope_after - length)
    return room
