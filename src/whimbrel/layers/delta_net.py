"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

import numpy as np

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
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.weights import Weight, take_rows


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape(RecurrentShape):
    """The sizes and options of one Gated DeltaNet layer."""

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    eps: float  # of the output's norm
    interleaved: bool = False  # whether the projections are fused, and stored by key head

    def check(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")

    def build(self, layer: Scope, input_norm: Norm) -> "DeltaNet":
        return DeltaNet(layer / "linear_attn", self)

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of q, k and v for one key head."""
        return self.key_dim, self.key_dim, self.group * self.value_dim

    def channels(self, own: slice) -> slice | Array:
        """List the channels of `[q | k | v]` that belong to the key heads `own`."""
        return shard_rows((self.key_heads * width, widen(own, width)) for width in self.widths)


class DeltaNet:
    """A Gated DeltaNet mixer, sharded over ranks by key head."""

    def __init__(self, scope: Scope, shape: DeltaNetShape) -> None:
        self._ops, self._shape = scope.ops, shape
        keys = scope.ranks.replica.place.heads(shape.key_heads, "linear attention key heads")
        values = widen(keys, shape.group)
        self._key_heads, heads = keys.stop - keys.start, values.stop - values.start
        read = _read_interleaved if shape.interleaved else _read_separate
        qkv, z, beta, dt = read(scope, shape, keys)
        # `--quantization` spares two that are tiny, and whose errors would build up in the state.
        self._input = Projections(scope, [qkv, z], unquantized=[beta, dt])
        channels = shape.key_heads * sum(shape.widths)
        self._conv = CausalConv(
            scope / "conv1d", channels, shape.taps, shape.channels(keys), bias=False, silu=True
        )
        self._decay = load_decay(scope, shape.value_heads, values)
        self._state = declare_state(scope, heads, shape.value_dim, shape.key_dim)
        gain = (scope / "norm.weight").array(shape.value_dim)
        self._norm = Norm(scope.ops.upload(np.tile(gain, (heads, 1))), shape.eps)
        inner, own = shape.value_heads * shape.value_dim, widen(values, shape.value_dim)
        self._output = OutputProjection(scope / "out_proj", shape.hidden, inner, own)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Mix the tokens into their requests' states: `[tokens, hidden]` → the same."""
        ops, (qkv, z, beta, dt) = self._ops, self._input(x)
        mixed = ops.view(self._recur(qkv, beta, dt, batch), z.shape)
        return self._output(ops.activation.gate(z, ops.norm.rms_norm(mixed, self._norm), SILU))

    def _recur(self, qkv: Tensor, beta: Tensor, dt: Tensor, batch: Batch) -> Tensor:
        """Run all that has state, on the projected inputs: → `[tokens, heads, value_dim]`."""
        ops, shape, state = self._ops, self._shape, self._state
        qkv, width = self._conv(qkv, batch), self._key_heads * shape.key_dim
        keys = qkv.shape[0], self._key_heads, shape.key_dim
        q, k = ops.view(qkv[:, :width], keys), ops.view(qkv[:, width : 2 * width], keys)
        v = ops.view(qkv[:, 2 * width :], (*dt.shape, shape.value_dim))
        return ops.recurrent.gated_delta_rule(
            q, k, v, dt, beta, self._decay, state.storage, state.view(batch)
        )


def _read_separate(scope: Scope, shape: DeltaNetShape, own: slice) -> list[Weight]:
    """Read Qwen3.5's projections to `[q | k | v]`, z, b and a, for the key heads `own`."""

    def read(name: str, width: int, outputs: slice | Array) -> Weight:
        rows = shape.key_heads * width
        return (scope / f"in_proj_{name}").matrix(rows, shape.hidden, outputs=outputs)

    widths = {"z": shape.widths[2], "b": shape.group, "a": shape.group}
    others = [read(name, width, widen(own, width)) for name, width in widths.items()]
    return [read("qkv", sum(shape.widths), shape.channels(own)), *others]


def _read_interleaved(scope: Scope, shape: DeltaNetShape, own: slice) -> list[Weight]:
    """Read the same from Qwen3-Next, which stores `[q, k, v, z]` and `[b, a]` for each key head."""

    def read(name: str, widths: tuple[int, ...]) -> tuple[Weight, list[Array]]:
        rows = np.arange(shape.key_heads * sum(widths))
        parts = np.hsplit(rows.reshape(shape.key_heads, -1)[own], np.cumsum(widths[:-1]))
        weight = (scope / f"in_proj_{name}").matrix(len(rows), shape.hidden)
        return weight, [part.ravel() for part in parts]

    qkvz, (*qkv, z) = read("qkvz", (*shape.widths, shape.widths[2]))
    ba, (b, a) = read("ba", (shape.group, shape.group))
    wanted = (qkvz, np.concatenate(qkv)), (qkvz, z), (ba, b), (ba, a)
    return [take_rows(weight, rows) for weight, rows in wanted]
