"""Launches the kernels of speculation."""

import math

from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.kernels import trees
from whimbrel.ops.batch import Batch
from whimbrel.ops.trees import Tree, TreeOps

_BLOCK = 1024


class CudaTreeOps(TreeOps):
    def __init__(self, gpu: Gpu) -> None:
        self._launch = gpu.launch

    def grow(
        self, tree: Tree, level: int, ids: Tensor, logprobs: Tensor, vocabulary: Tensor | None
    ) -> None:
        shape, k = tree.shape, tree.shape.topk
        self._launch(
            trees.grow, (len(tree.rows),), ids, logprobs, vocabulary,
            tree.tokens, tree.scores, tree.parents,
            tree.frontier, tree.frontier_masks, tree.frontier_rows,
            ids.stride(0), shape.first_draft_token(level), shape.draft_tokens,
            k, k if level else 0, level + 1 < shape.steps, max(power_of_two(k * k), 2), num_warps=1,
        )  # fmt: skip

    def place_frontier(self, tree: Tree, batch: Batch) -> None:
        k = tree.shape.topk
        self._launch(
            trees.place_frontier, (len(tree.rows),), tree.tokens, tree.frontier,
            tree.frontier_masks,
            batch.tokens, batch.positions, tree.shape.draft_tokens, k, max(power_of_two(k), 2),
            num_warps=1,
        )  # fmt: skip

    def place_nodes(self, tree: Tree, batch: Batch, req_indices: Tensor) -> None:
        draft_tokens = tree.shape.draft_tokens
        self._launch(
            trees.place_nodes, (len(tree.rows),), tree.tokens, tree.scores, tree.parents,
            tree.masks, tree.node_parents, tree.rows, tree.req_indices, tree.positions,
            batch.tokens, batch.positions, req_indices,
            draft_tokens, tree.shape.nodes, max(power_of_two(draft_tokens), 32), num_warps=1,
        )  # fmt: skip

    def walk(self, tree: Tree, depth: int, batch: Batch, sampled: Tensor, padding: int) -> None:
        self._launch(
            trees.walk, (len(tree.rows),), sampled, batch.tokens, batch.positions,
            tree.node_parents, tree.rows, tree.req_indices, tree.positions,
            tree.accept_lens, tree.accept_index, tree.accept_tokens,
            depth, tree.shape.steps + 1, tree.shape.nodes, padding, num_warps=1,
        )  # fmt: skip

    def fill_bonus_tokens(self, tokens: Tensor, lens: Tensor, bonus: Tensor, stride: int) -> None:
        grid = (blocks(len(lens), _BLOCK),)
        self._launch(trees.fill_bonus_tokens, grid, tokens, lens, bonus, len(lens), stride, _BLOCK)

    def fill_accept_out_cache_loc(self, index: Tensor, slots: Tensor, out: Tensor) -> None:
        grid, sizes = (blocks(len(index), _BLOCK),), (len(index), len(slots))
        self._launch(trees.fill_accept_out_cache_loc, grid, index, slots, out, *sizes, _BLOCK)

    def compact(self, cache: Tensor, slots: Tensor, tree: Tree) -> None:
        _, *heads, page, width = cache.shape
        groups = math.prod(heads)
        self._launch(
            trees.compact, (len(tree.rows), blocks(groups * width, _BLOCK)), cache,
            tree.accept_slots, tree.accept_lens, slots, tree.shape.nodes, groups, width, page,
            _BLOCK,
        )  # fmt: skip
