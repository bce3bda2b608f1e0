"""Keeps recent conversations of the Responses API in memory, for `previous_response_id`."""

import re
import secrets
import threading
from collections import OrderedDict

History = tuple[bytes, ...]
"""JSON lists of items, oldest first. A later turn shares the bytes of the turns before it."""


def new_id() -> str:
    """Draw a response's id. It is a secret, since whoever has it can read the conversation."""
    return f"resp_{secrets.token_hex(24)}"


def hide_ids(text: str) -> str:
    """Remove response ids from a text for the log."""
    return re.sub(r"resp_[0-9a-f]+", "resp_(hidden)", text)


class ResponseStore:
    """Histories by response id, within bounds. The least recently used is dropped first."""

    def __init__(self, max_responses: int, max_bytes: int) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._histories: OrderedDict[str, History] = OrderedDict()
        self._bytes = 0  # shared ones count for each history
        self._lock = threading.Lock()  # large requests are read on other threads

    def get(self, id: str) -> History | None:
        with self._lock:
            if id in self._histories:
                self._histories.move_to_end(id)
            return self._histories.get(id)

    def put(self, id: str, history: History) -> None:
        with self._lock:
            self._histories[id] = history
            self._bytes += sum(map(len, history))
            while self._bytes > self._max_bytes or len(self._histories) > self._max_responses:
                self._bytes -= sum(map(len, self._histories.popitem(last=False)[1]))
