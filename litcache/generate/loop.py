"""The decode loop. Requests join and leave between steps, and whoever waits for one runs the steps of all."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from litcache.errors import CacheError
from litcache.generate.engine import Engine
from litcache.generate.followers import on_every_rank
from litcache.generate.prefixes.options import PrefixOptions
from litcache.generate.request import Completion, Request
from litcache.generate.speculation import Speculation
from litcache.gpt import GPT
from litcache.runtime.executor import CLEARED, WeightCheck, without_autograd
from litcache.runtime.setup import CacheOptions

_LOOKAHEAD = 32  # batches' worth of requests that may overtake a slow one, and wait to be returned in order


class DecodeLoop:
    """Runs an `Engine` for callers in any thread. It holds the model's lock for one step at a time.

    Attributes:
        cache_options: With which it sets the model's caches, whenever the model has none.
    """

    def __init__(
        self, model: GPT, cache_options: CacheOptions, prefix_options: PrefixOptions, speculation: Speculation | None
    ) -> None:
        self._model = model
        self.cache_options = cache_options
        self.prefix_options = prefix_options
        self.speculation = speculation
        self._engine: Engine | None = None
        self._displaced: list[Request] = []  # unfinished when the model was moved
        self._weights_may_have_changed = False

    @contextmanager
    def engine(self, check: WeightCheck = "quickly") -> Iterator[Engine]:
        """Takes the lock, and gives the engine of the model's present caches."""
        with self._model.lock, without_autograd():
            self._notice_cleared_caches()
            yield self._checked_engine(check)

    def clear_caches(self) -> None:
        """Frees the caches so that the model can move. Replies that are under way go on in the next ones."""
        with self._model.lock:
            self._notice_cleared_caches()
            if self._engine is not None:
                self._engine.prefixes.flush()
                self._displaced = [request for request in self._engine.scheduler.requests if not request.done]
            self._engine = None
            on_every_rank(self._model, GPT.clear_kv_caches)

    def expect_new_weights(self) -> None:
        """Has the next step look for changes, even in the middle of another thread's call."""
        self._weights_may_have_changed = True

    def completions(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """The replies in order. It reads `requests` only as far ahead as it needs to."""
        window: deque[Request] = deque()
        unread = iter(requests)
        try:
            while True:
                new = list(islice(unread, _LOOKAHEAD * self.cache_options.batch_size - len(window)))
                window += new
                if new:
                    self.submit(new)
                if not window:
                    return
                self._advance(window)
                yield window.popleft().completion()
        finally:
            for request in window:
                request.abandoned = True

    def pieces(self, request: Request) -> Generator[str, None, None]:
        """The reply's text as it becomes final. It advances only while it is being read."""
        sent = 0
        try:
            self.submit([request])
            while True:
                self._advance([request], pieces=sent + 1)
                if sent == len(request.pieces):
                    break
                yield request.pieces[sent]
                sent += 1
            request.completion()  # raises its error, if it has one
        finally:
            request.abandoned = True

    def submit(self, requests: Sequence[Request]) -> None:
        with self.engine(check=None) as engine:
            engine.submit(requests)

    def step(self, requests: Sequence[Request], budget: int) -> None:
        """One step for submitted requests, for a caller that runs the loop itself and leaves the model alone."""
        with _being_read(requests), self.engine(check=None) as engine:
            engine.step(budget)

    def _advance(self, requests: Sequence[Request], pieces: float = math.inf) -> None:
        """Runs steps until the first request is done, or has that many pieces of text."""
        first = requests[0]
        check: WeightCheck = "quickly"
        with _being_read(requests), without_autograd():
            while True:
                with self._model.lock:  # another thread may be in the middle of the request's last step
                    self._notice_cleared_caches()
                    if first.done or len(first.pieces) >= pieces:
                        return
                    self._checked_engine(check).step()
                check = None  # this caller cannot change the model between its own steps

    def _checked_engine(self, check: WeightCheck) -> Engine:
        """The engine, which is new if there was none. What a change of the model has made stale is dropped."""
        if self._engine is None:
            executor = on_every_rank(self._model, GPT.open_caches, self.cache_options, has_collectives=True)
            self._engine = Engine(executor, self.prefix_options, self.speculation)
            self._resume_displaced(self._engine)
        if self._weights_may_have_changed:
            check = "thoroughly"
        if check is not None:
            with self._engine.executor.access(check):
                self._weights_may_have_changed = False
        return self._engine

    def _notice_cleared_caches(self) -> None:
        """If a user has cleared the caches or set others, the replies that were in them end with an error."""
        if self._engine is not None and self._engine.executor is not self._model.executor:
            for request in self._engine.scheduler.requests:
                request.error = CacheError(CLEARED)
            self._engine = None

    def _resume_displaced(self, engine: Engine) -> None:
        max_length = engine.executor.setup.max_length
        for request in self._displaced:
            request.key = None
            if len(request.tokens) >= max_length and not request.done:
                request.error = CacheError(f"The caches now hold only {max_length} tokens, too few for this reply.")
            request.max_length = min(request.max_length, max_length)
        displaced, self._displaced = self._displaced, []
        engine.submit(displaced)


@contextmanager
def _being_read(requests: Sequence[Request]) -> Iterator[None]:
    for request in requests:
        request.has_reader = True
    try:
        yield
    finally:
        for request in requests:
            request.has_reader = False
