"""The page tables of all running requests, which stay on the device between steps."""

import numpy as np

from whimbrel.core.cache import CacheKind
from whimbrel.core.request import MediaSpan
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.ops.backend import Backend
from whimbrel.ops.tensor import Array


class PageTable:
    """One cache group's page ids: int32 `[max_num_seqs + 1, width]`, flat, on host and device.

    A request's row is its request index. The last row is for padding: all the reserved page.
    """

    def __init__(self, ops: Backend, max_num_seqs: int, width: int) -> None:
        self._ops, self.width = ops, width
        self.host = np.zeros((max_num_seqs + 1) * width, np.int32)
        self.device = ops.zeros(self.host.shape, np.int32)

    def row(self, req_index: int) -> Array:
        """One request's pages, on the host. Those past its last are left from earlier requests."""
        return self.host[req_index * self.width : (req_index + 1) * self.width]

    def apply(self, updates: list[TableUpdate]) -> None:
        """Send the changed entries to the device, in one copy, and empty `updates`."""
        changed: list[int] = []
        for req_index, first, pages in updates:
            start = req_index * self.width + first
            self.host[start : start + len(pages)] = pages
            changed += range(start, start + len(pages))
        entries = np.array(changed)
        # Read back from the host's copy, so that an entry that changed twice has one value.
        self._ops.scatter(self.device, entries, self.host[entries])
        updates.clear()


class PageTables(dict[CacheKind, PageTable]):
    """A table for each cache group. The model and its draft share them."""

    def __init__(self, ops: Backend, capacity: Capacity) -> None:
        # By request index: what is added to a token's place in its pages, to give its position.
        self.position_offsets = np.zeros(capacity.max_num_seqs + 1, np.intp)
        # With M-RoPE, that holds from the end of its last image on. Before, it changes at the end
        # of each image: by request index, those ends, and the offsets before and after each.
        self._has_mrope = bool(capacity.images and capacity.images.mrope)
        self._images_end = np.zeros_like(self.position_offsets)
        self._earlier_offsets: dict[int, tuple[list[int], Array]] = {}
        for group in capacity.groups:
            self[group.kind] = PageTable(ops, capacity.max_num_seqs, capacity.table_width(group))

    def apply(self, plan: StepPlan) -> None:
        """Bring the tables up to date for `plan`. Steps in flight still see the old entries."""
        for new_request in plan.new_requests:
            self.position_offsets[new_request.req_index] = new_request.position_offset
            if self._has_mrope:
                self._note_images(new_request.req_index, new_request.request.media)
        for kind, group in plan.groups.items():
            if group.table_updates:
                self[kind].apply(group.table_updates)

    def positions(self, owners: Array, places: Array) -> Array:
        """The positions of the text tokens at `places` in the pages of these request indices."""
        positions: Array = places + self.position_offsets[owners]
        if self._has_mrope and (early := places < self._images_end[owners]).any():
            for owner in set(owners[early].tolist()):
                (ends, offsets), own = self._earlier_offsets[owner], owners == owner
                positions[own] = places[own] + offsets[np.searchsorted(ends, places[own], "right")]
        return positions

    def _note_images(self, req_index: int, spans: tuple[MediaSpan, ...]) -> None:
        """An image takes as many positions as its longer side has tokens."""
        sizes = [(span.end - span.start, span.columns) for span in spans]
        offsets = np.cumsum([0, *(max(n // columns, columns) - n for n, columns in sizes)])
        self._earlier_offsets[req_index] = [span.end for span in spans], offsets
        self._images_end[req_index] = spans[-1].end if spans else 0
        self.position_offsets[req_index] = offsets[-1]
