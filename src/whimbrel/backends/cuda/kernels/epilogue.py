"""Functions of one value that several kernels apply, in float32."""

from dataclasses import dataclass

import triton
import triton.language as tl

from whimbrel.ops.activation import Activation


@dataclass(frozen=True)
class Epilogue:
    """What a GEMM applies to its sums before it stores them, in this order."""

    activation: Activation | None = None  # for a gated matrix
    scale: float = 1.0
    soft_cap: float | None = None
    relu2: bool = False


@triton.jit
def apply(y, EPILOGUE: tl.constexpr):
    """Apply the epilogue to sums `[tokens, rows]`. A gated matrix's gate and up rows alternate."""
    if EPILOGUE.activation is not None:
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        y = activate(gate, up, EPILOGUE)
    y *= EPILOGUE.scale
    if EPILOGUE.soft_cap is not None:
        y = soft_cap(y, EPILOGUE.soft_cap)
    if EPILOGUE.relu2:
        y = relu2(y)
    return y


@triton.jit
def activate(gate, up, EPILOGUE: tl.constexpr):
    """The gated activation of `Activation`. Terms that change nothing are not compiled."""
    LIMIT: tl.constexpr = EPILOGUE.activation.limit
    if float("inf") > LIMIT:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if EPILOGUE.activation.shift != 0:
        up += EPILOGUE.activation.shift
    argument = gate * EPILOGUE.activation.slope
    if EPILOGUE.activation.cubic != 0:
        argument += gate * gate * gate * EPILOGUE.activation.cubic
    return gate / (1 + tl.exp(-argument)) * up


@triton.jit
def relu2(x):
    """`max(x, 0)²`. NaN stays NaN."""
    return tl.where(x < 0, 0.0, x * x)


@triton.jit
def soft_cap(x, CAP: tl.constexpr):
    """`CAP · tanh(x / CAP)`."""
    return CAP - 2 * CAP / (tl.exp(x * (2 / CAP)) + 1)


@triton.jit
def softplus(x):
    """`ln(1 + eˣ)`. Where `eˣ` is small, adding 1 would round it away: a series takes over."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(x, 0.0) + tl.where(small < 0.06, series, tl.log(1 + small))
