"""From the states of one text to its vector or score: pooling, then a few small layers.

This is NumPy on the host, one text at a time, so that a result cannot depend on its batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from whimbrel.checkpoint.sentence_files import Function, Mode
from whimbrel.layers.scope import Scope
from whimbrel.ops.tensor import Array

HostLayer = Callable[[Array], Array]
"""A function of one float32 vector."""

_erf = np.vectorize(math.erf, [np.float32])

FUNCTIONS: dict[Function, HostLayer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Pooler:
    """Concatenates a text's poolings, and passes them through `layers`."""

    modes: Sequence[Mode]
    layers: Sequence[HostLayer]

    def __call__(self, states: Array, start: int = 0) -> Array:
        """Pool the rows from `start` on, of float32 `[tokens, hidden]`."""
        x = np.concatenate([_pool(states[start:], mode, start) for mode in self.modes])
        for layer in self.layers:
            x = layer(x)
        return x


def _pool(states: Array, mode: Mode, start: int) -> Array:
    match mode:
        case "cls":
            pooled = states[0]
        case "lasttoken":
            pooled = states[-1]
        case "max":
            pooled = states.max(axis=0)
        case "mean":
            pooled = states.sum(axis=0) / len(states)
        case "mean_sqrt_len_tokens":
            pooled = states.sum(axis=0) / math.sqrt(len(states))
        case "weightedmean":
            weights = np.arange(start + 1, start + 1 + len(states), dtype=np.float32)
            pooled = (states * weights[:, None]).sum(axis=0) / weights.sum()
    return np.asarray(pooled)


def linear(weight: Array, bias: Array | None = None) -> HostLayer:
    """A linear layer of weight `[rows, columns]`. `einsum` starts no threads, as BLAS would."""
    return lambda x: np.einsum("rc,c->r", weight, x) + (0 if bias is None else bias)


def load_linear(scope: Scope, rows: int, columns: int) -> HostLayer:
    weight = scope.matrix(rows, columns)
    bias = None if weight.bias is None else weight.bias.astype(np.float32)
    return linear(np.array(weight.dequantize(), np.float32), bias)


def load_layer_norm(scope: Scope, width: int, eps: float, *, biased: bool) -> HostLayer:
    weight = (scope / "weight").array(width)
    bias = (scope / "bias").array(width) if biased else 0
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + eps) * weight + bias
