"""One thread that runs the decode loop for every client: the server's continuous batching."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import anyio

from litcache.generate.request import Request
from litcache.generate.sampling import TokenLogprob
from litcache.server.refusals import Refusal
from litcache.session import Session
from litcache.text.parts import ReplyPart

# The tokens that all prompts share in one step (chunked prefill).
_PROMPT_TOKENS_BESIDE_REPLIES = 48  # few, since others are waiting for their next token
_PROMPT_TOKENS = 256  # few enough to let a new call in soon

_SILENCE_SECONDS = 10  # agents give up on a silent stream, and a long prompt may take minutes

_log = logging.getLogger("litcache.server")


class ChoiceProgress(NamedTuple):
    """What one of a call's replies has gained since it was last reported."""

    choice: int
    text: str
    parts: Sequence[ReplyPart]
    logprobs: Sequence[TokenLogprob]
    finish_reason: str | None


class _Reported(NamedTuple):
    """How much of a reply has been passed to the event loop."""

    pieces: int = 0
    parts: int = 0
    logprobs: int = 0


class RequestGroup:
    """The requests of one HTTP call. The worker's thread reports their progress, and the event loop reads it."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self._event_loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[ChoiceProgress | Exception | None] = asyncio.Queue()  # None is the end
        self._unfinished = dict.fromkeys(range(len(requests)), _Reported())

    @property
    def is_finished(self) -> bool:
        """Whether there is nothing more to report."""
        return not self._unfinished

    async def progress(self) -> AsyncIterator[ChoiceProgress | None]:
        """Yields progress until every request has finished or been cancelled. If one fails, it raises a `Refusal`.

        It yields None whenever there has been no progress for a while.
        """
        while True:
            with anyio.move_on_after(_SILENCE_SECONDS) as waiting:
                event = await self._events.get()
            if waiting.cancelled_caught:
                yield None
            elif event is None:
                return
            elif isinstance(event, Exception):
                raise Refusal.of(event)
            else:
                yield event

    def cancel(self) -> None:
        for request in self.requests:
            request.abandoned = True

    def active(self, share: int) -> list[Request]:
        """Its requests for the next step: all that are running, and waiting ones up to its `share` of the batch.

        So a call that asks for many replies takes turns with the others.
        """
        running = [request for request in self.requests if not request.done and request.key is not None]
        waiting = [request for request in self.requests if not request.done and request.key is None]
        return running + waiting[: max(0, share - len(running))]

    def report(self) -> None:
        """Passes on whatever the last step has added."""
        for choice, reported in list(self._unfinished.items()):
            request = self.requests[choice]
            if request.error is not None:
                self._send(request.error)
                self.cancel()
            else:
                text = "".join(request.pieces[reported.pieces :])
                parts = request.parts[reported.parts :]
                logprobs = request.logprobs[reported.logprobs :]
                if text or parts or request.finish_reason:
                    self._send(ChoiceProgress(choice, text, parts, logprobs, request.finish_reason))
                    self._unfinished[choice] = _Reported(len(request.pieces), len(request.parts), len(request.logprobs))
            if request.done:
                del self._unfinished[choice]
        if self.is_finished:
            self._send(None)

    def _send(self, event: ChoiceProgress | Exception | None) -> None:
        if not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    """Runs steps for as long as there are requests, and otherwise waits for some."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._arrivals: queue.SimpleQueue[RequestGroup | None] = queue.SimpleQueue()  # None tells it to stop
        self._groups: list[RequestGroup] = []
        self._thread = threading.Thread(target=self._run, name="litcache-decode", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        """How many requests have a sequence in the batch."""
        return len([request for group in self._groups for request in group.requests if request.key is not None])

    def submit(self, group: RequestGroup) -> None:
        self._arrivals.put(group)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_arrivals():
            share = max(1, self._session.batch_size // len(self._groups))
            requests = [request for group in self._groups for request in group.active(share)]
            try:
                self._step(requests)
            except Exception:
                self._retry_each_alone(requests)
            for group in self._groups:
                group.report()
            self._groups = [group for group in self._groups if not group.is_finished]

    def _take_arrivals(self) -> bool:
        """Takes in the new groups, waiting for one if there is nothing to do. Returns False when told to stop."""
        while not self._groups or not self._arrivals.empty():
            group = self._arrivals.get()
            if group is None:
                return False
            self._groups.append(group)
            self._submit(group)
        return True

    def _submit(self, group: RequestGroup) -> None:
        try:
            self._session.loop.submit(group.requests)
        except Exception as error:  # this thread must outlive it, or every later call would hang
            _log.exception("A request failed.")
            for request in group.requests:
                request.error = error.with_traceback(None)

    def _step(self, requests: Sequence[Request]) -> None:
        any_replying = any(request.is_replying for request in requests)
        self._session.loop.step(requests, _PROMPT_TOKENS_BESIDE_REPLIES if any_replying else _PROMPT_TOKENS)

    def _retry_each_alone(self, requests: Sequence[Request]) -> None:
        """After a shared step has failed, gives each of its requests a step alone. Those that fail again end."""
        in_the_step = [request for request in requests if request.key is not None]
        for request in in_the_step or requests:
            try:
                self._step([request])
            except Exception as error:
                _log.exception("A request failed.")
                request.error = error.with_traceback(None)
