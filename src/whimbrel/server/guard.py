"""Who may call the server: holders of the API key or, with no key, all but foreign web pages."""

import hmac
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from whimbrel.server.errors import ApiError
from whimbrel.server.exchange import error_response

_OPEN_PATHS = ("/", "/health", "/ping", "/metrics")


class KeyGuard:
    """Refuses requests that lack the API key, on all but the open paths."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in _OPEN_PATHS or any(map(self._has_key, scope["headers"])):
            await self._app(scope, receive, send)
            return
        message = "the API key is missing or wrong: send it as a bearer token or as x-api-key"
        response = error_response(ApiError(401, message, code="invalid_api_key"), scope["path"])
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, header: tuple[bytes, bytes]) -> bool:
        name, value = header
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            return hmac.compare_digest(value[7:].strip(), self._key)
        return name == b"x-api-key" and hmac.compare_digest(value, self._key)


class OriginGuard:
    """Refuses requests that a browser sends for another site's page.

    CORS only hides the reply: the browser still sends a plain POST, and the server would run it.
    Other clients and proxies send no `Origin`, and are served whatever their `Host`.
    """

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app, self._allowed = app, frozenset(allowed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None or self._allowed & {origin, "*"} or _is_own_page(origin, scope):
            await self._app(scope, receive, send)
            return
        message = (
            f"pages from {origin!r:.100} may not call this server: "
            "name the origin in --allowed-origins, or set an API key"
        )
        error = ApiError(403, message, code="origin_not_allowed")
        await error_response(error, scope["path"])(scope, receive, send)


def _is_own_page(origin: str, scope: Scope) -> bool:
    headers = Headers(scope=scope)
    # Pages cannot set this header, and browsers send it only over HTTPS or to loopback by its own
    # name. So it vouches for our page behind a TLS proxy, whatever that proxy does to `Host`.
    if headers.get("sec-fetch-site") == "same-origin":
        return True
    host = headers.get("host", "")
    if origin not in (f"http://{host}", f"https://{host}"):
        return False
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name == "localhost" or name.endswith(".localhost") or _address(name):
        return True
    # Any site can point its own name at loopback (DNS rebinding), and then matches `Host` too.
    local = _address(scope["server"][0])
    return local is not None and not local.is_loopback


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
