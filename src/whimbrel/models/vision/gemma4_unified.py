"""The Gemma 4 without encoders: each cell of pixels is projected straight to a token."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from whimbrel.core.request import MediaSpan
from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import NormKind, Scope
from whimbrel.models.base import Size
from whimbrel.models.vision.gemma4 import Gemma4Vision
from whimbrel.models.vision.tower import Patches, Tower, patch_places, position_table
from whimbrel.ops.tensor import Tensor

_LAYER_NORM = NormKind(1e-5, centered=True, biased=True)


class Embedder(Tower):
    """A tower with no layers, whose every patch is a token."""

    def encode(self, tile: MediaSpan, out: Tensor, piece_rows: int) -> Iterator[float]:
        places = patch_places(np.arange(tile.end - tile.start), tile.columns, 1)
        for at in range(0, len(places), piece_rows):
            rows = slice(at, min(at + piece_rows, len(places)))
            self.ops.tensor.put_rows(self.embed(self._patches(tile, places[rows])), out[rows])
            yield rows.stop / len(places)


class Gemma4UnifiedVision(Gemma4Vision, frozen=True, kw_only=True):
    aliases: ClassVar[dict[str, str]] = {
        "mm_embed_dim": "hidden_size",
        "mm_posemb_size": "position_embedding_size",
    }

    hidden_size: Size = 3840
    position_embedding_size: Size = 1120

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        ops, hidden, inputs = scope.ops, self.hidden_size, 3 * self.cell_pixels**2
        embedder, norm = scope / "model.vision_embedder", ops.norm.rms_norm
        dense = Linear(embedder / "patch_dense", hidden, inputs, bias=True)
        of_pixels = (embedder / "patch_ln1").norm(inputs, _LAYER_NORM)
        of_dense = (embedder / "patch_ln2").norm(hidden, _LAYER_NORM)
        of_sum = (embedder / "pos_norm").norm(hidden, _LAYER_NORM)
        tables = (embedder / "pos_embedding").array(self.position_embedding_size, 2, hidden)
        by_column, by_row = (position_table(ops, tables[:, axis].copy()) for axis in range(2))
        last = scope.norm(hidden, NormKind(self.rms_norm_eps, learned=False))
        project = Linear(scope / "model.embed_vision.embedding_projection", text_hidden, hidden)

        def embed(patches: Patches) -> Tensor:
            x = norm(dense(norm(patches.values, of_pixels)), of_dense)
            ops.tensor.add(by_column(patches.places[:, 1]), x)
            ops.tensor.add(by_row(patches.places[:, 0]), x)
            return project(norm(norm(x, of_sum), last))

        config = replace(self, patch_size=self.cell_pixels, pooling_kernel_size=1)
        return Embedder(ops=ops, config=config, embed=embed)
