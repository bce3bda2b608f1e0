"""Gemma 3: SigLIP on the whole image, stretched to a square, then average pooling."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import msgspec
import numpy as np

from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Count, Size
from whimbrel.models.vision.config import Resample, Spell, Tiles
from whimbrel.models.vision.siglip import SiglipVision
from whimbrel.models.vision.tower import Tower, find_module, pool_cells
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Dense

if TYPE_CHECKING:
    from PIL.Image import Image

_TOWERS = [f"{top}vision_tower{end}" for top in ("", "model.") for end in (".vision_model", "")]


class Sides(msgspec.Struct, frozen=True):
    height: Size
    width: Size


class Gemma3Vision(SiglipVision, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        f"{name}_token_index": f"{name}_token_id" for name in ("image", "boi", "eoi")
    }
    top_keys: ClassVar[tuple[str, ...]] = ("mm_tokens_per_image", *aliases, *aliases.values())

    image_token_id: Count = 262_144
    boi_token_id: Count = 255_999
    eoi_token_id: Count = 256_000
    mm_tokens_per_image: Size = 256

    resample: Resample = 2
    size: Sides = Sides(224, 224)
    do_pan_and_scan: Literal[False] = False

    @property
    def sizes_agree(self) -> bool:
        return self.size == Sides(self.image_size, self.image_size)

    @property
    def merge(self) -> int:
        return self.side // math.isqrt(self.mm_tokens_per_image)

    def placeholder(self, spell: Spell) -> str:
        return spell(self.boi_token_id)

    def tiles(self, image: "Image", spell: Spell) -> Tiles:
        tokens, used = spell(self.image_token_id) * self.most_tokens, self.side * self.patch_size
        square = image.resize((self.image_size, self.image_size), self.resample)
        text = f"\n\n{spell(self.boi_token_id)}{tokens}{spell(self.eoi_token_id)}\n\n"
        return Tiles([square.crop((0, 0, used, used))], text)

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        ops, hidden = scope.ops, self.hidden_size
        tower = find_module(scope, _TOWERS, "embeddings.position_embedding")
        projector = scope / f"{tower.name.partition('vision_tower')[0]}multi_modal_projector"
        norm = (projector / "mm_soft_emb_norm").norm(hidden, NormKind(self.layer_norm_eps, 1.0))
        stored = (projector / "mm_input_projection_weight").array(hidden, text_hidden)
        weight = ops.linear.pack([Dense(np.ascontiguousarray(stored.T))])

        def connector(x: Tensor) -> Tensor:
            pooled = ops.tensor.join([pool_cells(ops, x, self.merge)])  # in the activations' type
            return ops.linear.linear(ops.norm.rms_norm(pooled, norm), weight)

        return self.build_siglip(tower, connector)
