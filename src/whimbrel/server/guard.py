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
    A site that points its own name at loopback (DNS rebinding) can also read, and its GET has no
    `Origin`. Other clients and proxies are served whatever their `Host`.
    """

    def __init__(self, app: ASGIApp, allowed: Sequence[str]) -> None:
        self._app, self._allowed = app, frozenset(allowed)
        self._allowed_names = set(map(_name, allowed))  # a proxy may drop the port from `Host`

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is not None:
            is_served = origin in self._allowed or _is_own_page(origin, scope)
        else:
            origin = f"http://{headers.get('host', '')}"
            is_known = _name(origin) in self._allowed_names
            is_served = is_known or not (_is_browsers_get(scope) and _may_be_rebound(origin, scope))
        if is_served or "*" in self._allowed:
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
    return origin in (f"http://{host}", f"https://{host}") and not _may_be_rebound(origin, scope)


def _is_browsers_get(scope: Scope) -> bool:
    """Whether a browser reads over plain HTTP. A page can neither drop nor add these headers."""
    headers = Headers(scope=scope)
    is_plain_browser = "accept-language" in headers and "sec-fetch-mode" not in headers
    return is_plain_browser and scope["method"] in ("GET", "HEAD")


def _may_be_rebound(origin: str, scope: Scope) -> bool:
    """Whether the request came over loopback, under a name that any site could point there."""
    name, local = _name(origin), _address(scope["server"][0])
    if name == "localhost" or name.endswith(".localhost") or _address(name):
        return False
    return local is None or local.is_loopback


def _name(origin: str) -> str:
    host = origin.partition("://")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
