"""All of a model's caches as one: each question is put to every group, and to the images."""

from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan
from whimbrel.scheduler.groups import build_groups
from whimbrel.scheduler.images import ImageCache
from whimbrel.scheduler.sequence import Sequence


class Caches:
    """Finds prefix hits and room for a sequence in every cache at once."""

    def __init__(self, capacity: Capacity, *, prefix_cache: bool) -> None:
        prefix_cache = prefix_cache and not capacity.whole_prompts
        self._capacity, self.prefix_cache = capacity, prefix_cache
        self.groups = build_groups(capacity, prefix_cache=prefix_cache)
        images = capacity.images
        self.images = ImageCache(images, prefix_cache=prefix_cache) if images else None

    def longest_hit(self, sequence: Sequence) -> int:
        """The longest prefix, in tokens, that every group can serve.

        This is not the least of their answers: a group that serves 10 pages may not serve 8.
        """
        hit, limit = sequence.reusable, -1
        while hit != limit:
            limit = hit
            for group in self.groups:
                hit = group.longest_hit(sequence, hit)
            if self.images:
                hit = self.images.longest_hit(sequence, hit)
        return hit

    def chunk_length(self, sequence: Sequence, plan: StepPlan) -> int:
        """The most tokens of `sequence` that the budget and all groups allow; 0 for no room."""
        if plan.budget <= 0:
            return 0
        end = sequence.planned + min(sequence.gap, plan.budget)
        if self._capacity.whole_prompts and sequence.gap > plan.budget:
            if plan.budget < self._capacity.step_tokens:
                return 0
            end = sequence.gap
        if self.images and sequence.request.media:
            free_rows = self._capacity.step_tokens - len(plan.chunks) - plan.prefill_rows
            end = self.images.chunk_end(sequence, plan, free_rows)
        for group in self.groups:
            end = group.chunk_end(sequence, end)
        if not self.can_allocate(sequence, end):
            return 0
        plan.prefill_rows += end - sequence.planned
        return end - sequence.planned

    def can_allocate(self, sequence: Sequence, end: int) -> bool:
        return all(group.can_allocate(sequence, end) for group in self.groups)

    def allocate(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        for group in self.groups:
            group.allocate(sequence, end, plan)
        sequence.allocated = end + -end % self._capacity.page_size

    def look_ahead(self, sequence: Sequence, end: int, plan: StepPlan) -> bool:
        """Make room for draft tokens up to `end`, and return whether there was any."""
        if end > sequence.allocated:  # which stays, so that groups still see it pass the border
            if not self.can_allocate(sequence, end):
                return False
            for group in self.groups:
                group.allocate(sequence, end, plan)
        return True

    def commit(self, sequence: Sequence) -> None:
        sequence.hashes.extend(sequence.tokens, sequence.computed)
        for group in self.groups:
            group.commit(sequence)
        size = self._capacity.page_size
        sequence.next_commit = (sequence.computed // size + 1) * size

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
