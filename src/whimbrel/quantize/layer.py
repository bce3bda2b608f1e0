"""Quantises one watched layer: chooses scales, folds them into what comes before, and rounds."""

from collections.abc import Iterator

import numpy as np

from whimbrel.checkpoint.formats.awq import to_awq
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.quantize.observer import Product, WatchedLayer
from whimbrel.quantize.rounding import Sensitivity, round_matrix
from whimbrel.quantize.scaling import choose_scales


def quantize_layer(layer: WatchedLayer, group_size: int) -> Iterator[tuple[str, Array]]:
    """The layer's tensors by name. Those left in float are float32."""
    shape = layer.attention
    qkv, output = layer.find("self_attn.q_proj"), layer.find("self_attn.o_proj")
    values = np.arange(shape.kv_heads * shape.head_dim).reshape(shape.kv_heads, shape.head_dim)
    read_values = values.repeat(shape.heads // shape.kv_heads, axis=0).ravel()

    # A product's rows take the scales of what follows it, so those that follow come first.
    yield from _after_product(qkv, output, group_size, read_values)
    yield from _after_norm(layer, "input_layernorm", [qkv], group_size)
    gated = {product.parent: product for product in layer.mlp_inputs if product.is_gated}
    for down in layer.products:
        if down.parent in gated and not down.is_gated:
            sources = np.arange(down.values.shape[1])
            yield from _after_product(gated[down.parent], down, group_size, sources)
    yield from _after_norm(layer, "post_attention_layernorm", layer.mlp_inputs, group_size)
    yield from layer.vectors.items()


def _after_product(
    before: Product, product: Product, group_size: int, sources: Array
) -> Iterator[tuple[str, Array]]:
    """Input k of `product` is linear in row `sources[k]` of `before`'s last part: v, or up."""
    sensitivity = _sensitivity(product)
    scales = choose_scales([product.values], sensitivity.weights, group_size, sources)
    by_row = np.ones(len(before.values), np.float32)
    by_row[len(by_row) - before.parts[-1].shape[0] + sources] = scales
    before.values[:] /= by_row[:, None]
    before.bias[:] /= by_row
    yield from _tensors(product, scales, sensitivity.scaled(scales), group_size)


def _after_norm(
    layer: WatchedLayer, norm: str, products: list[Product], group_size: int
) -> Iterator[tuple[str, Array]]:
    sensitivity = _sensitivity(products[0])
    matrices = [product.values for product in products if not product.is_router]
    scales = choose_scales(matrices, sensitivity.weights, group_size)
    layer.vectors[f"{layer.name}.{norm}.weight"] /= scales
    sensitivity = sensitivity.scaled(scales)
    for product in products:
        yield from _tensors(product, scales, sensitivity, group_size)


def _sensitivity(product: Product) -> Sensitivity:
    moment, product.moment = product.moment, None  # it is large, and needed only here
    assert moment is not None
    if not moment.tokens:  # an expert that no token chose
        return Sensitivity.of(np.eye(product.values.shape[1], dtype=np.float32), 0)
    if not np.isfinite(moment.total).all():
        raise CheckpointError(f"the input of {product.name} is not finite on the calibration text")
    return Sensitivity.of(moment.total, moment.tokens)


def _tensors(
    product: Product, scales: Array, sensitivity: Sensitivity, group_size: int
) -> Iterator[tuple[str, Array]]:
    values = product.values * scales
    if product.is_router:
        yield f"{product.name}.weight", values
        return
    rounded = round_matrix(values, sensitivity, group_size)
    biased = {part.name for part in product.parts if part.bias is not None}
    for module, rows in product.spans().items():
        for part, tensor in to_awq(*(array[rows] for array in rounded)).items():
            yield f"{module}.{part}", tensor
        if module in biased:
            yield f"{module}.bias", product.bias[rows]
