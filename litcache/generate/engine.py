"""One step of the decode loop: schedule, execute, sample."""

import time
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from litcache.caches.history import SequenceKey
from litcache.errors import LitCacheError, first_line
from litcache.generate.prefix_keeper import PrefixKeeper
from litcache.generate.prefix_options import PrefixOptions
from litcache.generate.request import Request
from litcache.generate.scheduler import Scheduler
from litcache.generate.scoring import score_prompts
from litcache.generate.speculation import Speculation
from litcache.model.step import Output
from litcache.runtime.executor import Executor
from litcache.runtime.plan import MICRO_BATCH_TOKENS, Append, Plan


class _Outcome(NamedTuple):
    """What sampling came to for one request, as the first rank tells the others."""

    tokens: list[int]
    problem: str | None


class Engine:
    """Schedules, runs and samples steps on one executor. Call its methods inside the executor's `access`."""

    def __init__(self, executor: Executor, options: PrefixOptions, speculation: Speculation | None) -> None:
        self.executor = executor
        self._speculation = speculation
        self.prefixes = PrefixKeeper(executor, options)
        self.scheduler = Scheduler[Request](self.prefixes.cache)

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
        capacity = pool.room_beside_users()
        self.prefixes.before_admitting(self.scheduler.next_in_line(capacity))
        plan = self.scheduler.schedule(pool.histories(), capacity, budget)
        self.prefixes.before_running(plan)
        requests = self.scheduler.requests_in(plan)
        replying = {request for request in requests.values() if request.is_replying}
        if self._speculation:
            plan = self._speculation.with_drafts(self.executor, plan, requests)

        outputs = self.executor.run(plan, borrow_logits=True)
        outputs = score_prompts(requests, outputs)
        new_tokens = self._sample(plan, requests, outputs)

        if self._speculation:
            self._speculation.settle(self.executor, plan, requests, outputs, new_tokens)
        self.scheduler.complete()
        seconds = time.perf_counter() - start
        for request in requests.values():
            request.count_step(seconds, request in replying, self.executor.runner.backend)
        self._retire()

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
        self.scheduler.retire(self.executor.pool.histories())
        self.prefixes.tidy_up()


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
