"""What the rest of the engine may ask of a checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.sharding import Share
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight

Json = dict[str, Any]


def text_config(config: Json) -> Json:
    """The settings of a multimodal model's text part; of any other model, its own."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    shared = ("tie_word_embeddings", "eos_token_id")
    return inner | {key: config[key] for key in shared if config.get(key) is not None}


class Checkpoint(ABC):
    """Tensors and settings under the names that Hugging Face checkpoints use."""

    config: Json  # config.json
    generation_config: Json  # generation_config.json, or empty

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end an answer, from both configs."""
        configs = text_config(self.config), self.generation_config
        found = (config.get("eos_token_id") for config in configs)
        lists = (ids if isinstance(ids, list) else [ids] for ids in found)
        return frozenset(token for ids in lists for token in ids if isinstance(token, int))

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @property
    def nbytes(self) -> float:
        """Of the stored weights; infinite if that is not known."""
        return math.inf

    @property
    def border(self) -> int:
        """Columns are best shared among ranks at multiples of this."""
        return 128 if self.is_quantized else 32

    @property
    @abstractmethod
    def weight_files(self) -> list[CheckpointFile]: ...

    @abstractmethod
    def fingerprint(self) -> bytes:
        """A digest of the stored settings and a sample of the weights, wherever they are kept.

        Batch outputs record it, so changing what it covers needs a new version of their rows.
        """

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuse files that were replaced, cut or written to since they were opened."""

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Check the files after this block, also if it fails: a change may be why it did."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    @abstractmethod
    def skip(self, module: str) -> None:
        """Say that `module` may be stored but is not run here. This lapses if it is read."""

    @abstractmethod
    def unused_tensors(self) -> list[str]:
        """The stored names of those that were not read, and are neither skipped nor harmless."""

    def check_all_used(self) -> None:
        if unused := self.unused_tensors():
            others = f" (nor are {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"tensor {min(unused):.200} is not used by the model that the config describes"
                f"{others}: these weights are of another architecture or format"
            )

    @abstractmethod
    def tokenizer_json(self) -> str | None:
        """The tokenizer as the `tokenizers` package stores it, if there is one."""

    @abstractmethod
    def tokenizer_config(self) -> Json:
        """tokenizer_config.json, with `chat_template` filled in from wherever it is kept."""

    @abstractmethod
    def has(self, module: str) -> bool:
        """Whether a matrix is stored for `module`, such as `lm_head`, in any format."""

    @abstractmethod
    def vector(self, name: str, length: int) -> Array:
        """A tensor such as `model.norm.weight`, in float32."""

    @abstractmethod
    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        """The weight of `module`. A stored bias is always read; `bias` makes it required.

        A format that has to be converted gives just `only`, if it can. Others give the whole, which
        maps the file and so reads nothing yet.
        """

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        """One of the matrices that `module` keeps along a leading axis: its index, of how many.

        If `transposed`, floats are stored with the inputs first.
        """
        return self.matrix(f"{module}.{place[0]}", rows, columns)

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """As `vector`, for any shape."""
        return self.vector(name, math.prod(shape)).reshape(shape)

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        """A tensor of integers, in int64."""
        raise CheckpointError(f"tensor {name} is missing")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """For a tensor that a model may or may not have."""
        return None

    def rename(self, translate: Callable[[str], str]) -> None:  # noqa: B027 (optional)
        """Take the tensors under other names, if they are stored under their makers'."""
