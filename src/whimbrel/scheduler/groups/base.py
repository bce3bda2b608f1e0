"""What the scheduler asks of a cache group."""

from typing import Protocol

from whimbrel.core.cache import CacheKind
from whimbrel.core.step import StepPlan, TableUpdate
from whimbrel.scheduler.pages import PagePool
from whimbrel.scheduler.sequence import Sequence


class CacheGroup(Protocol):
    """Manages the pages of all caches of one kind.

    A sequence's next chunk starts at `sequence.planned`, which for a waiting one is its hit.
    Decodes reach a group only at page borders, so room is always given in whole pages.
    """

    kind: CacheKind
    pool: PagePool
    table_updates: list[TableUpdate]  # that the runner has not applied yet
    page_copies: list[tuple[int, int]]  # likewise

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        """The most tokens, up to `limit`, after which this group can resume `sequence`."""
        return limit

    def first_needed(self, position: int) -> int:
        """The index of the first page whose hash must be cached, to resume at `position`."""
        return position  # which is past them all

    def can_admit(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence may start. `can_allocate` is asked about its first chunk.

        A group also marks the hit as just used, so that it is evicted last if the sequence waits.
        """
        return True

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` must stop."""
        return end

    def can_allocate(self, sequence: Sequence, end: int) -> bool:
        """Whether there is room for the tokens up to `end`. All groups agree before any acts."""
        return True

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        """Make room for the tokens up to `end`. The first call also takes hold of the hit.

        For a prefill or a first chunk, it may add work to `plan` and spend its budget. A plan
        that only decodes may be dropped and made again. If `plan.tail` is set, the room is for
        draft tokens past the page border `sequence.allocated`.
        """

    def commit(self, sequence: Sequence) -> None:
        """Publish what `sequence.computed` confirms, and release what it has left behind.

        This is called after a sequence's first chunk, and after each that reaches a page border.
        To be called after the next one in any case, `allocate` sets `sequence.next_commit` to 0.
        """

    def free(self, sequence: Sequence) -> None:
        """Release all that `sequence` holds. None of its steps is in flight."""
