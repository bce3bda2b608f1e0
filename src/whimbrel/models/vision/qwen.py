"""What Qwen's towers share: an image keeps about its own size, and the text model has M-RoPE."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.layers.linear import Linear
from whimbrel.layers.rope import Positive
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Count, Size
from whimbrel.models.vision.config import AxialRope, Resample, Spell, Tiles, VisionConfig
from whimbrel.models.vision.tower import Merger, Rowwise, Tower, VisionLayer, find_module
from whimbrel.ops.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_OBLONG = 200  # the longer side over the shorter


class Areas(msgspec.Struct, frozen=True):
    """Despite their names, limits on the pixels of a resized image."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class QwenVision(VisionConfig, frozen=True, kw_only=True):
    top_keys: ClassVar[tuple[str, ...]] = (
        "image_token_id",
        "vision_start_token_id",
        "vision_end_token_id",
    )
    aliases: ClassVar[dict[str, str]] = {
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
    }
    adjustable: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels")

    image_token_id: Count = 151_655
    vision_start_token_id: Count = 151_652
    vision_end_token_id: Count = 151_653
    num_attention_heads: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    rope_parameters: AxialRope = AxialRope()

    resample: Resample = 3
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    size: Areas = Areas()
    min_pixels: Size | None = None  # this and the next override `size`
    max_pixels: Size | None = None

    @classmethod
    def derive(cls, config: Json) -> Json:
        text = text_config(config)
        rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
        return {"mrope_section": rope.get("mrope_section")}

    @property
    def merge(self) -> int:
        return self.spatial_merge_size

    @property
    def most_tokens(self) -> int:
        return max((self.max_pixels or self.size.longest_edge) // self.cell_pixels**2, 1)

    def markup(self, spell: Spell) -> str:
        ids = self.vision_start_token_id, self.image_token_id, self.vision_end_token_id
        return "".join(map(spell, ids))

    def refusal(self, width: int, height: int) -> str:
        is_oblong = max(width, height) > _MOST_OBLONG * min(width, height)
        return f"one side is more than {_MOST_OBLONG} times the other" if is_oblong else ""

    def tiles(self, image: "Image", spell: Spell) -> Tiles:
        cell, area = self.cell_pixels, image.width * image.height
        least = self.min_pixels or self.size.shortest_edge
        most = self.max_pixels or self.size.longest_edge
        columns, rows = (round(side / cell) for side in image.size)
        if rows * columns * cell**2 > most:
            shrink = math.sqrt(area / most)
            columns, rows = (max(math.floor(side / shrink / cell), 1) for side in image.size)
        elif rows * columns * cell**2 < least:
            grow = math.sqrt(least / area)
            columns, rows = (math.ceil(side * grow / cell) for side in image.size)
        resized = image.resize((columns * cell, rows * cell), self.resample)
        return Tiles([resized], spell(self.image_token_id) * (rows * columns))

    @staticmethod
    def module(scope: Scope) -> Scope:
        return find_module(scope, ("model.visual", "visual"), "blocks.0.attn.qkv")

    def block(self, block: Scope, kind: NormKind, mlp: Rowwise) -> VisionLayer:
        hidden = self.hidden_size
        fused = Linear(block / "attn.qkv", 3 * hidden, hidden, bias=True)

        def qkv(x: Tensor) -> list[Tensor]:
            both = fused(x)
            return [both[:, at : at + hidden] for at in range(0, 3 * hidden, hidden)]

        output = Linear(block / "attn.proj", hidden, hidden, bias=True)
        first, second = ((block / name).norm(hidden, kind) for name in ("norm1", "norm2"))
        return VisionLayer(first, qkv, output, second, mlp)

    def tower(self, scope: Scope, mergers: Sequence[Merger], **fields: Any) -> Tower:
        heads, head_dim = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        return Tower(
            ops=scope.ops,
            config=self,
            mergers=mergers,
            heads=(heads, heads),
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope_theta=self.rope_parameters.rope_theta or 10_000.0,
            **fields,
        )
