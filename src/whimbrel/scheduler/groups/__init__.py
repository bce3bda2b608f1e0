"""Cache groups: for each kind of cache, which pages a request holds and which prefixes it hits."""

from whimbrel.core.settings import Capacity
from whimbrel.scheduler.groups.base import CacheGroup
from whimbrel.scheduler.groups.encoder import EncoderGroup
from whimbrel.scheduler.groups.state import StateGroup
from whimbrel.scheduler.groups.tokens import FullGroup, WindowGroup

__all__ = ["CacheGroup", "build_groups"]


def build_groups(capacity: Capacity, *, prefix_cache: bool) -> list[CacheGroup]:
    """One group for each entry of `capacity.groups`, in that order."""
    groups: list[CacheGroup] = []
    for size in capacity.groups:
        match size.kind:
            case "full":
                groups.append(FullGroup(capacity, size, prefix_cache))
            case "window":
                groups.append(WindowGroup(capacity, size, prefix_cache))
            case "state":
                groups.append(StateGroup(capacity, size, prefix_cache, attention=groups[0]))
            case "encoder":
                groups.append(EncoderGroup(capacity, size, prefix_cache))
    return groups
