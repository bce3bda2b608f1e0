"""The hashes that identify cached pages. They are the same in every process and on every host."""

import struct
from dataclasses import dataclass
from hashlib import blake2b

import msgspec

from whimbrel.core.request import MediaSpan, Request

_HASH_BYTES = 16


@dataclass(slots=True)
class PageHashes:
    """The hash of each full page of one request's tokens.

    A page's hash covers its parent's hash, its tokens, and the media that overlap it. So it stands
    for the whole prefix that ends with the page.
    """

    page_size: int
    root: bytes  # the first page's parent: covers whatever else changes the cached values
    media: tuple[MediaSpan, ...]
    pages: list[bytes]

    def extend(self, tokens: list[int], end: int) -> None:
        """Hash the full pages of `tokens[:end]` that have no hash yet."""
        size, pages = self.page_size, self.pages
        for start in range(len(pages) * size, end - size + 1, size):
            data = struct.pack(f"<{size}i", *tokens[start : start + size])
            for span in self.media:
                if span.start < start + size and start < span.end:
                    data += msgspec.msgpack.encode((span.start, span.end, span.digest))
            pages.append(_digest((pages[-1] if pages else self.root) + data))


class PromptHasher:
    """Hashes prompts. The choices of one prompt arrive in a row, and share the first one's work."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._last_key: object = None
        self._last_pages: list[bytes] = []

    def __call__(self, request: Request, *, long_rope: bool = False) -> PageHashes:
        """With `long_rope`, the hashes are of pages computed with LongRoPE's long frequencies."""
        root = _root(request.cache_salt, request.adapter_digest, request.encoder_input)
        root = _digest(root + b"long") if long_rope else root
        hashes = PageHashes(self._page_size, root, request.media, [])
        key = hashes.root, request.media, list(request.prompt)
        if key != self._last_key:
            hashes.extend(request.prompt, len(request.prompt))
            self._last_key, self._last_pages = key, hashes.pages
        hashes.pages = list(self._last_pages)
        return hashes


def _root(salt: str | None, adapter_digest: bytes | None, encoder_input: bytes | None) -> bytes:
    # Any string is a salt, even one that is not valid Unicode.
    salt_bytes = None if salt is None else salt.encode(errors="surrogatepass")
    return _digest(msgspec.msgpack.encode((salt_bytes, adapter_digest, encoder_input)))


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_HASH_BYTES).digest()
