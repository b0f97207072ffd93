"""The responses that are kept for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORE_BYTES = 128 * 2**20


class StoredResponse(NamedTuple):
    """A response with all that led to it, so that it needs no earlier one. It is JSON, whose size is known."""

    input: str  # a list of items
    response: str

    @property
    def nbytes(self) -> int:
        return len(self.input) + len(self.response)  # the JSON is ASCII


class ResponseStore:
    """Keeps in memory the responses that were used last. Any thread may call it.

    Args:
        max_entry_bytes: A larger entry is not kept, so that no chain of responses grows past the limit on a body.
    """

    def __init__(self, max_entry_bytes: int, max_bytes: int = MAX_STORE_BYTES) -> None:
        self._max_entry_bytes = min(max_entry_bytes, max_bytes)
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0

    def put(self, response_id: str, entry: StoredResponse) -> None:
        if entry.nbytes > self._max_entry_bytes:
            return
        with self._lock:
            self._entries[response_id] = entry
            self.nbytes += entry.nbytes
            while self.nbytes > self._max_bytes:
                _, oldest = self._entries.popitem(last=False)
                self.nbytes -= oldest.nbytes

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._entries:
                self._entries.move_to_end(response_id)
            return self._entries.get(response_id)

    def delete(self, response_id: str) -> None:
        with self._lock:
            if (entry := self._entries.pop(response_id, None)) is not None:
                self.nbytes -= entry.nbytes
