"""Allocates the tensors of a draft tree on a back end."""

import numpy as np

from whimbrel.ops.backend import Backend
from whimbrel.ops.speculation import Tree, TreeShape
from whimbrel.ops.tensor import Tensor


def new_tree(ops: Backend, requests: int, shape: TreeShape) -> Tree:
    """Allocate a tree. Its nodes start as a chain, which is all that some drafters need."""

    def zeros(*columns: int) -> Tensor:
        return ops.zeros((requests, *columns), np.int32)

    chain = np.tile(np.arange(shape.draft_tokens, dtype=np.int32) - 1, (requests, 1))
    draft_tokens = zeros(shape.draft_tokens), ops.zeros(chain.shape, np.float32), ops.upload(chain)
    path = shape.steps + 1
    sizes = [(shape.topk,)] * 3 + [(shape.nodes,)] * 2 + [()] * 4 + [(path,)] * 3
    return Tree(
        shape, *draft_tokens, *(zeros(*size) for size in sizes), *[ops.view(zeros(path), (-1,))]
    )
