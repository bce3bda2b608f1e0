"""Hyper-connections in NumPy."""

import numpy as np

from whimbrel.backends.reference.activation import softmax
from whimbrel.ops.hyper_connection import HyperConnectionOps, Mixing
from whimbrel.ops.tensor import Array


class ReferenceHyperConnection(HyperConnectionOps):
    def spread_streams(self, x: Array, count: int) -> Array:
        return np.repeat(x[:, None], count, axis=1)

    def read_streams(self, streams: Array, logits: Array, mixing: Mixing) -> tuple[Array, Array]:
        (tokens, n, _), eps = streams.shape, mixing.eps
        root = np.sqrt(np.square(streams).mean(axis=(1, 2))[:, None] + mixing.norm_eps)
        logits = logits / root * mixing.scales + mixing.bias
        gates = np.exp(-np.logaddexp(0, -logits))
        x = np.einsum("tn,tnh->th", gates[:, :n] + eps, streams)
        if logits.shape[1] == n:
            return x, logits[:, :0]
        routes = softmax(logits[:, 2 * n :].reshape(tokens, n, n)) + eps
        for axis in ([2, 1] * mixing.iterations)[1:]:
            routes /= routes.sum(axis=axis, keepdims=True) + eps
        return x, np.concatenate([2 * gates[:, n : 2 * n], routes.reshape(tokens, n * n)], axis=1)

    def write_streams(self, x: Array, streams: Array, routes: Array) -> Array:
        tokens, n, _ = streams.shape
        sources = np.concatenate([x[:, None], streams], axis=1)
        out: Array = np.einsum("tij,tih->tjh", routes.reshape(tokens, n + 1, n), sources)
        return out
