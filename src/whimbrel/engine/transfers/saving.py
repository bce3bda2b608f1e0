"""Copies pages off the device: those about to be overwritten at once, and the rest at leisure."""

import logging
from math import inf
from time import perf_counter
from typing import NamedTuple

from whimbrel.core.errors import describe
from whimbrel.engine.transfers.link import Link
from whimbrel.scheduler.outbox import Outbox
from whimbrel.tiers.disk import size_on_disk
from whimbrel.tiers.store import Cost, Page

logger = logging.getLogger(__name__)

_MOST_BACKLOG = 2**28  # bytes; an evicted page that finds more waiting for the disk is dropped
_BATCH_BYTES = 2**27  # that are joined on the device at once
_BUSY_BATCH_BYTES = 2**22
_BUSY_SHARE = 0.015  # of the time, for saving at leisure while requests run
_MOST_LOOKS = 512  # at pages, in one call


class _Lot(NamedTuple):
    """Some pages that were saved while requests ran."""

    started: float
    copy_seconds: float
    writes: list[Cost]


class Saver:
    """Empties the pools' outboxes. It holds no page, so each rank may go at its own pace."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._outboxes = [Outbox() for _ in link.groups]
        for group, outbox in zip(link.groups, self._outboxes, strict=True):
            group.pool.outbox = outbox
        self._last_lot = _Lot(0, 0, [])
        self._has_warned = False

    @property
    def has_released(self) -> bool:
        return bool(self._link.store.disk) and any(each.released for each in self._outboxes)

    def save_doomed(self) -> None:
        """Copy the evicted pages that the next step or page copy overwrites."""
        link, store = self._link, self._link.store
        for group, outbox in enumerate(self._outboxes):
            doomed, size = list(outbox.doomed.items()), size_on_disk(link.device.sizes[group])
            outbox.doomed.clear()
            count = max(_BATCH_BYTES // size, 1)
            for start in range(0, len(doomed), count):
                some = doomed[start : start + count]
                names = {page: link.name(group, hash) for page, hash in some}
                for_host = {page for page, name in names.items() if store.host_wants(name)}
                for_disk = {page for page, name in names.items() if store.disk_wants(name)}
                if for_disk and store.backlog > _MOST_BACKLOG:
                    self._warn("the disk is too slow for them")
                    for_disk.clear()
                wanted = [page for page in names if page in for_host or page in for_disk]
                for page, data in self._read(group, wanted).items():
                    if page in for_host:
                        store.keep(names[page], data)
                    if page in for_disk and store.disk_wants(names[page]):
                        store.write(names[page], data)

    def save_released(self, most_bytes: int = _BATCH_BYTES) -> list[Cost]:
        """Queue some released pages of each group for the disk, or mark them as used there."""
        link, store, costs = self._link, self._link.store, []
        self.save_doomed()
        link.make_copies()
        for group, outbox in enumerate(self._outboxes):
            count = max(most_bytes // size_on_disk(link.device.sizes[group]), 1)
            new: dict[bytes, int] = {}
            known: list[bytes] = []
            while outbox.released and len(new) < count and len(new) + len(known) < _MOST_LOOKS:
                page, hash = outbox.released.popitem(last=False)
                if store.disk_wants(name := link.name(group, hash)):
                    new[name] = page
                else:
                    known.append(name)
            data = self._read(group, list(new.values()))
            costs += [store.write(name, data[page]) for name, page in new.items() if page in data]
            costs.append(store.touch(known))  # last, as they are nearer to their prompts' starts
        return costs

    def save_while_busy(self) -> None:
        """Save a little, if enough time has passed to make up for what the last lot cost."""
        lot, now = self._last_lot, perf_counter()
        if self._link.store.backlog or not self.has_released:
            return
        cost = lot.copy_seconds + sum(each.result() if each.done() else inf for each in lot.writes)
        if cost <= (now - lot.started) * _BUSY_SHARE:
            writes = self.save_released(_BUSY_BATCH_BYTES)
            self._last_lot = _Lot(now, perf_counter() - now, writes)

    def _read(self, group: int, pages: list[int]) -> dict[int, Page]:
        device = self._link.device
        try:
            waits = device.read(group, pages) if pages else []
        except (MemoryError, RuntimeError) as error:  # a lost device fails the next step too
            self._warn(describe(error))
            return {}
        return {page: Page(device.sizes[group], it) for page, it in zip(pages, waits, strict=True)}

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("some pages of the prefix cache are not saved: %s", cause)
