"""Mamba-2, the state space layer of Nemotron-H and Granite 4."""

import math
from dataclasses import dataclass

from whimbrel.distributed.ranks import widen
from whimbrel.layers.linear import OutputProjection, Projections
from whimbrel.layers.recurrent import (
    CausalConv,
    RecurrentShape,
    declare_state,
    load_decay,
    shard_rows,
)
from whimbrel.layers.scope import Scope
from whimbrel.ops.activation import SILU
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import take_rows


@dataclass(frozen=True, kw_only=True)
class MambaShape(RecurrentShape):
    """The sizes and options of one Mamba-2 layer."""

    hidden: int
    heads: int
    head_dim: int
    groups: int  # of heads, which share B and C and are normed together
    state_size: int
    taps: int  # of the convolution
    eps: float  # of the output's norm
    conv_bias: bool = True
    bias: bool = False  # of both projections
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    name: str = "mamba"  # of its module in a layer

    def check(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} groups do not divide the {self.heads} Mamba heads")
        if not self.time_step_limit[0] <= self.time_step_limit[1]:
            raise ValueError("time_step_limit is not a lower and an upper limit")

    def build(self, layer: Scope, input_norm: Norm) -> "Mamba":
        return Mamba(layer / self.name, self)

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim


class Mamba:
    """A Mamba-2 mixer, sharded over ranks by head.

    Where there are more ranks than groups, the ranks of a group each compute its B and C, and all
    exchange their outputs to norm them.
    """

    def __init__(self, scope: Scope, shape: MambaShape) -> None:
        self._ops, self._shape, self._ranks = scope.ops, shape, scope.ranks.replica
        place, inner = self._ranks.place, shape.inner
        heads = place.heads(shape.heads, "Mamba heads")
        groups = place.heads(shape.groups, "Mamba groups", copies=True)
        self._groups, self._own = groups.stop - groups.start, widen(heads, shape.head_dim)
        b_or_c = shape.groups * shape.state_size, widen(groups, shape.state_size)
        channels, own = inner + 2 * b_or_c[0], shard_rows([(inner, self._own), b_or_c, b_or_c])

        rows = inner + channels + shape.heads  # z, then [x | B | C], then dt
        fused = (scope / "in_proj").matrix(rows, shape.hidden, bias=shape.bias)
        xbc = take_rows(take_rows(fused, slice(inner, inner + channels)), own)
        dt = take_rows(take_rows(fused, slice(inner + channels, None)), heads)
        # `--quantization` spares dt: it is tiny, and its errors would build up in the state.
        self._input = Projections(scope, [take_rows(fused, self._own), xbc], unquantized=[dt])
        self._conv = CausalConv(
            scope / "conv1d", channels, shape.taps, own, bias=shape.conv_bias, silu=True
        )
        self._decay = load_decay(scope, shape.heads, heads, shape.time_step_limit)
        self._skip = scope.ops.upload((scope / "D").array(shape.heads)[heads])
        self._state = declare_state(scope, dt.shape[0], shape.head_dim, shape.state_size)

        self._splits_groups = place.size > shape.groups
        gain = (scope / "norm.weight").array(inner).reshape(shape.groups, -1)
        self._norm = Norm(
            scope.ops.upload(gain if self._splits_groups else gain[groups]), shape.eps
        )
        sizes = shape.hidden, inner, self._own
        self._output = OutputProjection(scope / "out_proj", *sizes, bias=shape.bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Mix the tokens into their requests' states: `[tokens, hidden]` → the same."""
        ops, (z, xbc, dt) = self._ops, self._input(x)
        gated = ops.activation.gate(z, ops.view(self._recur(xbc, dt, batch), z.shape), SILU)
        if not self._splits_groups:
            return self._output(ops.norm.rms_norm(gated, self._norm))
        whole = self._ranks.join(gated, self._shape.inner)
        return self._output(ops.norm.rms_norm(whole, self._norm)[:, self._own])

    def _recur(self, xbc: Tensor, dt: Tensor, batch: Batch) -> Tensor:
        """Run all that has state, on the projected inputs: → `[tokens, heads, head_dim]`."""
        ops, shape, state = self._ops, self._shape, self._state
        xbc, width = self._conv(xbc, batch), self._groups * shape.state_size
        by_group = xbc.shape[0], self._groups, shape.state_size
        x = ops.view(xbc[:, : -2 * width], (*dt.shape, shape.head_dim))
        b, c = ops.view(xbc[:, -2 * width : -width], by_group), ops.view(xbc[:, -width:], by_group)
        return ops.recurrent.selective_scan(
            c, b, x, dt, self._skip, self._decay, state.storage, state.view(batch)
        )
