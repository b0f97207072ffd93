"""The routes, and the limits on what clients may ask."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Response
from fastapi import Request as Call
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from litcache.errors import LitCacheError
from litcache.generate.grammar import vocabulary
from litcache.generate.options import GenerationOptions
from litcache.generate.request import Request
from litcache.server.parsing import THINK, ReplyParser
from litcache.server.protocol import Body, ChatBody, Refusal, TextBody
from litcache.server.replies import ChatReply, Json, Reply, TextReply
from litcache.server.worker import Order, Worker
from litcache.session import Session


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _refuse(call: Call, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{error.detail}: {call.method} {call.url.path[:100]}", status=error.status_code)
    refusal = Refusal.of(error)
    return _json(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


class Service:
    def __init__(self, session: Session, name: str, api_key: str | None, max_body_bytes: int, max_queue: int) -> None:
        self._session, self._name, self._api_key, self._max_body_bytes = session, name, api_key, max_body_bytes
        self._capacity, self._open_calls = session.executor().pool.batch_size + max_queue, 0
        self._watchers: set[asyncio.Task[None]] = set()
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "litcache"}
        self._max_seq_length = session.max_seq_length()
        self.worker = Worker(session)

        self.app = app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health)
        guarded = partial(app.add_api_route, dependencies=[Depends(self._authorise)])
        guarded("/v1/models", self._models)
        guarded("/v1/models/{name:path}", self._model)
        guarded("/v1/completions", self._complete, methods=["POST"])
        guarded("/v1/chat/completions", self._chat, methods=["POST"])
        for kind in (Refusal, LitCacheError, HTTPException, Exception):
            app.add_exception_handler(kind, _refuse)

    async def _authorise(self, call: Call) -> None:
        scheme, _, key = call.headers.get("authorization", "").partition(" ")
        right = self._api_key is None or secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if not right or (self._api_key is not None and scheme.lower() != "bearer"):
            raise Refusal("Send the server's key, as `Authorization: Bearer KEY`.", None, 401, "invalid_api_key")

    async def _health(self) -> Response:
        return _json({"status": "ok", "requests": self._open_calls, "running": self.worker.running})

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, name: str) -> Response:
        if name != self._name:
            raise Refusal(f"The model here is {self._name}.", "model", 404, "model_not_found")
        return _json(self._card)

    async def _complete(self, call: Call) -> Response:
        return await self._answer(call, TextBody)

    async def _chat(self, call: Call) -> Response:
        return await self._answer(call, ChatBody)

    async def _answer(self, call: Call, kind: type[Body]) -> Response:
        data = await self._read(call)
        if self._open_calls >= self._capacity:
            raise Refusal(f"{self._capacity} requests are running or waiting. Try again.", None, 429, "queue_full")
        self._open_calls += 1
        try:
            body, requests, reply = await run_in_threadpool(self._prepare, kind, data)
        except BaseException:
            self._open_calls -= 1
            raise
        order = Order(requests)
        self._watchers.add(watcher := asyncio.create_task(self._watch(call, order)))
        watcher.add_done_callback(self._watchers.discard)
        self.worker.submit(order)
        if body.stream:
            usage = bool(body.stream_options and body.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(order, reply, usage), 200, headers, "text/event-stream")
        parts = [choice async for choice in _choices(order, reply)]
        return _json(reply.whole(parts)) if all(request.finish_reason for request in requests) else Response(None, 499)

    async def _read(self, call: Call) -> bytes:
        data, limit = bytearray(), self._max_body_bytes
        too_large = Refusal(f"The body is larger than {limit} bytes (max_body_bytes).", None, 413, "request_too_large")
        if int(call.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in call.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
        except ClientDisconnect:
            raise Refusal("The body was cut off.") from None
        return bytes(data)

    async def _watch(self, call: Call, order: Order) -> None:
        """The server also says that a client has disconnected once its response is complete."""
        try:
            while (await call.receive())["type"] != "http.disconnect":
                pass
        finally:
            order.cancel()
            self._open_calls -= 1

    def _prepare(self, kind: type[Body], data: bytes) -> tuple[Body, list[Request], Reply]:
        session, body = self._session, kind.parse(data)
        arguments = body.arguments(session.tokenizer.template_for({"tools": []}))
        prompt = arguments.pop("prompt")
        options = GenerationOptions(**arguments, penalties=body.penalties(session.config.vocab_size))
        requests = list(session.job(prompt, options, self._max_seq_length))
        if arguments["logprobs"] is not None:
            self._spell(0)  # gets ready here, and not in the event loop
        common: Any = self._name, requests, body.n, self._spell
        if not isinstance(body, ChatBody):
            return body, requests, TextReply(*common)
        ending = session.tokenizer.decode(requests[0].tokens[-16:], skip_special_tokens=False)
        thinking = ending.rstrip().endswith(THINK) and arguments["json_schema"] is None
        parser = partial(ReplyParser, thinking, body.functions, body.parallel_tool_calls)
        return body, requests, ChatReply(*common, parser=parser)

    def _spell(self, token: int) -> bytes:
        """A token may be part of a character."""
        tokens, special = (
            vocabulary(self._session.assets, self._session.config.vocab_size),
            self._session.tokenizer.special_tokens,
        )
        return special[token].encode() if token in special else tokens.decode_bytes([token])


async def _choices(order: Order, reply: Reply) -> AsyncIterator[Json]:
    while (event := await order.events.get()) is not None:
        if isinstance(event, Exception):
            raise Refusal.of(event)
        for choice in reply.choices(event):
            yield choice


async def _events(order: Order, reply: Reply, usage: bool) -> AsyncIterator[str]:
    try:
        async for choice in _choices(order, reply):
            yield _event(reply.chunk([choice], **({"usage": None} if usage else {})))
        if usage:
            yield _event(reply.chunk([], usage=reply.usage()))
    except Refusal as refusal:
        yield _event(refusal.body)
    yield "data: [DONE]\n\n"
