"""GEMMs with AWQ weights. A result is an array or a tensor as `x` is, of its type and device."""

import numpy as np

from whimbrel.checkpoint.formats.awq import from_awq
from whimbrel.kernels.tensors import FLOATS, INTEGERS, Device, check, device_of, to_numpy, type_of
from whimbrel.ops.activation import SILU
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Packed


class AwqWeight:
    """A matrix, or a stack of experts' matrices, as `pack_awq` lays it out for its device."""

    def __init__(self, packed: Packed, shape: tuple[int, ...], device: str) -> None:
        self._packed = packed
        self.shape = shape  # (inputs, outputs), or (experts, inputs, outputs)
        self.device = device


def pack_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> AwqWeight:
    """Repack int32 `[K, N / 8]` and `[G, N / 8]` and float `[G, N]`, which can then be dropped.

    A leading axis on all three makes a stack of experts.
    """
    device, rank = device_of("qweight", qweight), 3 if np.ndim(qweight) == 3 else 2
    given = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    for name, tensor in given.items():
        kinds = FLOATS if name == "scales" else ("int32", "uint32")
        check(name, tensor, device, kinds, (*qweight.shape[: rank - 2], None, None))
    if 0 in qweight.shape:
        raise ValueError("qweight is empty")
    stacks = [tensor if rank == 3 else tensor[None] for tensor in given.values()]
    experts = ([from_awq(*map(to_numpy, parts))] for parts in zip(*stacks, strict=True))
    with Device(device, "float32") as ctx:  # which keeps the scales exact
        if rank == 3:
            packed = ctx.ops.moe.pack_experts(len(qweight), experts)
        else:
            packed = ctx.ops.linear.pack(next(experts))
    return AwqWeight(packed, (*qweight.shape[:-1], 8 * qweight.shape[-1]), device)


def int4_scaled_mm(x: Tensor, weight: AwqWeight, bias: Tensor | None = None) -> Tensor:
    """Compute `x · W + bias`: `[..., K]` → `[..., N]`.

    On a CPU, `x` is rounded to int8 group by group.
    """
    inputs, outputs = _shape("weight", weight, rank=2)
    check("x", x, weight.device, FLOATS, (*[None] * (np.ndim(x) - 1), inputs))
    if bias is not None:
        check("bias", bias, weight.device, FLOATS, (outputs,))
    with Device(weight.device, type_of(x)) as ctx:
        y = ctx.ops.linear.linear(ctx.convert(x.reshape(-1, inputs)), weight._packed)
        if bias is not None:
            y += ctx.convert(bias)
        return ctx.export(y, x, type_of(x)).reshape(*x.shape[:-1], outputs)


def fused_experts(
    x: Tensor, w13: AwqWeight, w2: AwqWeight, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """Run each row of `[M, K]` through its experts: `Σ topk_weights · w2[id](SiLU(gate) · up)`.

    `w13` gives the gate's columns, then the up's. An id of −1 adds nothing.
    """
    count, hidden, doubled = _shape("w13", w13, rank=3)
    if _shape("w2", w2, rank=3) != (count, doubled // 2, hidden) or w2.device != w13.device:
        raise ValueError(f"w2 is {w2.shape} on {w2.device}, but w13 {w13.shape} on {w13.device}")
    check("x", x, w13.device, FLOATS, (None, hidden))
    check("topk_ids", topk_ids, w13.device, INTEGERS, (len(x), None))
    check("topk_weights", topk_weights, w13.device, FLOATS, tuple(topk_ids.shape))
    if ((topk_ids < -1) | (topk_ids >= count)).any():
        raise ValueError(f"topk_ids must be from 0 to {count - 1}, or -1")
    with Device(w13.device, type_of(x)) as ctx:
        routes = ctx.convert(topk_weights, "float32"), ctx.convert(topk_ids, "int32")
        y = ctx.ops.moe.experts(ctx.convert(x), w13._packed, w2._packed, *routes, SILU)
        return ctx.export(y, x, type_of(x))


def _shape(name: str, weight: object, rank: int) -> tuple[int, ...]:
    if not isinstance(weight, AwqWeight):
        raise TypeError(f"{name} must come from pack_awq, not be {type(weight).__name__}")
    if len(weight.shape) != rank:
        raise ValueError(f"{name} must be {'a stack of experts' if rank == 3 else 'one matrix'}")
    return weight.shape
