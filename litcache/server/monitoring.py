"""The line of log for each call, and the metrics. Neither holds anything that a client wrote."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import get_args

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from litcache.generate.prefixes.misses import MissReason
from litcache.server.refusals import Refusal
from litcache.server.writers import ReplyWriter

CLIENT_HAS_LEFT = 499  # nginx's status for it; nobody receives it

_POLLED_ROUTES = ("/health", "/metrics")  # which would fill the log
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)

_log = logging.getLogger("litcache.server")


@dataclass
class CallRecord:
    """What is noted of a call while it is answered. Routes find it in the request's `state.record`."""

    start: float = field(default_factory=time.monotonic)
    status: int = CLIENT_HAS_LEFT
    error_status: int | None = None
    error_code: str | None = None
    writer: ReplyWriter | None = None
    first_token_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    @property
    def outcome(self) -> int:
        """The status, or for a stream that ended early, the status that it would have had."""
        if self.error_status is not None:
            return self.error_status
        return self.status if self.writer is None or self.writer.is_finished else CLIENT_HAS_LEFT

    def note_refusal(self, refusal: Refusal) -> None:
        """Notes its status and code. The refusal itself is not kept, since its traceback holds the body."""
        self.error_status = refusal.status
        self.error_code = refusal.code

    def note_progress(self) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = self.seconds


class ServerMetrics:
    """One server's figures for Prometheus."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._calls = self._counter("requests", "Requests that have ended.", "route", "status")
        self._seconds = self._histogram("request_seconds", "From a request's headers to the end of its response.")
        self._first_token = self._histogram("first_token_seconds", "From a request's headers to its first text.")
        self._prompt = self._counter("prompt_tokens", "Tokens of prompts, the cached ones included.", "model")
        self._cached = self._counter("cached_tokens", "Tokens of prompts that were not computed again.", "model")
        self._new = self._counter("generated_tokens", "Tokens of replies.", "model")
        self._misses = self._counter("prefix_misses", "Prompts, by why their reuse went no further.", "reason")
        self._missed = self._counter("missed_tokens", "Tokens that were computed again, by the reason.", "reason")
        for reason in get_args(MissReason):  # a rate needs the zero before the first
            self._misses.labels(reason)
            self._missed.labels(reason)

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        prometheus.Gauge(f"litcache_{name}", description, registry=self._registry).set_function(read)

    def as_text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def count(self, route: str, record: CallRecord) -> None:
        self._calls.labels(route, record.outcome).inc()
        self._seconds.labels(route).observe(record.seconds)
        if record.first_token_seconds is not None:
            self._first_token.labels(route).observe(record.first_token_seconds)
        if record.writer is None:
            return
        model = record.writer.model_name
        self._new.labels(model).inc(record.writer.usage.new)
        for request in record.writer.prompts:
            if request.cached_tokens is not None:  # otherwise it never ran
                self._prompt.labels(model).inc(request.prompt_length)
                self._cached.labels(model).inc(request.cached_tokens)
                self._misses.labels(request.miss.reason).inc()
                self._missed.labels(request.miss.reason).inc(request.miss.tokens)

    def _counter(self, name: str, description: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(f"litcache_{name}", description, labels, registry=self._registry)

    def _histogram(self, name: str, description: str) -> prometheus.Histogram:
        name = f"litcache_{name}"
        return prometheus.Histogram(name, description, ["route"], registry=self._registry, buckets=_SECONDS)


class Monitor:
    """Wraps an ASGI application. When a call has ended, it counts it and logs a line."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = CallRecord()
        scope.setdefault("state", {})["record"] = record

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            route = scope["route"].path_format if "route" in scope else "other"  # a path is the client's text
            self._metrics.count(route, record)
            if route not in _POLLED_ROUTES or record.outcome != 200:
                _log.info(_line(route, record))


def _line(route: str, record: CallRecord) -> str:
    """The call's line of log: NAME=VALUE for each field that has a value."""
    fields: dict[str, object] = {"route": route, "status": record.outcome, "seconds": f"{record.seconds:.3f}"}
    fields["error"] = record.error_code
    if record.first_token_seconds is not None:
        fields["first_token_seconds"] = f"{record.first_token_seconds:.3f}"
    if record.writer is not None:
        fields |= _reply_fields(record.writer)
    return " ".join(f"{name}={value}" for name, value in fields.items() if value not in (None, ""))


def _reply_fields(writer: ReplyWriter) -> dict[str, object]:
    usage = writer.usage
    misses = [request.miss for request in writer.prompts if request.miss.tokens]
    return {
        "model": writer.model_name,
        "prompt_tokens": usage.prompt,
        "cached_tokens": usage.cached,
        "missed_tokens": sum(miss.tokens for miss in misses) or None,
        "miss_reason": ",".join(sorted({miss.reason for miss in misses})),
        "new_tokens": usage.new,
        "finish_reason": ",".join(sorted({request.finish_reason or "" for request in writer.requests} - {""})),
        "dropped_messages": writer.requests[0].dropped_messages or None,
        "omitted": ",".join(sorted(writer.omissions)),
    }
