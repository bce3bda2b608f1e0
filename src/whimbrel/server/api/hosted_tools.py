"""Leaves out the tools that only a provider can run, such as web search."""

import logging
from collections.abc import Collection
from functools import lru_cache

from whimbrel.core.errors import RequestError
from whimbrel.text.chat import Json

logger = logging.getLogger(__name__)


def is_offered(tool: Json, client_types: Collection[str | None]) -> bool:
    """Whether the model is shown `tool`. Only those of `client_types` are run by the client."""
    kind = tool.get("type")
    if kind in client_types:
        return True
    if not isinstance(kind, str):
        raise RequestError("each of tools needs a type", "tools")
    _warn_once(kind[:40])
    return False


@lru_cache(maxsize=256)
def _warn_once(kind: str) -> None:
    logger.warning("tools of type %a cannot run here, and are left out of prompts", kind)
