"""The routes, and the way of a call from its body to its response.

A `Body` translates one route's fields to a prompt and `GenerationOptions`, the `Worker` runs their requests, and a
`ReplyWriter` translates the progress back. Only the first and the last know the shapes of a route.
"""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from functools import partial

from fastapi import Depends, FastAPI, Response
from fastapi import Request as HTTPRequest
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from litcache.errors import LitCacheError
from litcache.server.admission import Admission
from litcache.server.protocol import Body, ChatBody, TextBody
from litcache.server.refusals import Refusal
from litcache.server.replies import JsonObject, ReplyWriter
from litcache.server.worker import Order, Worker
from litcache.session import Session

_CLIENT_HAS_LEFT = 499  # nginx's status for it; nobody receives it


class Service:
    """One model behind OpenAI's routes. `app` is the ASGI application; stop the `worker` when that has ended."""

    def __init__(self, session: Session, name: str, api_key: str | None, max_body_bytes: int, max_queue: int) -> None:
        self._session = session
        self._name = name
        self._api_key = api_key
        self._admission = Admission(session.batch_size + max_queue, max_body_bytes)
        self._max_seq_length = session.max_seq_length()  # asked once, since it waits for the model's lock
        card = {"object": "model", "created": int(time.time()), "owned_by": "litcache"}
        self._model_cards = {each: {"id": each, **card} for each in (name, *session.adapter_names)}
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self.worker = Worker(session)
        self.app = self._new_app()

    def _new_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health)
        add_guarded: Callable[..., None] = partial(app.add_api_route, dependencies=[Depends(self._authorise)])
        add_guarded("/v1/models", self._models)
        add_guarded("/v1/models/{name:path}", self._model)
        add_guarded("/v1/completions", self._complete, methods=["POST"])
        add_guarded("/v1/chat/completions", self._chat, methods=["POST"])
        for error_type in (Refusal, LitCacheError, HTTPException, Exception):
            app.add_exception_handler(error_type, _error_response)
        return app

    async def _authorise(self, call: HTTPRequest) -> None:
        if self._api_key is None:
            return
        scheme, _, key = call.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if not is_right or scheme.lower() != "bearer":
            raise Refusal("Send the server's key, as `Authorization: Bearer KEY`.", status=401, code="invalid_api_key")

    async def _health(self) -> Response:
        return _json({"status": "ok", "requests": self._admission.open_calls, "running": self.worker.running})

    async def _models(self) -> Response:
        return _json({"object": "list", "data": list(self._model_cards.values())})

    async def _model(self, name: str) -> Response:
        if name not in self._model_cards:
            known = ", or ".join(self._model_cards)
            raise Refusal(f"The model here is {known}.", "model", status=404, code="model_not_found")
        return _json(self._model_cards[name])

    async def _complete(self, call: HTTPRequest) -> Response:
        return await self._answer(call, TextBody)

    async def _chat(self, call: HTTPRequest) -> Response:
        return await self._answer(call, ChatBody)

    async def _answer(self, call: HTTPRequest, body_type: type[Body]) -> Response:
        data = await self._admission.enter(call)
        try:
            body, writer = await run_in_threadpool(self._prepare, body_type, data)
        except BaseException:
            self._admission.leave()
            raise

        order = Order(writer.requests)
        watcher = asyncio.create_task(self._close_on_disconnect(call, order))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        self.worker.submit(order)

        if body.stream:
            events = writer.events(order.progress(), body.wants_usage)
            return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        return await _whole_response(writer, order)

    def _prepare(self, body_type: type[Body], data: bytes) -> tuple[Body, ReplyWriter]:
        """Parses, checks, renders and tokenises. That may take long, so it runs outside the event loop."""
        body = body_type.parse(data)
        prompt, options = body.arguments(self._session)
        job = self._session.job(prompt, options, self._max_seq_length)
        return body, body.writer(body.adapter(self._session) or self._name, job)

    async def _close_on_disconnect(self, call: HTTPRequest, order: Order) -> None:
        """Waits for the call to end, and frees its place. ASGI reports a complete response as a disconnection too."""
        try:
            while (await call.receive())["type"] != "http.disconnect":
                pass
        finally:
            order.cancel()
            self._admission.leave()


async def _whole_response(writer: ReplyWriter, order: Order) -> Response:
    chunks: list[JsonObject] = []
    async for progress in order.progress():
        chunks += writer.choices(progress)
    if not all(request.finish_reason for request in order.requests):
        return Response(status_code=_CLIENT_HAS_LEFT)
    return _json(writer.whole(chunks))


async def _error_response(call: HTTPRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{error.detail}: {call.method} {call.url.path[:100]}", status=error.status_code)
    refusal = Refusal.of(error)
    return _json(refusal.body, refusal.status, refusal.headers)


def _json(content: JsonObject, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
