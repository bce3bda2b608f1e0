"""The gated short convolution of LFM2."""

from dataclasses import dataclass

from whimbrel.layers.linear import OutputProjection, Projections
from whimbrel.layers.recurrent import CausalConv, RecurrentShape
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import take_rows


@dataclass(frozen=True, kw_only=True)
class ShortConvShape(RecurrentShape):
    """The sizes and options of one short convolution layer."""

    hidden: int
    taps: int
    bias: bool = False  # of the convolution, and of both projections

    def check(self) -> None:
        pass

    def build(self, layer: Scope, input_norm: Norm) -> "ShortConv":
        return ShortConv(layer / "conv", self)


class ShortConv:
    """A mixer that computes `out_proj(C · conv(B · x))`, sharded over ranks by channel."""

    def __init__(self, scope: Scope, shape: ShortConvShape) -> None:
        self._ops, hidden, bias = scope.ops, shape.hidden, shape.bias
        own = scope.ranks.replica.place.heads(hidden, "convolution channels")
        fused = (scope / "in_proj").matrix(3 * hidden, hidden, bias=bias)
        thirds = (take_rows(fused, slice(at * hidden, (at + 1) * hidden)) for at in range(3))
        self._input = Projections(scope, [take_rows(third, own) for third in thirds])
        self._conv = CausalConv(scope / "conv", hidden, shape.taps, own, bias=bias, silu=False)
        self._output = OutputProjection(scope / "out_proj", hidden, hidden, own, bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Mix each token with those just before it: `[tokens, hidden]` → the same."""
        multiply, (before, after, x) = self._ops.activation.multiply, self._input(x)
        return self._output(multiply(after, self._conv(multiply(before, x), batch)))
