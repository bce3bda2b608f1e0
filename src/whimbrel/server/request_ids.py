"""Gives each request an id, in its reply's headers and in the log."""

import re
import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from whimbrel.core.logs import request_id

HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and where Anthropic's do
_USABLE = re.compile(r"[!-~]{1,200}")


class RequestIds:
    """Takes the client's `X-Request-Id` if it is short and plain ASCII, and otherwise makes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(HEADERS[0], "").strip()
        id = given if _USABLE.fullmatch(given) else f"req_{secrets.token_hex(12)}"

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                added = [(name.encode(), id.encode()) for name in HEADERS]
                message["headers"] = [*message["headers"], *added]
            return send(message)

        token = request_id.set(id)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            request_id.reset(token)
