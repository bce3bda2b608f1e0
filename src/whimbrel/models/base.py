"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

import msgspec

from whimbrel.checkpoint.base import Json, text_config
from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Array, Tensor

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]

Tap = Callable[[int, Tensor], None]
"""Is shown the residual stream as it enters each layer. The tensor changes afterwards."""


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of config.json that a family reads, with transformers' defaults."""

    nullable: ClassVar[tuple[str, ...]] = ()  # keys whose null turns something off

    vocab_size: Size

    @classmethod
    def read(cls, config: Json) -> Self:
        """Any other null counts as absent. `__post_init__` may raise `ValueError` to refuse."""
        config = text_config(config)
        given = {k: v for k, v in config.items() if v is not None or k in cls.nullable}
        try:
            return msgspec.convert(given | cls.derive(config), cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"config.json: {error}") from error

    @classmethod
    def derive(cls, config: Json) -> Json:
        """Fields that are gathered from several keys."""
        return {}

    @property
    def context(self) -> int:
        """The most tokens that the model can attend to."""
        raise NotImplementedError


class Model(ABC):
    Config: ClassVar[type[ModelConfig]]
    has_experts: ClassVar[bool] = False
    has_encoder: ClassVar[bool] = False
    compresses_cache: ClassVar[bool] = False  # whether an entry may stand for several tokens
    overflows_float16: ClassVar[bool] = False  # whether trained activations pass 65,504
    source_bytes = 0  # of the input to its encoder, if it has one

    @abstractmethod
    def __init__(self, config: Any, scope: Scope) -> None:
        """Load the weights and declare the caches. `config` is a `Config`."""

    @staticmethod
    def tensor_name(stored: str) -> str:
        """The name that the model asks for a stored tensor by."""
        return stored.replace("model.language_model.", "model.").removeprefix("language_model.")

    @abstractmethod
    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        """The final, normed hidden states of `batch.output_rows`: `[outputs, hidden]`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden]` → float32 `[rows, vocab]`."""

    def encode(self, source: Array, batch: Batch) -> None:
        """Fill the slots of `batch` in the caches that hold an encoder's output."""
        raise NotImplementedError
