"""Qwen2.5-VL's tower: Qwen's own blocks, most of which attend within windows."""

from typing import Literal

from whimbrel.distributed.ranks import Place
from whimbrel.layers.linear import MlpShape, MlpShard
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Count, LayerCount, Size
from whimbrel.models.vision.qwen import QwenVision
from whimbrel.models.vision.tower import (
    Merger,
    Tower,
    VisionLayer,
    gelu_mlp,
    join_cells,
    patch_projection,
)

_NORM = NormKind(1e-6)


class Qwen25Vision(QwenVision, frozen=True, kw_only=True):
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    num_hidden_layers: LayerCount = 32
    hidden_act: Literal["silu"] = "silu"
    patch_size: Size = 14
    window_size: Size = 112  # pixels
    fullatt_block_indexes: frozenset[int] = frozenset((7, 15, 23, 31))
    mrope_section: tuple[Count, Count, Count] | None = (16, 24, 24)

    def __post_init__(self) -> None:
        if self.window_size < self.cell_pixels:
            raise ValueError("window_size is less than a merged patch")

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        ops, visual, depth = scope.ops, self.module(scope), self.num_hidden_layers
        frames, joined = self.temporal_patch_size, self.merge**2 * self.hidden_size
        project = patch_projection(visual / "patch_embed.proj", self, frames, bias=False)
        norm, sizes = (visual / "merger.ln_q").norm(self.hidden_size, _NORM), (joined, joined)
        linears = visual / "merger.mlp.0", visual / "merger.mlp.2"
        mlp = gelu_mlp(*linears, (*sizes, text_hidden), tanh=False)
        merger = Merger(
            depth - 1, lambda x: mlp(join_cells(ops, ops.norm.rms_norm(x, norm), self.merge))
        )
        return self.tower(
            scope,
            [merger],
            embed=lambda patches: project(patches.values),
            layers=[self._layer(visual / "blocks" / index, index) for index in range(depth)],
            window=self.window_size // self.cell_pixels,
        )

    def _layer(self, block: Scope, index: int) -> VisionLayer:
        shape = MlpShape(hidden=self.hidden_size, inner=self.intermediate_size, bias=True)
        layer = self.block(block, _NORM, MlpShard(block / "mlp", shape, Place(0, 1)))
        return layer._replace(windowed=index not in self.fullatt_block_indexes)
