"""Quantises one layer: chooses AWQ scales, folds them into the modules before, and rounds."""

from collections.abc import Iterator

import numpy as np

from whimbrel.checkpoint.formats.awq import to_awq
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.quantize.observer import FusedLinear, ObservedLayer
from whimbrel.quantize.rounding import Sensitivity, round_matrix
from whimbrel.quantize.scaling import choose_scales


def quantize_layer(layer: ObservedLayer, group_size: int) -> Iterator[tuple[str, Array]]:
    """Yield a calibrated layer's output tensors by name. Those left in float are float32."""
    shape = layer.attention
    qkv, output = layer.find("self_attn.q_proj"), layer.find("self_attn.o_proj")
    values = np.arange(shape.kv_heads * shape.head_dim).reshape(shape.kv_heads, shape.head_dim)
    read_values = values.repeat(shape.heads // shape.kv_heads, axis=0).ravel()

    # A linear's rows take the scales of what follows it, so those that follow come first.
    yield from _after_linear(qkv, output, group_size, read_values)
    yield from _after_norm(layer, "input_layernorm", [qkv], group_size)
    gated = {linear.parent: linear for linear in layer.mlp_inputs if linear.is_gated}
    for down in layer.linears:
        if down.parent in gated and not down.is_gated:
            sources = np.arange(down.values.shape[1])
            yield from _after_linear(gated[down.parent], down, group_size, sources)
    yield from _after_norm(layer, "post_attention_layernorm", layer.mlp_inputs, group_size)
    yield from layer.vectors.items()


def _after_linear(
    before: FusedLinear, linear: FusedLinear, group_size: int, sources: Array
) -> Iterator[tuple[str, Array]]:
    """Scale and round `linear`, folding the inverse scales into the rows of `before`.

    Input k of `linear` is proportional to row `sources[k]` of `before`'s last part: v, or up.
    """
    sensitivity = _sensitivity(linear)
    scales = choose_scales([linear.values], sensitivity.weights, group_size, sources)
    by_row = np.ones(len(before.values), np.float32)
    by_row[len(by_row) - before.parts[-1].shape[0] + sources] = scales
    before.values[:] /= by_row[:, None]
    before.bias[:] /= by_row
    yield from _tensors(linear, scales, sensitivity.scaled(scales), group_size)


def _after_norm(
    layer: ObservedLayer, norm: str, linears: list[FusedLinear], group_size: int
) -> Iterator[tuple[str, Array]]:
    """Scale and round the linears that read `norm`, folding the inverse scales into its weight."""
    sensitivity = _sensitivity(linears[0])
    matrices = [linear.values for linear in linears if not linear.is_router]
    scales = choose_scales(matrices, sensitivity.weights, group_size)
    layer.vectors[f"{layer.name}.{norm}.weight"] /= scales
    sensitivity = sensitivity.scaled(scales)
    for linear in linears:
        yield from _tensors(linear, scales, sensitivity, group_size)


def _sensitivity(linear: FusedLinear) -> Sensitivity:
    hessian, linear.hessian = linear.hessian, None  # it is large, and needed only here
    assert hessian is not None
    if not hessian.tokens:  # an expert that no token chose
        return Sensitivity.of(np.eye(linear.values.shape[1], dtype=np.float32), 0)
    if not np.isfinite(hessian.total).all():
        raise CheckpointError(f"the input of {linear.name} is not finite on the calibration text")
    return Sensitivity.of(hessian.total, hessian.tokens)


def _tensors(
    linear: FusedLinear, scales: Array, sensitivity: Sensitivity, group_size: int
) -> Iterator[tuple[str, Array]]:
    values = linear.values * scales
    if linear.is_router:
        yield f"{linear.name}.weight", values
        return
    rounded = round_matrix(values, sensitivity, group_size)
    biased = {part.name for part in linear.parts if part.bias is not None}
    for module, rows in linear.spans().items():
        for part, tensor in to_awq(*(array[rows] for array in rounded)).items():
            yield f"{module}.{part}", tensor
        if module in biased:
            yield f"{module}.bias", linear.bias[rows]
