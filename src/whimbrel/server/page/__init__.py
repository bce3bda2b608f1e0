"""The chat page: one document with its style and script inside, so that it needs no other route."""

import base64
import hashlib
from functools import cache
from importlib.resources import files


@cache
def assemble() -> tuple[str, str]:
    """The HTML, and a content security policy under which only our own script can run."""
    html, style, *scripts = (
        (files(__name__) / name).read_text("utf-8")
        for name in ("index.html", "style.css", "markdown.js", "saved.js", "images.js", "chat.js")
    )
    script = "\n".join(['"use strict";', *scripts])
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html, policy


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
