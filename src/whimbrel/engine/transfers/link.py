"""What saving and restoring share: the pages on the device, the store, and the names between."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

from whimbrel.runner.page_data import PageData
from whimbrel.runner.states import StatePages
from whimbrel.scheduler.groups import CacheGroup
from whimbrel.tiers.record import NAME_BYTES
from whimbrel.tiers.store import PageStore


@dataclass
class Link:
    groups: Sequence[CacheGroup]
    states: StatePages
    device: PageData
    store: PageStore
    identity: bytes

    def name(self, group: int, hash: bytes) -> bytes:
        return blake2b(self.identity + bytes([group]) + hash, digest_size=NAME_BYTES).digest()

    def make_copies(self) -> None:
        """Make the page copies that wait for the next step, since published pages rest on them."""
        for group in self.groups:
            self.states.copy(group.page_copies)
