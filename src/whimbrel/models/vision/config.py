"""What a family says about its images: how they are resized, written in a prompt and encoded."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Self

import msgspec
import numpy as np

from whimbrel.checkpoint.base import Json
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.rope import Positive
from whimbrel.layers.scope import Scope
from whimbrel.models.base import Count, LayerCount, Size
from whimbrel.ops.tensor import Array

if TYPE_CHECKING:
    from PIL.Image import Image

    from whimbrel.models.vision.tower import Tower

Spell = Callable[[int], str]
"""A function that gives the text of a token id."""

Resample = Literal[0, 1, 2, 3, 4, 5]
"""Pillow's filters, by number."""


class AxialRope(msgspec.Struct, frozen=True):
    """A tower's `rope_parameters`. Older files call the type `default`."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Positive | None = None


class Tiles(NamedTuple):
    """One image, as the parts that a tower encodes separately, and its text in a prompt."""

    images: list["Image"]  # each side is a multiple of `VisionConfig.cell_pixels`
    text: str  # which has one image token for each cell of each tile, in order


class VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of a family's `vision_config` and image processor, with transformers' defaults.

    A tower reads square patches of pixels, and merges each square *cell* of them into one token.
    """

    top_keys: ClassVar[tuple[str, ...]] = ("image_token_id",)  # read from config.json's top level
    aliases: ClassVar[dict[str, str]] = {}  # keys that stand for a field
    adjustable: ClassVar[tuple[str, ...]] = ()  # by `mm_processor_kwargs`
    mrope_interleaved: ClassVar[bool] = False

    image_token_id: Count
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    patch_size: Size

    do_resize: Literal[True] = True
    resample: Resample
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)

    mrope_section: tuple[Count, Count, Count] | None = None  # of the text model, if it has M-RoPE
    stand_in_token: Count | None = None  # that the text model sees in place of an image token

    @classmethod
    def read(cls, config: Json, processor: Json) -> Self:
        """Parse config.json and the image processor's settings. A null counts as absent."""
        top = {key: config.get(key) for key in cls.top_keys}
        sources = config["vision_config"], processor, top, cls.derive(config)
        given = {
            cls.aliases.get(key, key): value
            for source in sources
            for key, value in source.items()
            if value is not None
        }
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"its vision config is not supported: {error}") from error

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Find the fields that come from elsewhere in config.json."""
        return {}

    @property
    def merge(self) -> int:
        """The patches along each side of a cell."""
        raise NotImplementedError

    @property
    def cell_pixels(self) -> int:
        return self.merge * self.patch_size

    @property
    def most_tokens(self) -> int:
        """The tokens of the largest tile."""
        raise NotImplementedError

    @property
    def sizes_agree(self) -> bool:
        """Whether the image processor makes tiles of the size that the tower takes."""
        return True

    @property
    def outputs(self) -> int:
        """The vectors that each token gets: its embedding, and any that later layers add."""
        return 1

    def placeholder(self, spell: Spell) -> str:
        """The token in a prompt that `Tiles.text` replaces."""
        return spell(self.image_token_id)

    def markup(self, spell: Spell) -> str:
        """All that the family's chat template writes for an image."""
        return self.placeholder(spell)

    def refusal(self, width: int, height: int) -> str:
        """Why an image of this size cannot be read, if it cannot."""
        return ""

    def tiles(self, image: "Image", spell: Spell) -> Tiles:
        """Resize and cut an RGB image."""
        raise NotImplementedError

    def normalize(self, pixels: Array) -> Array:
        """Convert uint8 `[..., 3]` to the float32 values that the tower takes."""
        values: Array = pixels * (self.rescale_factor if self.do_rescale else 1.0)
        if self.do_normalize:
            values = (values - self.image_mean) / self.image_std
        return values.astype(np.float32)

    def build(self, scope: Scope, text_hidden: int) -> "Tower":
        """Load the tower, for a text model whose embeddings have `text_hidden` values."""
        raise NotImplementedError
