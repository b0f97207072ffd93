"""One thread that runs the decode loop for every client."""

import asyncio
import logging
import queue
import threading
from collections.abc import Sequence
from typing import NamedTuple

from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.session import Session

# Prompt tokens in one step: few while others are waiting for their next token, and else few enough to let them in.
_PROMPT_TOKENS_BESIDE_REPLIES, _PROMPT_TOKENS = 48, 256

_log = logging.getLogger("litcache.server")


class Progress(NamedTuple):
    choice: int
    text: str
    logprobs: Sequence[TokenLogprob]
    finish_reason: str | None


class Order:
    """The requests of one HTTP call. Its events are their progress, and then None or an error."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.events: asyncio.Queue[Progress | Exception | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._sent = dict.fromkeys(range(len(requests)), (0, 0))  # pieces and log-probabilities, of those unfinished

    def cancel(self) -> None:
        for request in self.requests:
            request.abandoned = True

    def active(self, share: int) -> list[Request]:
        """Those that run, and more up to its share of the batch, so that a call for many replies takes turns."""
        running = [request for request in self.requests if not request.done and request.key is not None]
        waiting = [request for request in self.requests if not request.done and request.key is None]
        return running + waiting[: max(0, share - len(running))]

    def report(self) -> bool:
        """Returns whether there is more to come."""
        events: list[Progress | Exception | None] = []
        for choice, (pieces, logprobs) in list(self._sent.items()):
            request = self.requests[choice]
            if request.error is not None:
                events.append(request.error)
                self.cancel()
            elif len(request.pieces) > pieces or request.finish_reason:
                text = "".join(request.pieces[pieces:])
                events.append(Progress(choice, text, request.logprobs[logprobs:], request.finish_reason))
                self._sent[choice] = len(request.pieces), len(request.logprobs)
            if request.done:
                del self._sent[choice]
        for event in events if self._sent else [*events, None]:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self.events.put_nowait, event)
        return bool(self._sent)


class Worker:
    def __init__(self, session: Session) -> None:
        self._loop = session.loop
        self._batch_size = session.executor().pool.batch_size
        self._arrivals: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._orders: list[Order] = []
        self._thread = threading.Thread(target=self._run, name="litcache-decode", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return sum(request.key is not None for order in self._orders for request in order.requests)

    def submit(self, order: Order) -> None:
        self._arrivals.put(order)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not self._orders or not self._arrivals.empty():
                if (order := self._arrivals.get()) is None:
                    return
                self._orders.append(order)
                self._loop.submit(order.requests)
            share = max(1, self._batch_size // len(self._orders))
            requests = [request for order in self._orders for request in order.active(share)]
            try:
                self._step(requests)
            except Exception:
                self._find_culprits([request for request in requests if request.key is not None] or requests)
            self._orders = [order for order in self._orders if order.report()]

    def _step(self, requests: Sequence[Request]) -> None:
        replying = any(request.is_replying for request in requests)
        self._loop.step(requests, _PROMPT_TOKENS_BESIDE_REPLIES if replying else _PROMPT_TOKENS)

    def _find_culprits(self, requests: Sequence[Request]) -> None:
        """A shared step has failed, so each takes the next alone. The loop makes good what the others lost."""
        for request in requests:
            try:
                self._step([request])
            except Exception as error:
                _log.exception("A request failed.")
                request.error = error.with_traceback(None)
