"""Reads the file behind an image's URL: a data URL, or one on a host that the operator allows."""

import base64
import time
from collections.abc import Collection
from typing import TYPE_CHECKING
from urllib.parse import unquote

from whimbrel.core.memory import reserve
from whimbrel.media.image import ImageError, check_bytes

if TYPE_CHECKING:
    import httpx2

FETCH_SECONDS = 10
MAX_REDIRECTS = 5


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return _read_data(url)
    if scheme not in ("http", "https"):
        raise ImageError("needs a data URL, such as data:image/png;base64,…, or an HTTP one")
    import httpx2

    try:
        # Not compressed, so that the size which is counted is the size in memory.
        with httpx2.Client(
            timeout=FETCH_SECONDS, headers={"accept-encoding": "identity"}
        ) as client:
            return _fetch(client, client.build_request("GET", url), allowed_hosts)
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        # The error's own text may quote the URL, and with it a signature.
        raise ImageError(f"could not be fetched: {type(error).__name__}") from error


def _read_data(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not (comma and header.lower().endswith(";base64")):
        raise ImageError("has a data URL that is not in base64")
    check_bytes(len(data) * 3 // 4)
    reserve(len(data), "its images")
    data = "".join(unquote(data).split())  # tools break it into lines, or leave out its padding
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ImageError("has a data URL with bad base64") from None


def _fetch(
    client: "httpx2.Client", request: "httpx2.Request", allowed_hosts: Collection[str]
) -> bytes:
    """Follow redirects one by one, so that each host is checked before it is contacted."""
    deadline = time.monotonic() + FETCH_SECONDS
    for _ in range(1 + MAX_REDIRECTS):
        if request.url.host.lower() not in map(str.lower, allowed_hosts):
            raise ImageError(
                f"is on the host {request.url.host!r:.80}, which --allowed-media-domains does not "
                "name: send it as a data URL"
            )
        _check_time(deadline)
        reply = client.send(request, stream=True, follow_redirects=False)
        try:
            if reply.next_request is None:
                return _read_body(reply, deadline)
            request = reply.next_request
        finally:
            reply.close()
    raise ImageError(f"is behind more than {MAX_REDIRECTS} redirects")


def _read_body(reply: "httpx2.Response", deadline: float) -> bytes:
    if not reply.is_success:
        raise ImageError(f"could not be fetched: its host answered {reply.status_code}")
    data = bytearray()
    for piece in reply.iter_raw():
        check_bytes(len(data) + len(piece))
        _check_time(deadline)
        reserve(2 * len(piece), "its images")
        data += piece
    return bytes(data)


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise ImageError(f"could not be fetched within {FETCH_SECONDS} s")
