"""The interfaces of a family's config and of the model that it builds."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, ClassVar, Self

import msgspec

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.models.options import Options, check_options
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Array, Tensor

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Taps = Annotated[int, msgspec.Meta(ge=2, le=16)]  # of a causal convolution
LayerCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]  # reading a config checks every layer

Tap = Callable[[int, Tensor], None]
"""A hook that gets each layer's index and input residual stream, which is overwritten later."""


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model family: the keys of config.json that it reads, with transformers' defaults."""

    nullable: ClassVar[tuple[str, ...]] = ()  # keys whose null turns something off
    fixed: ClassVar[Options] = {}  # keys that it builds with these values only, and has no use for
    aliases: ClassVar[dict[str, str]] = {}  # keys that stand for a field, and override it
    has_encoder: ClassVar[bool] = False
    pools: ClassVar[bool] = False  # whether it embeds or scores, instead of generating
    compresses_cache: ClassVar[bool] = False  # whether a cache entry may cover several tokens
    overflows_float16: ClassVar[bool] = False  # whether trained activations pass 65,504

    vocab_size: Size

    @classmethod
    def read(cls, config: Json) -> Self:
        """Parse and check config.json. A null counts as absent, unless its key is `nullable`.

        A `ValueError` from `__post_init__` becomes a `CheckpointError`.
        """
        config = text_config(config)
        for alias, field in cls.aliases.items():
            if config.get(alias) is not None:
                config = config | {field: config[alias], alias: None}
        given = {k: _floats(v) for k, v in config.items() if v is not None or k in cls.nullable}
        try:
            model = msgspec.convert(given | cls.derive(config), cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"config.json: {error}") from error
        model.check_options(given)
        return model

    def check_options(self, config: Json) -> None:
        """Refuse a key of `config` that would change the arithmetic, but that is not a field."""
        check_options(config, self.__struct_fields__, self.fixed, has_experts=self.has_experts)

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Compute the fields that come from several keys, such as RoPE's settings."""
        return {}

    @staticmethod
    def tensor_name(stored: str) -> str:
        """Translate a tensor's name in the checkpoint to the name that the model loads."""
        for text_part in ("model.language_model.", "model.text_model."):
            stored = stored.replace(text_part, "model.")
        return stored.removeprefix("language_model.")

    def build(self, scope: Scope) -> "Model":
        """Load the model's weights, and declare its caches."""
        raise NotImplementedError

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def has_state(self) -> bool:
        """Whether any layer is recurrent."""
        return False

    @property
    def whole_prompts(self) -> bool:
        """Whether a prompt must run in one piece, with nothing from the prefix cache."""
        return False

    @property
    def rope_switch(self) -> int:
        """The length past which a request uses LongRoPE's long frequencies; 0 without LongRoPE."""
        return 0

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        raise NotImplementedError


def _floats(value: object) -> object:
    """Decode the object that transformers writes for infinity, also inside a list."""
    if isinstance(value, list):
        return [_floats(each) for each in value]
    return math.inf if value == {"__float__": "Infinity"} else value


class Model(ABC):
    """A model with its weights on a device, as the runner calls it."""

    encoder_input_bytes = 0  # if it has an encoder

    @abstractmethod
    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        """Run a forward pass. Return the normed states `[outputs, hidden]` of the output rows."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the LM head: `[rows, hidden]` → float32 `[rows, vocab]`."""

    def encode(self, encoder_input: Array, batch: Batch) -> None:
        """Run the encoder, and store its keys and values in the slots of `batch`."""
        raise NotImplementedError
