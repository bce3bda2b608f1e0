"""Activation functions on a GPU. Arithmetic is float32, rounded once."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.backends.cuda.kernels import epilogue, pdl
from whimbrel.backends.cuda.kernels.epilogue import Epilogue
from whimbrel.backends.cuda.tensor import PIECE, piece, pieces
from whimbrel.ops.activation import GELU_TANH, Activation, ActivationOps


@dataclass
class CudaActivation(ActivationOps):
    gpu: Gpu

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return launch_gate(self.gpu, gate, up, activation)

    def multiply(self, gate: Tensor, x: Tensor, sigmoid: bool = False) -> Tensor:
        out, grid = pieces(self.gpu, len(x), x, 2 * PIECE)
        sizes = gate.stride(0), x.stride(0), x.shape[1]
        self.gpu.launch(multiply, grid, gate, x, out, *sizes, sigmoid, 2 * PIECE)
        return out

    def relu2(self, x: Tensor) -> Tensor:
        out, grid = pieces(self.gpu, len(x), x, 2 * PIECE)
        self.gpu.launch(relu2, grid, x, out, x.stride(0), x.shape[1], 2 * PIECE)
        return out

    def gelu(self, x: Tensor, tanh: bool = False) -> Tensor:
        out, grid = pieces(self.gpu, len(x), x)
        if tanh:
            sizes = x.stride(0), x.stride(0), x.shape[1]
            self.gpu.launch(gate, grid, x, None, out, *sizes, Epilogue(GELU_TANH), PIECE)
        else:
            self.gpu.launch(gelu, grid, x, out, x.stride(0), x.shape[1], PIECE)
        return out

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        out, grid = pieces(self.gpu, len(x), x)
        bounds = float(low), float(high)
        self.gpu.launch(clamp, grid, x, out, *bounds, x.stride(0), x.shape[1], PIECE)
        return out


def launch_gate(gpu: Gpu, gates: Tensor, ups: Tensor, activation: Activation) -> Tensor:
    """`activation(gates) · ups`, all `[rows, width]`."""
    out, grid = pieces(gpu, len(gates), gates, 2 * PIECE)
    sizes = gates.stride(0), ups.stride(0), gates.shape[1]
    gpu.launch(gate, grid, gates, ups, out, *sizes, Epilogue(activation), 2 * PIECE)
    return out


@triton.jit
def gate(
    gates, ups, out, gate_stride, up_stride, width,
    EPILOGUE: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    first = tl.load(gates + row * gate_stride + i, i < width, 0.0).to(tl.float32)
    if ups is None:
        second = tl.full(first.shape, 1.0, tl.float32)
    else:
        second = tl.load(ups + row * up_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, epilogue.activate(first, second, EPILOGUE), i < width)


@triton.jit
def multiply(
    gates, x, out, gate_stride, x_stride, width,
    SIGMOID: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    factors = tl.load(gates + row * gate_stride + i, i < width, 0.0).to(tl.float32)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    if SIGMOID:
        factors = tl.sigmoid(factors)
    tl.store(out + row * width + i, factors * values, i < width)


@triton.jit
def relu2(x, out, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, epilogue.relu2(values), i < width)


@triton.jit
def gelu(x, out, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, values * (1 + tl.erf(values * 0.5**0.5)) / 2, i < width)


@triton.jit
def clamp(x, out, low, high, x_stride, width, BLOCK: tl.constexpr, SM: tl.constexpr):
    pdl.follow(SM)
    row, i = piece(width, BLOCK)
    values = tl.load(x + row * x_stride + i, i < width, 0.0).to(tl.float32)
    tl.store(out + row * width + i, tl.minimum(tl.maximum(values, low), high), i < width)
