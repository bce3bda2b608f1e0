"""The cache group that holds an encoder's output, for cross-attention."""

from whimbrel.core.cache import RESERVED_PAGE, GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.scheduler.groups.base import CacheGroup
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence


class EncoderGroup(CacheGroup):
    """Caches outputs by their input's content. It never limits a hit, as it can encode again.

    Its pool counts whole outputs, each of which is a run of consecutive pages. They go by a
    sequence's root hash, which covers the encoder's input.
    """

    def __init__(self, capacity: Capacity, size: GroupCapacity, prefix_cache: bool) -> None:
        self.kind, self.table_updates, self.page_copies = size.kind, [], []
        self._length, self._width = size.length, capacity.table_width(size)
        self.pool = PagePool(1 + (size.pages - 1) // self._width, prefix_cache=prefix_cache)
        self._outputs: dict[Sequence, int] = {}
        self._encoding: set[Sequence] = set()  # those whose output a step in flight is writing

    def can_admit(self, sequence: Sequence) -> bool:
        root = sequence.hashes.root
        if self.pool.prefix_cache and any(other.hashes.root == root for other in self._encoding):
            return False  # it is about to hit
        if output := self.pool.cached.get(root):
            self.pool.touch([output])
            return True
        return self.pool.available > 0

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        if sequence in self._outputs:
            return
        if output := self.pool.cached.get(sequence.hashes.root):
            self.pool.hold([output])
        else:
            encoder_input = sequence.request.encoder_input
            assert encoder_input
            output = self.pool.take()
            self._encoding.add(sequence)
            plan.groups[self.kind].to_encode.append((sequence.req_index, encoder_input))
            # This may overdraw the budget, or an input longer than a step could never run.
            plan.budget -= self._length
        self._outputs[sequence] = output
        first = RESERVED_PAGE + 1 + (output - 1) * self._width
        pages = list(range(first, first + self._width))
        self.table_updates.append(TableUpdate(sequence.req_index, 0, pages))

    def commit(self, sequence: Sequence) -> None:
        if sequence in self._encoding:
            self._encoding.remove(sequence)
            self.pool.publish(self._outputs[sequence], sequence.hashes.root)

    def free(self, sequence: Sequence) -> None:
        self._encoding.discard(sequence)
        self.pool.release([self._outputs.pop(sequence)])
