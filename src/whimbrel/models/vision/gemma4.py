"""Gemma 4: an image keeps its shape at a fixed number of patches, under Gemma's own blocks."""

import math
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Count, LayerCount, Size
from whimbrel.models.vision.config import AxialRope, Resample, Spell, Tiles, VisionConfig
from whimbrel.models.vision.tower import (
    Merger,
    Patches,
    Rowwise,
    Tower,
    VisionLayer,
    pool_cells,
    position_table,
)
from whimbrel.ops.activation import GELU_TANH
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Array, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma4Vision(VisionConfig, frozen=True, kw_only=True):
    top_keys: ClassVar[tuple[str, ...]] = ("image_token_id", "boi_token_id", "eoi_token_id")
    adjustable: ClassVar[tuple[str, ...]] = ("max_soft_tokens",)

    image_token_id: Count = 258_880
    boi_token_id: Count = 255_999
    eoi_token_id: Count = 258_882
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_parameters: AxialRope = AxialRope()
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    resample: Resample = 3
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    @classmethod
    def derive(cls, config: Json) -> Json:
        return {"stand_in_token": text_config(config).get("pad_token_id") or 0}

    @property
    def merge(self) -> int:
        return self.pooling_kernel_size

    @property
    def most_tokens(self) -> int:
        return self.max_soft_tokens

    def tiles(self, image: "Image", spell: Spell) -> Tiles:
        (width, height), cell = image.size, self.cell_pixels
        factor = math.sqrt(self.max_soft_tokens * cell**2 / (height * width))
        columns, rows = (math.floor(factor * side / cell) for side in image.size)
        if not rows:
            rows, columns = 1, min(width // height, self.max_soft_tokens)
        elif not columns:
            rows, columns = min(height // width, self.max_soft_tokens), 1
        tokens = spell(self.image_token_id) * (rows * columns)
        text = spell(self.boi_token_id) + tokens + spell(self.eoi_token_id)
        return Tiles([image.resize((columns * cell, rows * cell), self.resample)], text)

    def normalize(self, pixels: Array) -> Array:
        centered: Array = 2 * (super().normalize(pixels) - 0.5)
        return centered

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        ops, hidden, tower = scope.ops, self.hidden_size, scope / "model.vision_tower"
        embedder, depth = tower / "patch_embedder", self.num_hidden_layers
        project = ops.linear.pack(
            [(embedder / "input_proj").matrix(hidden, 3 * self.patch_size**2)]
        )
        shape = 2, self.position_embedding_size, hidden
        tables = (embedder / "position_embedding_table").array(*shape)
        by_column, by_row = (position_table(ops, table) for table in tables)

        def embed(patches: Patches) -> Tensor:
            x = ops.linear.linear(patches.values, project)
            ops.tensor.add(by_column(patches.places[:, 1]), x)
            ops.tensor.add(by_row(patches.places[:, 0]), x)
            return x

        return Tower(
            ops=ops,
            config=self,
            embed=embed,
            layers=[self._layer(tower / "encoder.layers" / index) for index in range(depth)],
            mergers=[Merger(depth - 1, self._connector(scope, text_hidden))],
            heads=(self.num_attention_heads, self.num_key_value_heads),
            head_dim=self.head_dim,
            rope_theta=self.rope_parameters.rope_theta or 100.0,
        )

    def _connector(self, scope: Scope, text_hidden: int) -> Rowwise:
        ops, hidden = scope.ops, self.hidden_size
        norm = scope.norm(hidden, NormKind(self.rms_norm_eps, learned=False))
        project = Linear(scope / "model.embed_vision.embedding_projection", text_hidden, hidden)
        names = ("std_bias", "std_scale") if self.standardize else ()
        standard = [(scope / "model.vision_tower" / name).array(hidden) for name in names]
        for values in standard:
            scope.journal.constant(values.tolist(), partial(values.__setitem__, ...))

        def connect(x: Tensor) -> Tensor:
            x = pool_cells(ops, x, self.merge, gain=hidden**0.5)
            if standard:
                bias, scale = (np.broadcast_to(row, x.shape) for row in standard)
                ops.tensor.add(ops.upload(-bias), x)
                x = ops.activation.multiply(ops.upload(scale.copy()), x)
            return project(ops.norm.rms_norm(ops.tensor.join([x]), norm))

        return connect

    def _layer(self, layer: Scope) -> VisionLayer:
        ops, hidden, inner, dim = layer.ops, self.hidden_size, self.intermediate_size, self.head_dim
        attention, kind = layer / "self_attn", NormKind(self.rms_norm_eps)
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        # A head's first half rotates within itself by the column, and its second by the row.
        order = np.arange(dim).reshape(4, -1)[[2, 0, 3, 1]].ravel()
        q, k = (
            self._linear(attention / name, count * dim, hidden, order)
            for name, count in (("q_proj", heads), ("k_proj", kv_heads))
        )
        v = self._linear(attention / "v_proj", kv_heads * dim, hidden)
        output = self._linear(attention / "o_proj", hidden, heads * dim)
        gains = ((attention / f"{name}_norm.weight").array(dim)[order] for name in "qk")
        value_norm = Norm(ops.upload(np.ones((kv_heads, dim), np.float32)), kind.eps)
        gate, up = (self._linear(layer / f"mlp.{it}_proj", inner, hidden) for it in ("gate", "up"))
        down = self._linear(layer / "mlp.down_proj", hidden, inner)
        before_attention, after_attention, before_mlp, after_mlp = (
            (layer / f"{name}_layernorm").norm(hidden, kind)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        norm = ops.norm.rms_norm
        return VisionLayer(
            before_attention,
            lambda x: (q(x), k(x), norm(v(x), value_norm)),
            lambda x: norm(output(x), after_attention),
            before_mlp,
            lambda x: norm(down(ops.activation.gate(gate(x), up(x), GELU_TANH)), after_mlp),
            tuple(Norm(ops.upload(gain), kind.eps) for gain in gains),
        )

    def _linear(self, scope: Scope, rows: int, columns: int, order: Array | None = None) -> Rowwise:
        """Load a linear layer with the limits on its input and output, and `order` in each head."""
        ops = scope.ops
        outputs = (
            None if order is None else np.arange(rows).reshape(-1, len(order))[:, order].ravel()
        )
        matrix = (scope / "linear").matrix(rows, columns, outputs=outputs)
        weight = ops.linear.pack([matrix], quantization=scope.quantization)
        if not self.use_clipped_linears:
            return lambda x: ops.linear.linear(x, weight)
        before, after = (
            [float((scope / f"{side}_{end}").array()) for end in ("min", "max")]
            for side in ("input", "output")
        )
        for limits in before, after:
            scope.journal.constant(tuple(limits), partial(limits.__setitem__, slice(None)))
        clamp = ops.activation.clamp
        return lambda x: clamp(ops.linear.linear(clamp(x, *before), weight), *after)
