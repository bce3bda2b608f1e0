"""Changes to a running engine: new weights, sleeping and waking."""

from typing import Any, Literal

import msgspec

Tag = Literal["weights", "kv_cache"]
TAGS: tuple[Tag, ...] = "weights", "kv_cache"


class Update(msgspec.Struct, tag=True):
    """New weights: a checkpoint folder, or tensors by transformers' names."""

    folder: str | None = None
    tensors: dict[str, Any] = {}
    has_more: bool = False  # if so, requests wait for the rest of the update


class Abandon(msgspec.Struct, tag=True):
    """Says that the rest of an update will not come."""


class Sleep(msgspec.Struct, tag=True):
    level: int


class WakeUp(msgspec.Struct, tag=True):
    tags: tuple[Tag, ...] = TAGS


Change = Update | Abandon | Sleep | WakeUp


class Status(msgspec.Struct, frozen=True):
    """An engine's state after its last change."""

    refusal: str = ""  # why it takes no requests
    is_sleeping: bool = False
    salt: str = ""  # for every request, so that none finds what was cached before the change
    error: str = ""  # why the change failed
