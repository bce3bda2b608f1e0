"""SmolVLM and Idefics3: SigLIP on square tiles of an image, and on one more tile of the whole."""

from itertools import product
from typing import TYPE_CHECKING, ClassVar

import msgspec

from whimbrel.layers.linear import Linear
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, Size
from whimbrel.models.vision.config import Resample, Spell, Tiles
from whimbrel.models.vision.siglip import SiglipVision
from whimbrel.models.vision.tower import Tower, join_cells

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096  # pixels, whatever `size` says
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class SmolVlmVision(SiglipVision, frozen=True, kw_only=True):
    top_keys: ClassVar[tuple[str, ...]] = ("image_token_id", "scale_factor")
    adjustable: ClassVar[tuple[str, ...]] = ("size", "do_image_splitting")

    image_token_id: Count = 128_257
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32
    scale_factor: Size = 2

    resample: Resample = 1
    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)
    do_image_splitting: bool = True

    @property
    def sizes_agree(self) -> bool:
        return self.max_image_size.longest_edge // self.patch_size == self.side

    @property
    def merge(self) -> int:
        return self.scale_factor

    def tiles(self, image: "Image", spell: Spell) -> Tiles:
        edge, used = self.max_image_size.longest_edge, self.side * self.patch_size
        tokens = spell(self.image_token_id) * self.most_tokens
        image = image.resize(_fitted(*image.size, self.size.longest_edge), self.resample)
        parts, text = [], ""
        if self.do_image_splitting:
            image = image.resize(_whole_tiles(*image.size, edge), self.resample)
            rows, columns = image.height // edge, image.width // edge
            for row, column in product(range(rows), range(columns)) if rows * columns > 1 else ():
                left, top = column * edge, row * edge
                parts.append(image.crop((left, top, left + used, top + used)))
                text += f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tokens}"
                text += "\n" * (column == columns - 1)
        whole = image.resize((edge, edge), self.resample).crop((0, 0, used, used))
        text += "\n" * bool(parts) + f"{_BORDER}{_WHOLE}{tokens}{_BORDER}"
        return Tiles([*parts, whole], text)

    def build(self, scope: Scope, text_hidden: int) -> Tower:
        inputs = self.merge**2 * self.hidden_size
        project = Linear(scope / "model.connector.modality_projection.proj", text_hidden, inputs)
        return self.build_siglip(
            scope / "model.vision_model", lambda x: project(join_cells(scope.ops, x, self.merge))
        )


def _fitted(width: int, height: int, longest: int) -> tuple[int, int]:
    """Scale a size up or down to a `longest` side, and make the other side even."""
    short = _short_side(width, height, longest)
    short = max(short + short % 2, 1)
    width, height = (longest, short) if width >= height else (short, longest)
    if longest <= _LONGEST_EDGE:
        return width, height
    short = max(_short_side(width, height, _LONGEST_EDGE), 1)
    return (_LONGEST_EDGE, short) if width >= height else (short, _LONGEST_EDGE)


def _whole_tiles(width: int, height: int, edge: int) -> tuple[int, int]:
    """Enlarge a size to multiples of `edge`, the longer side first."""
    longest = -(-max(width, height) // edge) * edge
    short = -(-max(_short_side(width, height, longest), 1) // edge) * edge
    return (longest, short) if width >= height else (short, longest)


def _short_side(width: int, height: int, longest: int) -> int:
    # In floats and in this order, since a side one pixel off would change every value.
    ratio = width / height
    return int(longest / ratio if width >= height else longest * ratio)
