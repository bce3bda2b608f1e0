"""The ops of speculation: growing a tree of guesses, and walking it as the model samples."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor


class TreeShape(NamedTuple):
    steps: int  # the depth
    topk: int  # children of a node, and nodes that get children at each depth; 1 makes a chain
    nodes: int  # that are verified, the root included

    @property
    def draft_tokens(self) -> int:
        return self.first_draft_token(self.steps)

    @property
    def tail(self) -> int:
        """The slots after the root that drafting or verifying writes."""
        return max(self.nodes - 1, (self.steps - 1) * self.topk)

    def first_draft_token(self, level: int) -> int:
        return level and self.topk + (level - 1) * self.topk**2


@dataclass(frozen=True)
class Tree:
    """One for each of b requests. All is int32, apart from `scores`."""

    shape: TreeShape

    # [b, guesses], in the order in which they were made
    tokens: Tensor
    scores: Tensor  # the log of the draft's probability for the path to here
    parents: Tensor  # −1 for the root

    # [b, topk]: the guesses that get children next
    frontier: Tensor
    frontier_masks: Tensor
    frontier_rows: Tensor  # the row of the draft's last batch that proposed each

    # [b, nodes]: the batch that is verified
    masks: Tensor
    node_parents: Tensor

    # [b]: where each walk stands. One that has ended sits in the padding seat.
    rows: Tensor
    req_indices: Tensor
    positions: Tensor

    accept_lens: Tensor  # [b]: the nodes visited, each of which gave a token
    accept_index: Tensor  # [b, steps + 1]: their rows, then −1
    accept_tokens: Tensor  # [b, steps + 1]
    accept_slots: Tensor  # [b · (steps + 1)]: their slots, end to end


class SpeculationOps(ABC):
    """A back end's `trees`. These ops write into the tensors that they are given."""

    @abstractmethod
    def grow(
        self, tree: Tree, level: int, ids: Tensor, logprobs: Tensor, vocabulary: Tensor | None
    ) -> None:
        """Add `[rows, topk]` guesses below the root or the frontier, and move that to the best.

        `vocabulary` maps the draft's ids to the model's. Ties go to the earlier guess.
        """

    @abstractmethod
    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        """Fill in the tokens of a batch of `topk` rows each, whose masks are `frontier_masks`.

        A position is lowered by the keys that its mask hides.
        """

    @abstractmethod
    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Tensor) -> None:
        """The same for `nodes` rows each, and `masks`: the root, then the best guesses in order.

        Also starts each walk at its root.
        """

    @abstractmethod
    def walk(self, tree: Tree, depth: int, batch: Batch, sampled: Tensor, padding: int) -> None:
        """Accept `sampled` `[b]`, and move to the child that holds it, or else end the walk."""

    @abstractmethod
    def fill_bonus_tokens(self, tokens: Tensor, lens: Tensor, bonus: Tensor, stride: int) -> None:
        """`bonus[r] = tokens[r · stride + lens[r] − 1]`. All are flat, and int32 or int64."""

    @abstractmethod
    def fill_accept_out_cache_loc(self, index: Tensor, slots: Tensor, out: Tensor) -> None:
        """Write `slots[i]` for each `i` in `index` but −1 to the front of `out`. Types as above."""

    @abstractmethod
    def compact(self, cache: Tensor, slots: Tensor, tree: Tree) -> None:
        """Move each request's `accept_slots` to the first of its `slots` `[b · nodes]`."""
