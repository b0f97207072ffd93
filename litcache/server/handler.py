"""The way of a call from its body to its response.

A `Body` translates one route's fields to requests, the `Worker` runs them, and a `ReplyWriter` translates their
progress back. Only the first and the last know the shapes of a route. All that may take long runs outside the event
loop, so that it holds up no stream and no `/health`.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import TypeVar

import anyio
from starlette.requests import Request as HTTPRequest
from starlette.responses import Response, StreamingResponse

from litcache.server.admission import Admission
from litcache.server.bodies import Body, GeneratingBody
from litcache.server.monitoring import CLIENT_HAS_LEFT, CallRecord
from litcache.server.refusals import Refusal
from litcache.server.served import ServedModel
from litcache.server.worker import ChoiceProgress, RequestGroup, Worker
from litcache.server.writers import JsonObject, ReplyWriter, server_sent

OMITTED_HEADER = "Litcache-Omitted"
UNENFORCED_HEADER = "Litcache-Unenforced"

_LARGE_BODY_BYTES = 2**18
_LONGEST_HEADER = 2000  # in characters; proxies refuse a response with long ones

_Returned = TypeVar("_Returned")
_AnyBody = TypeVar("_AnyBody", bound=Body)


class CallHandler:
    """Answers the calls that have a body."""

    def __init__(self, served: ServedModel, admission: Admission, worker: Worker) -> None:
        self._served = served
        self._admission = admission
        self._worker = worker
        # Each busy thread makes the event loop wait longer for the GIL. Large bodies queue apart, behind each other.
        self._threads = anyio.CapacityLimiter(4)
        self._threads_for_large = anyio.CapacityLimiter(1)
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    async def look_up(
        self, call: HTTPRequest, body_type: type[_AnyBody], answer: Callable[[_AnyBody, ServedModel], JsonObject]
    ) -> Response:
        """Answers a call that needs the tokenizer, but not the model."""
        data = await self._admission.enter(call)
        try:
            text = await self._in_thread(lambda: _as_json(answer(body_type.parse(data), self._served)), len(data))
        finally:
            self._admission.leave()
        return Response(text, media_type="application/json")

    async def generate(self, call: HTTPRequest, body_type: type[GeneratingBody]) -> Response:
        """Answers a call that the model replies to."""
        data = await self._admission.enter(call)
        try:
            is_stream, writer = await self._in_thread(lambda: self._prepare(body_type, data), len(data))
        except BaseException:
            self._admission.leave()
            raise

        record: CallRecord = call.state.record
        record.writer = writer
        group = RequestGroup(writer.requests)
        watcher = asyncio.create_task(self._close_on_disconnect(call, group))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        self._worker.submit(group)

        headers = _headers(writer)
        if is_stream:
            headers["Cache-Control"] = "no-cache"
            return StreamingResponse(self._stream(writer, group, record), 200, headers, "text/event-stream")
        updates = [progress async for progress in _noted(group, record) if progress is not None]
        if not writer.is_finished:
            return Response(status_code=CLIENT_HAS_LEFT)
        text = await self._in_thread(lambda: _as_json(writer.whole(updates)))
        return Response(text, 200, headers, "application/json")

    def _prepare(self, body_type: type[GeneratingBody], data: bytes) -> tuple[bool, ReplyWriter]:
        """Parses a body and tokenises its prompt. Returns whether it asks for a stream, and its writer."""
        body = body_type.parse(data)
        return body.stream, body.writer(self._served)

    async def _stream(self, writer: ReplyWriter, group: RequestGroup, record: CallRecord) -> AsyncIterator[str]:
        yield _events(writer.opening())
        try:
            async for progress in _noted(group, record):
                if progress is None:
                    yield server_sent(writer.keep_alive())
                elif writer.is_slow(progress):
                    yield await self._in_thread(partial(_events, writer.events(progress)))
                else:
                    yield _events(writer.events(progress))
            if writer.is_finished:
                yield _events(writer.closing())
        except Refusal as refusal:
            record.note_refusal(refusal)
            yield server_sent(writer.failure(refusal))
        yield writer.end_of_stream

    async def _in_thread(self, work: Callable[[], _Returned], body_bytes: int = 0) -> _Returned:
        limiter = self._threads_for_large if body_bytes > _LARGE_BODY_BYTES else self._threads
        return await anyio.to_thread.run_sync(work, limiter=limiter)

    async def _close_on_disconnect(self, call: HTTPRequest, group: RequestGroup) -> None:
        """Waits for the call to end, and frees its place. ASGI reports a complete response as a disconnection too."""
        try:
            while (await call.receive())["type"] != "http.disconnect":
                pass
        finally:
            group.cancel()
            self._admission.leave()


async def _noted(group: RequestGroup, record: CallRecord) -> AsyncIterator[ChoiceProgress | None]:
    """The group's progress, whose beginning is noted in the record."""
    async for progress in group.progress():
        if progress is not None:
            record.note_progress()
        yield progress


def _headers(writer: ReplyWriter) -> dict[str, str]:
    """The headers that name what the call asked for and does not get."""
    headers = {}
    if writer.omissions:
        headers[OMITTED_HEADER] = ",".join(sorted(writer.omissions))
    if writer.unenforced:
        escaped = "; ".join(writer.unenforced).encode("unicode_escape").decode()
        headers[UNENFORCED_HEADER] = escaped[:_LONGEST_HEADER].strip()
    return headers


def _events(events: Iterable[JsonObject]) -> str:
    return "".join(map(server_sent, events))


def _as_json(content: JsonObject) -> str:
    """Encodes JSON in Python, piece by piece. `json.dumps` would hold the GIL to the end, however much there is."""
    return "".join(json.JSONEncoder().iterencode(content))
