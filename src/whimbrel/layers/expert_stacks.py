"""Finds a layer's experts in a checkpoint, and packs them as two stacks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from whimbrel.checkpoint.sharding import take_columns
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.linear import can_fuse, split_gate_up
from whimbrel.layers.scope import Scope
from whimbrel.ops.activation import RELU2, SILU, MlpActivation
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import GroupedInt, Mxfp4, Packed, Weight, take_rows

# What checkpoints call an expert's gate, up and down, or the two stacks that hold all experts.
_SEPARATE: list[tuple[str, ...]] = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
_STACKED: list[tuple[str, ...]] = [
    ("input_linear", "output_linear"),
    ("experts.gate_up_proj", "experts.down_proj"),
]
# The same for experts that have no gate.
_UNGATED_SEPARATE: list[tuple[str, ...]] = [("up_proj", "down_proj")]
_UNGATED_STACKED: list[tuple[str, ...]] = [("experts.up_proj", "experts.down_proj")]

Reader = Callable[[int], list[Weight]]
"""Reads one expert, by index: its gate and up projections, or its down projection."""


@dataclass(frozen=True, kw_only=True)
class StackShape:
    """The sizes of a layer's routed experts, and how a checkpoint lays out a stack of them."""

    hidden: int
    inner: int  # one expert's intermediate size
    num_experts: int
    activation: MlpActivation = SILU
    transposed: bool = False  # whether float stacks are `[experts, inputs, outputs]`
    alternating: bool = False  # whether their gate and up rows are interleaved


def load_stacks(
    scope: Scope, shape: StackShape, owned: range, span: slice
) -> tuple[Packed, Packed]:
    """Pack the gate-up and down stacks of the `owned` experts, cut to `span` of their width.

    Their shapes are `[experts, 2 · span, hidden]` and `[experts, hidden, span]`.
    """
    for index in range(shape.num_experts):
        if index not in owned:  # its own rank reads it, and checks it
            (scope / "experts" / index).skip()
    gate_up, down = _find_experts(scope, shape, span)
    gated = shape.activation != RELU2
    return _pack(scope, owned, gate_up, gated=gated), _pack(scope, owned, down, gated=False)


def _find_experts(scope: Scope, shape: StackShape, span: slice) -> tuple[Reader, Reader]:
    """Return readers of gate-up and of down, for experts that are stacked or stored one by one."""
    hidden, inner, experts = shape.hidden, shape.inner, scope / "experts"

    def stored(parent: Scope, spellings: list[tuple[str, ...]]) -> tuple[str, ...] | None:
        return next((names for names in spellings if parent.find(*names).is_stored), None)

    gated = shape.activation != RELU2
    stacks = stored(scope, _STACKED if gated else _UNGATED_STACKED)
    separate = _SEPARATE if gated else _UNGATED_SEPARATE
    *firsts, last = stacks or stored(experts / 0, separate) or separate[0]
    from_stack = partial(Scope.stacked, count=shape.num_experts, transposed=shape.transposed)

    def down(index: int) -> tuple[Weight, slice | Array]:
        if stacks:
            return take_columns(from_stack(scope / last, hidden, inner, index), span)
        return (experts / index / last).columns(hidden, inner, span)

    def gate_up(index: int) -> list[Weight]:
        own = span if span == slice(0, inner) else down(index)[1]
        if not stacks:
            return [(experts / index / name).matrix(inner, hidden, outputs=own) for name in firsts]
        if not gated:
            return [take_rows(from_stack(scope / firsts[0], inner, hidden, index), own)]
        both = from_stack(scope / firsts[0], 2 * inner, hidden, index)
        if shape.alternating and not isinstance(both, Mxfp4):  # which sorts them as it is read
            return [take_rows(take_rows(both, slice(start, None, 2)), own) for start in (0, 1)]
        return split_gate_up(both, own)

    return gate_up, lambda index: [down(index)[0]]


class _RepackError(Exception):
    """Restarts packing: an expert has zero points or an input order, and earlier ones had none."""


def _pack(scope: Scope, owned: range, read: Reader, *, gated: bool) -> Packed:
    """Stack the experts, reading one at a time, in a form that all of them can take."""
    layout = read(owned[0])[0]

    def experts() -> Iterator[list[Weight]]:
        nonlocal layout
        for index in owned:
            parts = [_with_layout_of(part, like=layout) for part in read(index)]
            for part in parts:
                if (wider := _with_layout_of(layout, like=part)) is not layout:
                    layout = wider
                    raise _RepackError
            if not can_fuse(parts) or _stack_kind(parts[0]) != _stack_kind(layout):
                which = "gate and up projections" if gated else "down or up projections"
                raise CheckpointError(
                    f"{scope.name}.experts.{index}: the {which} of a layer's experts "
                    "must all be stored in one format"
                )
            yield parts

    while True:
        try:
            return scope.ops.moe.pack_experts(
                len(owned), experts(), gated=gated, quantization=scope.quantization
            )
        except _RepackError:
            continue  # at most twice, and only if the first expert is simpler by chance


def _with_layout_of(weight: Weight, like: Weight) -> Weight:
    """Give `weight` a zero point for each group and an input order, if `like` has them."""
    if isinstance(weight, GroupedInt) and isinstance(like, GroupedInt):
        rows, columns = weight.shape
        if isinstance(weight.zeros, int) and not isinstance(like.zeros, int):
            groups = -(-columns // weight.group_size)
            weight = replace(weight, zeros=np.full((rows, groups), weight.zeros, np.uint8))
        if weight.input_order is None and like.input_order is not None:
            weight = replace(weight, input_order=np.arange(columns, dtype=np.int32))
    return weight


def _stack_kind(weight: Weight) -> object:
    """Return what the experts of one stack must share. Their input orders may differ."""
    return (replace(weight, input_order=None) if isinstance(weight, GroupedInt) else weight).kind
