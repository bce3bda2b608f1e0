"""Moves LoRA adapters into the model's slots, and tells the layers which rows use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import numpy as np

from whimbrel.core.adapters import AdapterWeights
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunks, StepPlan
from whimbrel.layers.adapters import Adapters
from whimbrel.ops.backend import Backend
from whimbrel.ops.lora import NO_ADAPTER
from whimbrel.ops.tensor import Tensor


class AdapterSlots:
    """Keeps adapters on the host, and those that were used last on the device.

    Nothing that outlasts a step depends on a slot, so any that a step does not use can be replaced.
    """

    def __init__(self, ops: Backend, adapters: Adapters, capacity: Capacity) -> None:
        self._ops, self._adapters = ops, adapters
        self._weights: dict[bytes, AdapterWeights] = {}
        self._slots: dict[bytes, int] = {}  # by digest, the least recently used first
        self._by_request = [NO_ADAPTER] * (capacity.max_num_seqs + 1)  # the last is padding
        self._used_sites, self._is_forced = 0, False
        size = capacity.step_tokens + capacity.max_num_seqs if adapters.slots else 0
        self._buffers = [ops.zeros((size,), np.int32) for _ in range(2)]
        self._written: list[list[int]] = [[], []]
        self._tokens: Tensor | None = None  # views of the buffers, if the pass has an adapter
        self._outputs: Tensor | None = None

    def share(self, digest: bytes, weights: AdapterWeights | None) -> None:
        """Take an adapter for requests to name. With None, drop one that no request uses."""
        if weights:
            self._weights[digest] = weights
        else:
            del self._weights[digest]

    def assign(self, plan: StepPlan) -> None:
        """Give a slot to each adapter of a step. The scheduler admits no more than fit."""
        if not self._adapters.slots:
            return
        slots, digests = self._slots, [request.adapter_digest for request in plan.requests]
        wanted = dict.fromkeys(filter(None, digests))
        for digest in wanted:
            if digest in slots:
                slots[digest] = slots.pop(digest)
        for digest in wanted:
            if digest not in slots:
                self._load(self._weights[digest])
        for req_index, own in zip(plan.chunks.req_indices, digests, strict=True):
            self._by_request[req_index] = slots[own] if own else NO_ADAPTER

    def fill(self, chunks: Chunks) -> int:
        """Send the slots of a pass's rows. Passes with the same result launch the same ops."""
        self._tokens = self._outputs = None
        if not (self._slots or self._is_forced):
            return 0
        own = [self._by_request[req_index] for req_index in chunks.req_indices]
        if max(own, default=NO_ADAPTER) == NO_ADAPTER and not self._is_forced:
            return 0
        tokens = [slot for slot, n in zip(own, chunks.lengths, strict=True) for _ in range(n)]
        outputs = list(compress(own, chunks.samples))
        outputs += [own[index] for index, targets in chunks.targets.items() for _ in targets]
        self._tokens, self._outputs = self._write(0, tokens), self._write(1, outputs)
        return self._used_sites

    @contextmanager
    def applied(self, outputs: slice | None = None) -> Iterator[None]:
        """Apply adapters within the block: to the pass's tokens, or to these of its output rows."""
        adapters = self._adapters
        adapters.rows, adapters.output_rows = self._tokens, self._outputs
        if outputs and self._outputs is not None:
            adapters.rows = self._outputs[outputs]
        try:
            yield
        finally:
            adapters.rows = adapters.output_rows = None

    @contextmanager
    def at_every_site(self) -> Iterator[bool]:
        """Launch every site's ops within the block, with no adapter. Yields if there are sites."""
        sites = self._adapters.sites
        for site in sites:
            site.is_used = True
        self._used_sites, self._is_forced = len(sites), True
        yield bool(sites)
        for site in sites:
            site.is_used = False
        self._used_sites, self._is_forced = 0, False

    def _load(self, adapter: AdapterWeights) -> None:
        slots, sites = self._slots, self._adapters.sites
        if len(slots) == self._adapters.slots:
            del slots[next(iter(slots))]
        slot = min(set(range(self._adapters.slots)).difference(slots.values()))
        for site in sites:
            site.load(slot, adapter)
        slots[adapter.digest], self._used_sites = slot, sum(site.is_used for site in sites)

    def _write(self, index: int, slots: list[int]) -> Tensor:
        view = self._buffers[index][: len(slots)]
        if slots != self._written[index]:  # most decodes repeat the step before
            self._ops.write(view, np.array(slots, np.int32))
            self._written[index] = slots
        return view
