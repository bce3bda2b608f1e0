"""Speculative decoding: growing a tree of draft tokens, and accepting a path through it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class TreeShape(NamedTuple):
    """The size of a draft tree."""

    steps: int  # the depth
    topk: int  # children of a node, and nodes that get children at each depth; 1 makes a chain
    nodes: int  # that are verified, the root included

    @property
    def draft_tokens(self) -> int:
        """The number of tokens that are drafted, of which the best `nodes − 1` are verified."""
        return self.first_draft_token(self.steps)

    @property
    def tail(self) -> int:
        """The number of cache slots after the root that drafting or verifying writes."""
        return max(self.nodes - 1, (self.steps - 1) * self.topk)

    def first_draft_token(self, level: int) -> int:
        """The index of a level's first draft token in `Tree.tokens`."""
        return level and self.topk + (level - 1) * self.topk**2


@dataclass(frozen=True)
class Tree:
    """The draft trees of b requests, and their verification. All but `scores` are int32."""

    shape: TreeShape

    # [b, draft_tokens], in the order of drafting
    tokens: Tensor
    scores: Tensor  # the log of the draft's probability for the path to here
    parents: Tensor  # −1 for the root

    # [b, topk]: the draft tokens that get children next
    frontier: Tensor
    frontier_masks: Tensor
    frontier_rows: Tensor  # the row of the draft's last batch that proposed each

    # [b, nodes]: the batch that is verified
    masks: Tensor
    node_parents: Tensor

    # [b]: the node that each walk has reached. One that has ended has the padding's req_index.
    rows: Tensor
    req_indices: Tensor
    positions: Tensor

    accept_lens: Tensor  # [b]: the nodes visited, each of which gave a token
    accept_index: Tensor  # [b, steps + 1]: their rows, then −1
    accept_rows: Tensor  # [b, steps + 1]: the same, but the last row again in place of −1
    accept_tokens: Tensor  # [b, steps + 1]
    accept_slots: Tensor  # [b · (steps + 1)]: their slots, end to end


class Runs(NamedTuple):
    """The tokens that the step before gave each request, by request index. All are int32.

    A cycle that is queued before the host has read that step finds them here.
    """

    lens: Tensor  # [requests]: how many, if that step is an unread cycle, and else 0
    tokens: Tensor  # [requests, most steps + 1]: those of such a cycle
    last_tokens: Tensor  # [requests]: the sampler's, so the last of any step, and never NOT_FINITE


class SpeculationOps(ABC):
    """Ops that build and verify draft trees. They write into the tensors that they are given."""

    @abstractmethod
    def grow(
        self, tree: Tree, level: int, ids: Tensor, logprobs: Tensor, vocabulary: Tensor | None
    ) -> None:
        """Add a level of draft tokens `[rows, topk]`, and make the best ones the new frontier.

        They are children of the root at level 0, and of the frontier after that: each node's in a
        row of its own, or the same for all in one row a request. `vocabulary` maps the draft's ids
        to the model's. The earlier draft token wins a tie.
        """

    @abstractmethod
    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        """Write the frontier into the draft's next batch, which has `topk` rows a request.

        The batch's masks are `frontier_masks`. Each position is lowered by the number of keys that
        its mask hides.
        """

    @abstractmethod
    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Tensor) -> None:
        """Write the trees into the batch that verifies them, which has `nodes` rows a request.

        The rows are the root, then the best draft tokens in the order of drafting. This fills
        `masks`, lowers positions as `place_frontier` does, and starts each walk at its root.
        """

    @abstractmethod
    def walk(
        self, tree: Tree, depth: int, batch: Batch, sampled: Tensor, padding: int, border: int = 0
    ) -> None:
        """Accept `sampled` `[b]`, and move to the child with that token, or else end the walk.

        If `border` is the size of a page, a walk also ends at a node in a page's last slot.
        """

    @abstractmethod
    def keep_runs(self, tree: Tree, req_indices: Tensor, runs: Runs) -> None:
        """Copy `accept_lens` and `accept_tokens` to the rows `req_indices` `[b]` of `runs`."""

    @abstractmethod
    def shift_rows(self, batch: Batch, req_indices: Tensor, runs: Runs, page_size: int) -> None:
        """Move each request's rows on by the draft tokens in its run: `max(lens − 1, 0)` places.

        This changes `positions`, `key_lengths` and the slots of the full and the window group. All
        requests have as many rows.
        """

    @abstractmethod
    def fill_latest(self, tokens: Tensor, req_indices: Tensor, runs: Runs, last_id: int) -> None:
        """Complete each request's latest `tokens` `[b, count]`, if they end with `PENDING`.

        Its run takes the place of that, cut off at `last_id`, and the last `count` tokens remain.
        """

    @abstractmethod
    def fill_bonus_tokens(self, tokens: Tensor, lens: Tensor, bonus: Tensor, stride: int) -> None:
        """Copy each request's last accepted token: `bonus[r] = tokens[r · stride + lens[r] − 1]`.

        All tensors are flat, and int32 or int64.
        """

    @abstractmethod
    def fill_accept_out_cache_loc(self, index: Tensor, slots: Tensor, out: Tensor) -> None:
        """List the slots of accepted tokens: append `slots[i]` to `out` for each `i` in `index`.

        An index of −1 is skipped. All tensors are flat, and int32 or int64.
        """

    @abstractmethod
    def compact(self, cache: Tensor, slots: Tensor, tree: Tree) -> None:
        """Move each request's accepted cache entries to the first of its `slots` `[b · nodes]`."""
