"""Routing and routed experts in NumPy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from whimbrel.backends.reference.activation import ReferenceActivation, softmax
from whimbrel.backends.reference.linear import Matrix, ReferenceLinear
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import RELU2, MlpActivation
from whimbrel.ops.moe import MoeOps, Routing
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight


@dataclass
class ReferenceMoe(MoeOps):
    linear: ReferenceLinear

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> list[Matrix]:
        return [
            self.linear.pack(parts, gated=gated, quantization=quantization) for parts in experts
        ]

    def route(
        self, logits: Array, routing: Routing, tokens: Array | None = None
    ) -> tuple[Array, Array]:
        match routing.scoring:
            case "softmax":
                scores = softmax(logits)
            case "sigmoid":
                scores = np.exp(-np.logaddexp(0, -logits))
            case "sqrtsoftplus":
                scores = np.sqrt(np.logaddexp(0, logits))
        if routing.table is None:
            ids = _choose(logits if routing.bias is None else scores + routing.bias, routing)
        else:
            ids = routing.table[tokens]
        weights = np.take_along_axis(scores, ids, axis=1)
        if routing.normalize:
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20
        return weights * np.float32(routing.scale), ids.astype(np.int32)

    def experts(
        self,
        x: Array,
        gate_up: list[Matrix],
        down: list[Matrix],
        weights: Array,
        ids: Array,
        activation: MlpActivation,
        shared: Array | None = None,
    ) -> Array:
        terms = np.zeros((*ids.shape, len(down[0].values)), np.float32)
        for expert in np.unique(ids[ids != -1]):
            tokens, slots = np.nonzero(ids == expert)
            if activation == RELU2:
                inner = ReferenceActivation().relu2(self.linear.linear(x[tokens], gate_up[expert]))
            else:
                inner = self.linear.gated_linear(x[tokens], gate_up[expert], activation)
            outputs = self.linear.linear(inner, down[expert])
            terms[tokens, slots] = outputs * weights[tokens, slots, None]
        out: Array = terms.sum(axis=1)
        return out if shared is None else out + shared


def _choose(ranks: Array, routing: Routing) -> Array:
    """The best `top_k` experts of the best `kept_groups` groups: `[tokens, top_k]`."""
    groups = ranks.reshape(len(ranks), routing.groups, ranks.shape[1] // routing.groups).copy()
    best = np.sort(groups, axis=2)[..., -1 if routing.bias is None else -2 :].sum(axis=2)
    dropped = np.argsort(-best, axis=1, kind="stable")[:, routing.kept_groups :]
    groups[np.arange(len(ranks))[:, None], dropped] = -np.inf
    return np.argsort(-groups.reshape(ranks.shape), axis=1, kind="stable")[:, : routing.top_k]
