"""The routes, and who may call them."""

import json
import secrets
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timezone
from functools import partial

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, Response
from fastapi import Request as HTTPRequest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from litcache.errors import LitCacheError
from litcache.server.admission import Admission
from litcache.server.chat_completions import ChatBody
from litcache.server.completions import TextBody
from litcache.server.handler import OMITTED_HEADER, UNENFORCED_HEADER, CallHandler
from litcache.server.messages.body import MessagesBody
from litcache.server.monitoring import Monitor, ServerMetrics
from litcache.server.refusals import Refusal
from litcache.server.responses.body import ResponsesBody
from litcache.server.responses.history import stored
from litcache.server.served import ServedModel
from litcache.server.store import ResponseStore
from litcache.server.tokenizing import DetokenizeBody, TokenizeBody, tokenizer_info
from litcache.server.worker import Worker
from litcache.server.writers import JsonObject
from litcache.session import Session

_NO_SUCH_ROUTE = (
    "Replies come from /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages. "
    "The base URL ends in /v1 for OpenAI's clients, and has no /v1 for Anthropic's."
)


class Service:
    """One model behind all the routes. `app` is the ASGI application; stop the `worker` when that has ended."""

    def __init__(
        self,
        session: Session,
        name: str,
        api_key: str | None,
        max_body_bytes: int,
        max_queue: int,
        truncate: bool = False,
        cors_origins: Sequence[str] = (),
    ) -> None:
        self._served = ServedModel(session, name, truncate, ResponseStore(max_body_bytes))
        self._api_key = api_key
        self._admission = Admission(session.batch_size + max_queue, max_body_bytes)
        self._model_cards = {each: _model_card(each, self._served) for each in (name, *session.adapter_names)}
        self.worker = Worker(session)
        self._handler = CallHandler(self._served, self._admission, self.worker)

        self._metrics = ServerMetrics()
        self._metrics.add_gauge("open_requests", "Requests that run or wait.", lambda: self._admission.open_calls)
        self._metrics.add_gauge("running_sequences", "Replies in the batch.", lambda: self.worker.running)
        self._metrics.add_gauge("stored_response_bytes", "Kept for later requests.", lambda: self._served.store.nbytes)
        self.app = Monitor(_with_cors(self._routes(), cors_origins), self._metrics)

    def _routes(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health)
        add_guarded: Callable[..., None] = partial(app.add_api_route, dependencies=[Depends(self._authorise)])
        add_guarded("/metrics", self._read_metrics)
        add_guarded("/tokenizer_info", self._tokenizer_info)
        add_guarded("/v1/models", self._models)
        add_guarded("/v1/models/{name:path}", self._model)

        generate, look_up = self._handler.generate, self._handler.look_up
        add_post = partial(add_guarded, methods=["POST"])
        add_post("/v1/completions", _endpoint(generate, TextBody))
        add_post("/v1/chat/completions", _endpoint(generate, ChatBody))
        add_post("/v1/responses", _endpoint(generate, ResponsesBody))
        add_post("/v1/responses/input_tokens", _endpoint(look_up, ResponsesBody, ResponsesBody.count_tokens))
        add_post("/v1/messages", _endpoint(generate, MessagesBody))
        add_post("/v1/messages/count_tokens", _endpoint(look_up, MessagesBody, MessagesBody.count_tokens))
        add_post("/tokenize", _endpoint(look_up, TokenizeBody, TokenizeBody.tokenize))
        add_post("/detokenize", _endpoint(look_up, DetokenizeBody, DetokenizeBody.detokenize))
        add_guarded("/v1/responses/{response_id}", self._stored_response)
        add_guarded("/v1/responses/{response_id}", self._delete_response, methods=["DELETE"])

        for error_type in (Refusal, LitCacheError, HTTPException, Exception):
            app.add_exception_handler(error_type, _error_response)
        return app

    async def _authorise(self, call: HTTPRequest) -> None:
        if self._api_key is None:
            return
        scheme, _, bearer = call.headers.get("authorization", "").partition(" ")
        keys = [call.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        if not any(secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode()) for key in keys):
            message = "Send the server's key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
            raise Refusal(message, status=401, code="invalid_api_key")

    async def _health(self) -> Response:
        return _json({"status": "ok", "requests": self._admission.open_calls, "running": self.worker.running})

    async def _read_metrics(self) -> Response:
        return Response(self._metrics.as_text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _tokenizer_info(self) -> Response:
        return _json(tokenizer_info(self._served))

    async def _models(self) -> Response:
        names = list(self._model_cards)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return _json({"object": "list", "data": list(self._model_cards.values()), **page})

    async def _model(self, name: str) -> Response:
        if name not in self._model_cards:
            known = ", or ".join(self._model_cards)
            raise Refusal(f"The model here is {known}.", "model", status=404, code="model_not_found")
        return _json(self._model_cards[name])

    async def _stored_response(self, response_id: str, call: HTTPRequest) -> Response:
        if call.query_params.get("stream") == "true":
            raise Refusal.unsupported("stream")
        return Response(stored(self._served.store, response_id).response, media_type="application/json")

    async def _delete_response(self, response_id: str) -> Response:
        stored(self._served.store, response_id)
        self._served.store.delete(response_id)
        return _json({"id": response_id, "object": "response", "deleted": True})


def _endpoint(answer: Callable[..., Awaitable[Response]], *arguments: object) -> Callable[..., Awaitable[Response]]:
    """Binds all arguments but the call, since FastAPI would take any other for a field of the request."""

    async def endpoint(call: HTTPRequest) -> Response:
        return await answer(call, *arguments)

    return endpoint


def _model_card(name: str, served: ServedModel) -> JsonObject:
    """A model's entry in /v1/models. It has both OpenAI's and Anthropic's fields, since the two share that path."""
    now = datetime.now(timezone.utc).replace(microsecond=0)
    of_openai = {"id": name, "object": "model", "created": int(now.timestamp()), "owned_by": "litcache"}
    of_anthropic = {"type": "model", "display_name": name, "created_at": now.isoformat(), "lifecycle": "active"}
    return {**of_openai, **of_anthropic, "max_input_tokens": served.max_seq_length}


def _with_cors(app: FastAPI, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    methods = ["GET", "POST", "DELETE"]
    exposed = [OMITTED_HEADER, UNENFORCED_HEADER, "Retry-After"]
    return CORSMiddleware(app, origins, allow_methods=methods, allow_headers=["*"], expose_headers=exposed)


async def _error_response(call: HTTPRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        remedy = _NO_SUCH_ROUTE if error.status_code == 404 else f"Use {(error.headers or {}).get('Allow')}."
        error = Refusal(f"{error.detail}: {call.method} {call.url.path[:100]}. {remedy}", status=error.status_code)
    refusal = Refusal.of(error)
    call.state.record.note_refusal(refusal)
    is_anthropics = call.url.path.startswith("/v1/messages") or "anthropic-version" in call.headers
    return _json(refusal.for_anthropic if is_anthropics else refusal.for_openai, refusal.status, refusal.headers)


def _json(content: JsonObject, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
