"""The calls that an engine makes to keep its tiers going."""

import logging
import os
import secrets
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile
from operator import itemgetter
from time import perf_counter

from whimbrel.core.cache import Key
from whimbrel.core.settings import SAVE_SECONDS
from whimbrel.distributed.ranks import Ranks
from whimbrel.engine.transfers.link import Link
from whimbrel.engine.transfers.prefill_client import PrefillClient
from whimbrel.engine.transfers.restoring import Restorer
from whimbrel.engine.transfers.saving import Saver
from whimbrel.engine.transfers.sources import StoreSource
from whimbrel.loader.tiers import Tiers
from whimbrel.ops.tensor import Array
from whimbrel.runner import Runner
from whimbrel.runner.speculation import Speculator
from whimbrel.scheduler import Scheduler
from whimbrel.tiers.store import PageStore

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.01  # that an idle engine waits for the disk, before it looks for requests
_EXPORT_BYTES = 2**28  # that are copied for a decode server between two steps


class Transfers:
    """Saves and restores one rank's pages. All ranks call each method, in the same order."""

    def __init__(
        self,
        tiers: Tiers,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator | None,
        ranks: Ranks,
    ) -> None:
        assert scheduler.fetches
        self._ranks, self._speculator, self._pid = ranks, speculator, os.getpid()
        device, store, identity, peer = tiers
        self._link = link = Link(scheduler.groups, runner.state_pages, device, store, identity)
        self._opened = store  # which a forked child must neither use nor close
        self._saver = Saver(link)
        source = PrefillClient(link, peer) if peer else StoreSource(link)
        self._restorer = Restorer(
            link, source, self._saver, scheduler.fetches, ranks.replica, self._filled
        )
        self._has_launched = False

    @property
    def identity(self) -> bytes:
        return self._link.identity

    def before_plan(self) -> None:
        """Move some pages. If the last step ran nothing, no stream minds a wait for the disk."""
        self._leave_if_forked()
        self._restorer.advance(may_wait=not self._has_launched and self._ranks.replicas == 1)
        self._saver.save_while_busy()
        self._has_launched = False

    def before_launch(self) -> None:
        self._has_launched = True
        self._restorer.ask()
        self._saver.save_doomed()

    def save(self, closing: bool) -> bool:
        """Implement `Engine.save`."""
        self._leave_if_forked()
        saver, store = self._saver, self._link.store
        if closing:
            self._save_all()
            return False
        if saver.has_released and store.flush(_IDLE_SECONDS):
            saver.save_released()
        return not self._ranks.least(not saver.has_released)

    def cached(self, keys: Sequence[Key]) -> list[Key]:
        """Those of `keys` whose pages are on the device. Any thread may ask."""
        return [key for key in keys if key[1] in self._link.groups[key[0]].pool.cached]

    def export(self, keys: Sequence[Key]) -> list[tuple[bytes, Callable[[], Array]]]:
        """Start copying the first few of `keys` to the host, for as long as they are cached.

        Each page is its name, and a function that waits for its uint8 `[size]`.
        """
        exported: list[tuple[bytes, Callable[[], Array]]] = []
        link, room = self._link, _EXPORT_BYTES
        self._saver.save_doomed()
        link.make_copies()
        for group, run in groupby(keys, itemgetter(0)):
            cached, size = link.groups[group].pool.cached, link.device.sizes[group]
            wanted = [hash for _, hash in run]
            hashes = list(takewhile(cached.__contains__, wanted[: -(-room // size)]))
            waits = link.device.read(group, [cached[hash] for hash in hashes]) if hashes else []
            exported += zip([link.name(group, hash) for hash in hashes], waits, strict=True)
            if len(hashes) < len(wanted) or (room := room - size * len(hashes)) <= 0:
                break
        return exported

    def forget(self, *, weights_change: bool) -> None:
        """Drop the idle device's pages, which are about to be freed or to be of other weights."""
        for group in self._link.groups:
            group.pool.clear()
        if weights_change:
            self._link.identity = secrets.token_bytes()

    def close(self) -> None:
        self._leave_if_forked()
        self._link.store.close()

    def _save_all(self) -> None:
        saver, store, deadline = self._saver, self._link.store, perf_counter() + SAVE_SECONDS
        for group in self._link.groups:
            group.pool.offer_held()
        saver.save_doomed()
        while store.flush(deadline - perf_counter()) and perf_counter() < deadline:
            if not saver.has_released:
                break
            saver.save_released()
        else:
            logger.warning("the prefix cache was not saved whole in %d s", SAVE_SECONDS)
        self._ranks.least(0)  # since rank 0 ends the others next

    def _filled(self, group: int, pages: Sequence[int]) -> None:
        if self._speculator:
            self._speculator.note_filled(self._link.groups[group].kind, pages)

    def _leave_if_forked(self) -> None:
        """A forked child has none of the store's threads, and so does without it."""
        if os.getpid() != self._pid:
            self._pid, self._link.store = os.getpid(), PageStore()
            self._restorer.forget()
