"""Linear layers, and the MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from whimbrel.core.errors import SettingsError
from whimbrel.core.progress import note_progress
from whimbrel.core.settings import Quantization
from whimbrel.distributed.ranks import Place, Rows
from whimbrel.layers.scope import Scope
from whimbrel.ops.activation import RELU2, SILU, Activation, MlpActivation
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.weights import Weight, take_rows


def can_fuse(parts: Sequence[Weight]) -> bool:
    """Whether the weights are in one format, and so can be packed as one matrix."""
    return len({part.kind for part in parts}) == 1


def split_gate_up(fused: Weight, outputs: slice | Array) -> list[Weight]:
    """Split `[2 · inner, hidden]` into gate and up, and keep the rows `outputs` of each."""
    inner = fused.shape[0] // 2
    halves = take_rows(fused, slice(inner)), take_rows(fused, slice(inner, None))
    return [take_rows(half, outputs) for half in halves]


class Gemm:
    """Weights of one format as one packed matrix, with the adapters that rows may add to it."""

    def __init__(
        self,
        scope: Scope,
        parts: Sequence[Weight],
        quantization: Quantization | None,
        *,
        gated: bool = False,
    ) -> None:
        ops = self._ops = scope.ops
        self._lora = scope.adapters.add_site(ops, [p.source for p in parts], parts[0].shape[1])
        # An adapter is added before the activation, which then cannot be fused.
        gated = gated and not self._lora
        self._weight = ops.linear.pack(parts, gated=gated, quantization=quantization)

    def __call__(self, x: Tensor) -> Tensor:
        """`[tokens, columns]` → `[tokens, rows]`."""
        return self._adapted(x, self._ops.linear.linear(x, self._weight))

    def logits(self, x: Tensor) -> Tensor:
        """The same in float32, for a router."""
        return self._adapted(x, self._ops.linear.logits(x, self._weight))

    def gate(self, x: Tensor, activation: Activation) -> Tensor:
        """Project to a `gated` pair, and activate: `[tokens, columns]` → `[tokens, rows / 2]`."""
        ops, lora = self._ops, self._lora
        if lora is None:
            return ops.linear.gated_linear(x, self._weight, activation)
        out, inner = ops.linear.linear(x, self._weight), lora.stack.widths[0]
        if lora.slots is None:
            return ops.activation.gate(out[:, :inner], out[:, inner:], activation)
        return ops.lora.add_and_gate(x, lora.stack, lora.slots, out, activation)

    def _adapted(self, x: Tensor, out: Tensor) -> Tensor:
        if (lora := self._lora) and lora.slots is not None:
            self._ops.lora.add(x, lora.stack, lora.slots, out)
        return out


class Linear(Gemm):
    """A linear layer, `[tokens, columns]` → `[tokens, rows]`, or only the rows in `outputs`."""

    def __init__(
        self,
        scope: Scope,
        rows: int,
        columns: int,
        *,
        bias: bool = False,
        outputs: slice | None = None,
    ) -> None:
        weight = scope.matrix(rows, columns, bias=bias, outputs=outputs)
        super().__init__(scope, [weight], scope.quantization)


class OutputProjection:
    """A row-parallel linear layer: `[tokens, span]` on each rank → `[tokens, rows]` on all."""

    def __init__(
        self, scope: Scope, rows: int, columns: int, span: slice, *, bias: bool = False
    ) -> None:
        self._group, self._shape = scope.ranks.replica, (rows, columns)
        weight, inputs = scope.columns(rows, columns, span, bias=bias)
        # With GPTQ's `desc_act`, every group reads from all ranks, so outputs are shared instead.
        self._by_outputs = not isinstance(inputs, slice)
        if self._by_outputs:
            if self._group.place.span(columns) != span:
                raise SettingsError(f"the inputs of {scope.name} are reordered: lower tp")
            weight = scope.matrix(rows, columns, bias=bias, outputs=self._group.place.span(rows))
        self._gemm = Gemm(scope, [weight], scope.quantization)

    def __call__(self, x: Tensor) -> Tensor:
        group, (rows, columns) = self._group, self._shape
        if self._by_outputs:
            return group.join(self._gemm(group.join(x, columns)), rows)
        return group.sum(self._gemm(x))


class Projections:
    """Several linear layers on one input. Neighbours in one format are fused into one GEMM.

    `unquantized` are more parts, which `--quantization` spares.
    """

    def __init__(
        self, scope: Scope, parts: Sequence[Weight], unquantized: Sequence[Weight] = ()
    ) -> None:
        self._gemms = []
        schemes = [(part, scope.quantization) for part in parts] + [(p, None) for p in unquantized]
        for (_, scheme), run in groupby(schemes, lambda each: (each[0].kind, each[1])):
            fused = [part for part, _ in run]
            spans = list(pairwise(accumulate((part.shape[0] for part in fused), initial=0)))
            self._gemms.append((Gemm(scope, fused, scheme), spans))

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Project `[tokens, columns]` → one `[tokens, rows]` for each part."""
        note_progress()  # here, since the layers of every family come this way
        outputs = [(gemm(x), spans) for gemm, spans in self._gemms]
        return [output[:, start:end] for output, spans in outputs for start, end in spans]


@dataclass(frozen=True, kw_only=True)
class MlpShape:
    """The sizes and options of an MLP: `down(activation(gate(x)) · up(x))`, or with no gate."""

    hidden: int
    inner: int  # the intermediate size
    activation: MlpActivation = SILU
    bias: bool = False
    name: str = "mlp"  # of its module in a layer

    def build(self, layer: Scope) -> "Mlp":
        return Mlp(layer / self.name, self)


class MlpShard:
    """One rank's shard of an MLP. The outputs of all shards sum to the MLP's."""

    def __init__(self, scope: Scope, shape: MlpShape, place: Place) -> None:
        self._ops, self._activation = scope.ops, shape.activation
        hidden, inner, bias = shape.hidden, shape.inner, shape.bias
        first = scope.find("gate_proj", "input_linear", "gate_up_proj")
        last = scope.find("down_proj", "output_linear")
        down, own = last.columns(hidden, inner, scope.inner_span(inner, place), bias=bias)
        if shape.activation == RELU2:
            parts = [(scope / "up_proj").matrix(inner, hidden, bias=bias, outputs=own)]
        elif first.name.endswith(("input_linear", "gate_up_proj")):
            parts = split_gate_up(first.matrix(2 * inner, hidden, bias=bias), own)
        else:
            both = first, scope / "up_proj"
            parts = [part.matrix(inner, hidden, bias=bias, outputs=own) for part in both]
        self._unfused = None if can_fuse(parts) else Projections(scope, parts)
        if self._unfused is None:
            self._gate_up = Gemm(scope, parts, scope.quantization, gated=shape.activation != RELU2)
        self._down = Gemm(scope, [down], scope.quantization)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activate(x))

    def _activate(self, x: Tensor) -> Tensor:
        ops, activation = self._ops, self._activation
        if activation == RELU2:
            return ops.activation.relu2(self._gate_up(x))
        if self._unfused is None:
            return self._gate_up.gate(x, activation)
        gate, up = self._unfused(x)
        return ops.activation.gate(gate, up, activation)


class Mlp:
    """An MLP, `[tokens, hidden]` → the same, sharded over ranks by its intermediate size."""

    def __init__(self, scope: Scope, shape: MlpShape) -> None:
        self._transport = scope.ranks.mlp
        self._shard = MlpShard(scope, shape, self._transport.place)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._transport(Rows(x), batch, lambda rows, _: self._shard(rows.x))
