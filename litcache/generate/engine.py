"""The decode loop. Requests join and leave between steps, and whoever waits for one runs the steps of all."""

import time
from collections import deque
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from litcache.caches.pool import MICRO_BATCH_TOKENS, Append, Pool, without_autograd
from litcache.caches.sequence import common_length
from litcache.drafters.base import Drafter
from litcache.errors import LitCacheError, first_line
from litcache.generate.prefixes import Prefixes
from litcache.generate.request import Completion, Request
from litcache.generate.speculation import Speculation

_LOOKAHEAD = 32  # batches' worth of requests that may overtake a slow one, and wait to be returned in order
_WORTH_SHARING = 4  # tokens for which a request waits until another has computed them


class Engine:
    def __init__(self, pool: Pool, prefix_reuse: bool, drafter: Drafter | None, draft_tokens: int | None) -> None:
        self.pool = pool
        self._speculation = None if drafter is None else Speculation(pool, drafter, draft_tokens)
        self.prefixes = Prefixes(pool, prefix_reuse)
        self._reuse = prefix_reuse
        self._requests: list[Request] = []

    def completions(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """In order, reading `requests` only as far ahead as needed."""
        window: deque[Request] = deque()
        unread = iter(requests)
        try:
            while True:
                new = list(islice(unread, _LOOKAHEAD * self.pool.batch_size - len(window)))
                window += new
                self._requests += new
                if not window:
                    return
                while not window[0].done:
                    self._advance(window)
                yield self._result(window.popleft())
        finally:
            for request in window:
                request.abandoned = True

    def pieces(self, request: Request) -> Generator[str, None, None]:
        """The reply's text as it becomes final. It advances only while it is being read."""
        self._requests.append(request)
        try:
            sent = 0
            while not request.done or sent < len(request.pieces):
                if sent == len(request.pieces):
                    self._advance([request], by_pieces=True)
                    continue
                with self.pool.access(watch=False):  # raises if the caches have been replaced meanwhile
                    piece, sent = request.pieces[sent], sent + 1
                yield piece
            self._result(request)
        finally:
            request.abandoned = True

    def submit(self, requests: Sequence[Request]) -> None:
        self._requests += requests

    def step(self, requests: Sequence[Request], room: int) -> None:
        """One step for submitted requests, in which prompts take up to `room` tokens. The model must not change."""
        with self._serving(requests), self.pool.access(watch=False):
            self._step(room)

    def _result(self, request: Request) -> Completion:
        with self.pool.access():  # another thread may still be writing down its last step
            return request.completion()

    def _advance(self, requests: Sequence[Request], by_pieces: bool = False) -> None:
        """Until the first is done, or has a new piece. The caller cannot change the model in between."""
        first, pieces, watch = requests[0], len(requests[0].pieces), True
        with self._serving(requests), without_autograd():
            while not first.done and not (by_pieces and len(first.pieces) > pieces):
                with self.pool.access(watch=watch):
                    self._step()
                watch = False

    @contextmanager
    def _serving(self, requests: Sequence[Request]) -> Iterator[None]:
        for request in requests:
            request.wanted = True
        try:
            yield
        finally:
            for request in requests:
                request.wanted = False

    def _step(self, room: int = MICRO_BATCH_TOKENS) -> None:
        start = time.perf_counter()
        self._retire()
        self._admit()
        running, appends = self._plan(room)
        decoding = [len(request.tokens) > request.prompt_length for request in running]
        if self._speculation:
            self._speculation.extend(running, appends)
        self.pool.step(appends, self._speculation.drafter.hidden_layers if self._speculation else (), borrow=True)
        for request, (key, append) in zip(running, appends.items(), strict=True):
            if len(self.pool.tokens(key)) in request.pauses and not append.tentative:
                self.pool.checkpoint(key)
        new = self._sample(running, list(appends.values()))
        if self._speculation:
            self._speculation.settle(running, appends, new)
        seconds = time.perf_counter() - start
        for request, is_decoding in zip(running, decoding, strict=True):
            request.backend = self.pool.model.backend
            request.steps += is_decoding
            request.decode_seconds += seconds * is_decoding
            request.prefill_seconds += seconds * (not is_decoding)
        self._retire()

    def _sample(self, running: Sequence[Request], appends: Sequence[Append]) -> list[list[int]]:
        """Each request's new tokens. The first rank chooses them, and any others are told."""
        ranks, outcomes = self.pool.model.ranks, []
        for request, append in zip(running, appends, strict=True) if ranks.index == 0 else ():
            length = len(request.tokens)
            try:
                _accept(request, append, ())
            except Exception as error:  # such as from a logits_processor: it is its owner's alone
                request.error = error
            outcomes.append((request.tokens[length:], request.error and first_line(request.error)))
        outcomes = ranks.decide(outcomes)
        for request, append, (tokens, problem) in zip(running, appends, outcomes, strict=True) if ranks.index else ():
            if tokens:
                _accept(request, append, tokens)
            request.error = LitCacheError(problem) if problem else None
        return [tokens for tokens, _ in outcomes]

    def _retire(self) -> None:
        for request in [request for request in self._requests if request.done]:
            self.prefixes.release(request)
            self._requests.remove(request)

    def _admit(self) -> None:
        waiting = [request for request in self._requests if request.wanted and request.key is None]
        # Those that wait for a shared prefix keep their places, or they would find none when it is ready.
        room = self.pool.batch_size - sum(request.wanted and request.key is not None for request in self._requests)
        for request in waiting[:room]:
            if self.prefixes.has_room() and not (self._reuse and self._waits_for_prefix(request)):
                if any(other != request.terms for other in self.pool.model.ranks.collect(request.terms)):
                    raise LitCacheError("The ranks were given different prompts, lengths or stops. Give each the same.")
                self.prefixes.drop_unusable()
                source = self.prefixes.assign(request)
                if self._speculation and source is not None:
                    self._speculation.drafter.forked(self.pool, source, request.key)

    def _waits_for_prefix(self, request: Request) -> bool:
        """If a running request is about to compute the start of this one, has it pause there, to be forked."""
        _, reach, _ = self.prefixes.best(request.tokens)
        leaders = (other for other in self._requests if other.wanted and other.key is not None)
        for leader in leaders:
            shared = min(
                common_length(leader.tokens, request.tokens), len(request.tokens) - 1, leader.prompt_length - 1
            )
            worth_it = shared >= min(reach + _WORTH_SHARING, len(request.tokens) - 1) and shared > reach
            if worth_it and len(self.pool.tokens(leader.key)) < shared:
                leader.pauses.add(shared)
                return True
        return False

    def _plan(self, room: int) -> tuple[list[Request], dict[Hashable, Append]]:
        """Every reply gets its token, and prompts share the room, the shortest first."""
        running, appends = [], dict[Hashable, Append]()
        active = [request for request in self._requests if request.wanted and request.key is not None]
        for request in sorted(active, key=lambda request: len(request.tokens) - len(self.pool.tokens(request.key))):
            key, length = request.key, len(request.tokens)
            if len(self.pool.tokens(key)) >= length:  # interrupted between a step and its sampling
                self.pool.truncate(key, self.pool.reachable(key, length - 1))
            past = len(self.pool.tokens(key))
            stop = min(length, past + max(room, past + 1 == length), *(n for n in request.pauses if n > past))
            if stop > past:
                running.append(request)
                appends[key] = Append(request.tokens[past:stop], logit_count=int(stop == length))
                room -= (stop - past) * (past < request.prompt_length)
        return running, appends


def _accept(request: Request, append: Append, chosen: Sequence[int]) -> None:
    """One token, and another for each drafted token that turns out to be the one sampled."""
    if append.logits is None:
        return
    rows, draft = append.logits.float().cpu().numpy(), append.tokens[1:] if append.tentative else []
    for index, logits in enumerate(rows[: len(chosen) or None]):
        request.accept(logits, chosen[index] if chosen else None)
        if request.finish_reason or request.tokens[-1:] != draft[index : index + 1]:
            return
