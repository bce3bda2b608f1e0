"""The tower of Qwen3-VL and Qwen3.5, with a position table that is stretched over each image.

In Qwen3-VL, some blocks also feed the first layers of the text model ("deepstack").
"""

import math
from collections.abc import Callable
from itertools import product
from typing import ClassVar, Literal

import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Count, LayerCount, Size
from whimbrel.models.vision.qwen import QwenVision
from whimbrel.models.vision.tower import (
    Merger,
    Patches,
    Rowwise,
    Tower,
    VisionLayer,
    gelu_mlp,
    join_cells,
    patch_projection,
    position_table,
)
from whimbrel.ops.tensor import Tensor

_NORM = NormKind(1e-6, centered=True, biased=True)


class Qwen3Vision(QwenVision, frozen=True, kw_only=True):
    mrope_interleaved: ClassVar[bool] = True

    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_hidden_layers: LayerCount = 27
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    patch_size: Size = 16
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)
    mrope_section: tuple[Count, Count, Count] | None = (24, 20, 20)

    def __post_init__(self) -> None:
        blocks = self.deepstack_visual_indexes
        if list(blocks) != [index for index in range(self.num_hidden_layers) if index in blocks]:
            raise ValueError("deepstack_visual_indexes must name blocks in ascending order")

    @property
    def outputs(self) -> int:
        return 1 + len(self.deepstack_visual_indexes)

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        visual, depth = self.module(scope), self.num_hidden_layers
        mergers = [
            Merger(depth - 1, self._merger(visual / "merger", text_hidden, norms_cells=False))
        ]
        for index, block in enumerate(self.deepstack_visual_indexes):
            module = visual / "deepstack_merger_list" / index
            mergers.append(Merger(block, self._merger(module, text_hidden, norms_cells=True)))
        layers = [self._layer(visual / "blocks" / index) for index in range(depth)]
        return self.tower(scope, mergers, embed=self._embedding(visual), layers=layers)

    def _embedding(self, visual: Scope) -> Callable[[Patches], Tensor]:
        ops, side = visual.ops, math.isqrt(self.num_position_embeddings)
        frames = self.temporal_patch_size
        project = patch_projection(visual / "patch_embed.proj", self, frames, bias=True)
        table = (visual / "pos_embed.weight").array(self.num_position_embeddings, self.hidden_size)
        positions = position_table(ops, table)

        def embed(patches: Patches) -> Tensor:
            """Add the table's entries, interpolated bilinearly with the corners aligned."""
            x = project(patches.values)
            points = patches.places * (side - 1) / np.maximum(np.subtract(patches.grid, 1), 1)
            for step in product((0, 1), repeat=2):
                corner = np.floor(points) + step
                weights = (1 - abs(points - corner)).prod(axis=1, keepdims=True)
                entries = positions(corner.clip(max=side - 1) @ (side, 1))
                factors = ops.upload(weights.astype(np.float32))
                ops.tensor.add(ops.tensor.scale_rows(entries, factors), x)
            return x

        return embed

    def _layer(self, block: Scope) -> VisionLayer:
        linears = block / "mlp.linear_fc1", block / "mlp.linear_fc2"
        sizes = self.hidden_size, self.intermediate_size, self.hidden_size
        return self.block(block, _NORM, gelu_mlp(*linears, sizes, tanh=True))

    def _merger(self, module: Scope, text_hidden: int, *, norms_cells: bool) -> Rowwise:
        ops, joined = module.ops, self.merge**2 * self.hidden_size
        norm = (module / "norm").norm(joined if norms_cells else self.hidden_size, _NORM)
        sizes = joined, joined, text_hidden
        mlp = gelu_mlp(module / "linear_fc1", module / "linear_fc2", sizes, tanh=False)
        if norms_cells:
            return lambda x: mlp(ops.norm.rms_norm(join_cells(ops, x, self.merge), norm))
        return lambda x: mlp(join_cells(ops, ops.norm.rms_norm(x, norm), self.merge))


class Qwen35Vision(Qwen3Vision, frozen=True, kw_only=True):
    image_token_id: Count = 248_056
    vision_start_token_id: Count = 248_053
    vision_end_token_id: Count = 248_054
    mrope_section: tuple[Count, Count, Count] | None = (11, 11, 10)

    @classmethod
    def derive(cls, config: Json) -> Json:
        return super().derive(config) | {"deepstack_visual_indexes": ()}
