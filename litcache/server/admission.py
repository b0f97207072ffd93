"""The limits on how many calls are open, and on how large and how slow their bodies may be.

A call holds a place from its headers to the end of its response, so the bodies in memory are bounded too. An upload is
measured by its lag: how far it has fallen behind the slowest pace allowed. Sending faster makes up for lag, but earns
no credit, so the lag of an upload that stalls is at least the time since it did.
"""

import anyio
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest

from litcache.server.refusals import Refusal

SLOWEST_BYTES_PER_SECOND = 8 * 2**10
TIMEOUT_LAG_SECONDS = 30
GIVE_WAY_LAG_SECONDS = 1  # if the queue is full, and another call comes


class Upload:
    """A body on its way from the client."""

    def __init__(self) -> None:
        self._paid_until = anyio.current_time()  # the time that the bytes so far account for
        self._waiting = anyio.CancelScope(deadline=self._paid_until + TIMEOUT_LAG_SECONDS)

    def lag(self) -> float:
        return anyio.current_time() - self._paid_until

    def cancel(self) -> None:
        self._waiting.cancel()

    async def read(self, call: HTTPRequest, max_bytes: int) -> bytes:
        with self._waiting:
            data = await self._receive(call, max_bytes)
        if self._waiting.cancel_called:
            raise Refusal("The body came too slowly. Send it again.", status=408, code="request_timeout")
        return data

    async def _receive(self, call: HTTPRequest, max_bytes: int) -> bytes:
        data = bytearray()
        try:
            async for chunk in call.stream():
                data += chunk
                _check_size(len(data), max_bytes)
                earned = len(chunk) / SLOWEST_BYTES_PER_SECOND
                self._paid_until = min(self._paid_until + earned, anyio.current_time())
                self._waiting.deadline = self._paid_until + TIMEOUT_LAG_SECONDS
        except ClientDisconnect:
            raise Refusal("The body was cut off.") from None
        return bytes(data)


class Admission:
    """Gives out the places in the queue. Use it only from the event loop."""

    def __init__(self, capacity: int, max_body_bytes: int) -> None:
        self._capacity = capacity
        self._max_body_bytes = max_body_bytes
        self._uploads: set[Upload] = set()
        self._received = 0  # the open calls whose bodies are whole

    @property
    def open_calls(self) -> int:
        return len(self._uploads) + self._received

    async def enter(self, call: HTTPRequest) -> bytes:
        """Takes a place and returns the call's body. Unless this raises, the caller must `leave` afterwards."""
        _check_size(int(call.headers.get("content-length", 0)), self._max_body_bytes)
        if self.open_calls >= self._capacity:
            self._make_room()
        upload = Upload()
        self._uploads.add(upload)
        try:
            data = await upload.read(call, self._max_body_bytes)
        finally:
            self._uploads.discard(upload)
        self._received += 1
        return data

    def leave(self) -> None:
        self._received -= 1

    def _make_room(self) -> None:
        """Ends the upload that lags most, if one has stalled. Otherwise it refuses the new call."""
        slowest = max(self._uploads, key=Upload.lag, default=None)
        if slowest is None or slowest.lag() < GIVE_WAY_LAG_SECONDS:
            message = f"{self._capacity} requests are running or waiting. Try again."
            raise Refusal(message, status=429, code="queue_full")
        slowest.cancel()
        self._uploads.remove(slowest)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"The body is larger than {max_bytes} bytes (max_body_bytes)."
        raise Refusal(message, status=413, code="request_too_large")
