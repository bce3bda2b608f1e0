"""The pages of recurrent state on the device."""

from collections import defaultdict

from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepPlan
from whimbrel.layers.scope import Cache
from whimbrel.ops.backend import Backend


class StatePages:
    """Allocates the caches of the kind "state", and copies their pages.

    Caches of one size are slices of one tensor `[caches, pages, size]`. So a snapshot takes one
    strided copy for each size, however many layers there are, and needs no scratch.
    """

    def __init__(self, ops: Backend, caches: list[Cache], capacity: Capacity) -> None:
        self._ops, self._stacks = ops, []
        pages = sum(group.pages for group in capacity.groups if group.kind == "state")
        self.draft_rows = [0] * pages  # by page: the tokens that a hybrid draft's part has taken in
        by_size = defaultdict(list)
        for cache in caches:
            if cache.spec.kind == "state":
                by_size[cache.spec.page_elements(capacity.page_size)].append(cache)
        for size, alike in by_size.items():
            self._stacks.append(stack := ops.zeros((len(alike), pages, size), "float32"))
            for index, cache in enumerate(alike):
                cache.storage = ops.view(stack[index], (pages, 1, size))

    def apply(self, plan: StepPlan) -> None:
        """Make the copies that must precede `plan`, in order, and empty their queue."""
        if "state" in plan.groups:
            self.copy(plan.groups["state"].page_copies)

    def copy(self, copies: list[tuple[int, int]]) -> None:
        while copies:
            source, target = copies[0]
            for stack in self._stacks:
                self._ops.tensor.put_rows(stack[:, source], stack[:, target])
            self.draft_rows[target] = self.draft_rows[source]
            del copies[0]  # only now, so that a step that fails loses no copy and repeats none
