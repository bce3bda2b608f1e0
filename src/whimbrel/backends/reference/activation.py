"""Activation functions in NumPy."""

import math

import numpy as np

from whimbrel.ops.activation import GELU_TANH, Activation, ActivationOps
from whimbrel.ops.tensor import Array


class ReferenceActivation(ActivationOps):
    def gate(self, gate: Array, up: Array, activation: Activation) -> Array:
        slope, cubic, limit, shift = activation
        g, u = np.minimum(gate, limit), np.clip(up, -limit, limit)
        with np.errstate(over="ignore"):
            gated: Array = g / (1 + np.exp(-g * (slope + cubic * g * g))) * (u + shift)
        return gated

    def multiply(self, gate: Array, x: Array, sigmoid: bool = False) -> Array:
        with np.errstate(over="ignore"):
            product: Array = x / (1 + np.exp(-gate)) if sigmoid else gate * x
        return product

    def relu2(self, x: Array) -> Array:
        squared: Array = np.square(np.maximum(x, 0))
        return squared

    def gelu(self, x: Array, tanh: bool = False) -> Array:
        if tanh:
            return self.gate(x, np.ones_like(x), GELU_TANH)
        share: Array = np.vectorize(math.erfc, [np.float32])(-x / math.sqrt(2)) / 2
        return np.multiply(x, share, out=share)

    def clamp(self, x: Array, low: float, high: float) -> Array:
        return x.clip(low, high)


def apply_soft_cap(x: Array, cap: float | None) -> Array:
    return cap * np.tanh(x / cap) if cap else x


def softmax(scores: Array, sinks: Array | float = -np.inf) -> Array:
    """The softmax over the last axis. A sink is one more score, whose probability is dropped."""
    peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sinks)
    weights: Array = np.exp(scores - peak)
    if weights.size:
        weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sinks - peak)
    return weights
