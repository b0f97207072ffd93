"""What `generate(stream=True)` returns."""

from collections.abc import Iterator

from litcache.generate.loop import DecodeLoop
from litcache.generate.request import Completion, Request


class Stream(Iterator[str]):
    """The pieces of one reply's text. It computes only while it is read, and may be abandoned at any point."""

    def __init__(self, loop: DecodeLoop, request: Request) -> None:
        self.dropped_messages = request.dropped_messages
        self.parts = request.parts  # which grow as it is read
        self._request = request
        self._pieces = loop.pieces(request)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Ends the reply early. What has been computed stays cached."""
        self._pieces.close()

    @property
    def completion(self) -> Completion | None:
        """None until the reply has ended."""
        return None if self._request.finish_reason is None else self._request.completion()
