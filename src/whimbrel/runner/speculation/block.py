"""Drafts all levels of a tree in one pass of a block drafter."""

from dataclasses import replace
from functools import partial

import numpy as np

from whimbrel.core.step import Chunks
from whimbrel.layers.scope import Cache
from whimbrel.models.drafts.dflash import DFlash
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.ops.tensor import Tensor
from whimbrel.runner.graph_runner import GraphRunner
from whimbrel.runner.inputs import Inputs
from whimbrel.runner.speculation.neural import NeuralDrafter
from whimbrel.runner.speculation.pending import PendingRuns


class BlockDrafter(NeuralDrafter):
    """Caches the features of the latest tokens, and then runs a block as long as the tree is deep.

    A row's tokens do not depend on the choice at the row before, so in a tree all nodes of a level
    get the same children. The block's own keys are overwritten by the next cycle's features.
    """

    _draft: DFlash

    def __init__(
        self,
        draft: DFlash,
        features: Cache | None,
        graphs: GraphRunner,
        shape: TreeShape,
        pending: PendingRuns,
    ) -> None:
        super().__init__(draft, features, graphs, shape, pending)
        requests = np.arange(graphs.capacity.max_num_seqs, dtype=np.int32)[:, None]
        self._drafting_rows = {}  # of a batch of blocks, by their depth
        for steps in range(1, shape.steps + 1):
            rows = requests * (draft.silent_rows + steps) + np.arange(steps, dtype=np.int32)
            self._drafting_rows[steps] = self._ops.upload(rows.ravel() + draft.silent_rows)
        # As for the features, so that attention which the back end lacks is refused at the start.
        self._graphs.run(self._graphs.pad(Chunks(), 1), lambda inputs: draft(inputs.batch, None))

    def draft(self, chunks: Chunks, tree: Tree) -> None:
        size, draft = len(tree.rows), self._draft
        self._run_latest(chunks, size, self._extend, "features")
        masks = [draft.mask_token] * (draft.silent_rows + tree.shape.steps - 1)
        tokens = [token for root in chunks.tokens for token in (root, *masks)]
        blocks = self._graphs.pad(Chunks.uniform(chunks.req_indices, chunks.starts, tokens), size)
        self._graphs.replay(blocks, partial(self._run_blocks, tree), ("blocks", tree.shape))

    def _extend(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        self._draft.store(inputs.batch, self._features_of(inputs.batch))
        return None, None

    def _run_blocks(self, tree: Tree, inputs: Inputs) -> None:
        steps, vocabulary = tree.shape.steps, self._draft.vocabulary
        rows = self._drafting_rows[steps][: len(tree.rows) * steps]
        batch = self._pending.follow(inputs, latest=1).batch
        hidden, _ = self._draft(replace(batch, output_rows=rows), None)
        ids, logprobs = self._likeliest(hidden, tree.shape.topk)
        for level in range(steps):
            own = slice(level, None, steps)
            self._ops.speculation.grow(tree, level, ids[own], logprobs[own], vocabulary)
