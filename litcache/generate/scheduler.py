"""Continuous batching and chunked prefill: which requests run in the next step, and how many tokens of each."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

from litcache.caches.history import History, SequenceKey, common_length
from litcache.generate.pool_view import PoolView
from litcache.generate.prefixes.cache import PrefixCache
from litcache.generate.scheduled_request import ScheduledRequest
from litcache.runtime.plan import Append, Plan

AnyRequest = TypeVar("AnyRequest", bound=ScheduledRequest)

_OLDEST_SHARE = 0.25  # of each step's budget is kept for the oldest prompt
_WORTH_SHARING = 4  # tokens for which a request waits until another has computed them


class Scheduler(Generic[AnyRequest]):
    """Plans each step in plain data. It sees the pool only as histories, and needs no model.

    A request is always fed whatever its sequence lacks, so recovering from a failure, a reset or a lost sequence needs
    no other code.

    Attributes:
        requests: Those that have not been retired, in order of arrival.
    """

    def __init__(self, prefix_cache: PrefixCache) -> None:
        self.prefix_cache = prefix_cache
        self.requests: list[AnyRequest] = []
        self._numbers = itertools.count()
        self._plan_is_open = False

    def submit(self, requests: Iterable[AnyRequest]) -> None:
        for request in requests:
            request.number = next(self._numbers)
            self.requests.append(request)

    def schedule(self, histories: Mapping[SequenceKey, History], capacity: int, budget: int) -> Plan:
        """The next step, for up to `capacity` sequences. Replies get a token each, and prompts share the `budget`."""
        view = PoolView(histories)
        if self._plan_is_open:
            self._realign(view)
        self._plan_is_open = True
        self._admit(view, capacity)

        running = self.running()
        pasts = {request: len(view[key].tokens) for key, request in running.items()}
        counts = share_out(pasts, budget)
        appends: dict[SequenceKey, Append] = {}
        checkpoints = []
        for key, request in running.items():
            stop = pasts[request] + counts[request]
            if counts[request] == 0:
                continue
            logit_count = max(0, stop - request.logits_from)
            tokens = request.tokens[pasts[request] : stop]
            appends[key] = Append(tokens, logit_count, adapter=request.adapter, only_best=request.needs_only_best)
            if stop in request.checkpoint_at:
                checkpoints.append(key)
        return Plan(reuses=view.reuses, appends=appends, checkpoints=checkpoints)

    def requests_in(self, plan: Plan) -> dict[SequenceKey, AnyRequest]:
        """The request of each of the plan's appends, in their order."""
        by_key: dict[object, AnyRequest] = {request.key: request for request in self.requests}
        return {key: by_key[key] for key in plan.appends}

    def complete(self) -> None:
        """Notes that the last plan has been carried out, and that its requests have been given their new tokens."""
        self._plan_is_open = False

    def retire(self, histories: Mapping[SequenceKey, History]) -> int:
        """Lets go of the requests that are done, and returns how many those were."""
        done = [request for request in self.requests if request.done]
        for request in done:
            self.prefix_cache.release(request, PoolView(histories))
            self.requests.remove(request)
        return len(done)

    def next_in_line(self, capacity: int) -> list[AnyRequest]:
        """The waiting requests that there is a place for, first come first served."""
        waiting = [request for request in self.requests if request.has_reader and request.key is None]
        return waiting[: max(0, capacity - len(self.running()))] if waiting else []

    def running(self) -> dict[str, AnyRequest]:
        """The requests that have a reader and a sequence, by its key, in order of arrival."""
        return {request.key: request for request in self.requests if request.has_reader and request.key is not None}

    def _realign(self, view: PoolView) -> None:
        """The last step was cut short, so a sequence may hold too much, or even the text of its former request."""
        for key in self.prefix_cache.strays(view.keys()):
            view.free(key)
        for request in self.requests:
            if request.key is None:
                continue
            history = view[request.key]
            common = common_length(history.tokens, request.tokens) if history.adapter == request.adapter else 0
            usable = history.reachable(min(common, request.logits_from))
            if usable < len(history.tokens):
                view.reuse(request.key, request.key, usable)

    def _admit(self, view: PoolView, capacity: int) -> None:
        """Gives sequences to the requests that are next in line.

        One that waits for a shared prefix keeps its place, or it would find none when the prefix is ready.
        """
        for request in self.next_in_line(capacity):
            if self.prefix_cache.has_room(capacity) and not self._waits_for_prefix(request, view):
                self.prefix_cache.assign(request, view, capacity)

    def _waits_for_prefix(self, request: AnyRequest, view: PoolView) -> bool:
        """If an older request is about to compute the start of this one, has it stop there, to be forked."""
        if not self.prefix_cache.reuse:
            return False
        reusable = self.prefix_cache.match(request.tokens_to_match, view, adapter=request.adapter).reusable
        enough = max(reusable + 1, min(reusable + _WORTH_SHARING, request.logits_from))
        for leader in self.requests[: self.requests.index(request)]:
            if not leader.has_reader or leader.key is None or leader.adapter != request.adapter:
                continue
            shared = min(common_length(leader.tokens, request.tokens), request.logits_from, leader.prompt_length - 1)
            if shared >= enough and len(view[leader.key].tokens) < shared:
                leader.checkpoint_at.add(shared)
                return True
        return False


def share_out(pasts: Mapping[AnyRequest, int], budget: int) -> dict[AnyRequest, int]:
    """How many tokens each request feeds, given how many its sequence holds. The requests are in order of arrival.

    A reply gets its token. Prompts share the budget, the shortest first so that it answers soon. The oldest prompt
    always gets a share, however many shorter ones keep coming.
    """
    missing = {request: len(request.tokens) - past for request, past in pasts.items()}
    prompts = [request for request in pasts if missing[request] > 1]
    if not prompts:
        return missing
    counts = missing | dict.fromkeys(prompts, 0)

    def give(request: AnyRequest, allowance: int) -> int:
        wanted = _way_to_next_stop(request, pasts[request]) - counts[request]
        given = min(wanted, allowance)
        counts[request] += given
        return given

    budget -= give(prompts[0], max(1, int(budget * _OLDEST_SHARE)))
    for request in sorted(prompts, key=missing.__getitem__):
        budget -= give(request, budget)
    return counts


def _way_to_next_stop(request: ScheduledRequest, past: int) -> int:
    """The tokens up to its next checkpoint, or else up to its end."""
    stops = [len(request.tokens), *(length for length in request.checkpoint_at if length > past)]
    return min(stops) - past
