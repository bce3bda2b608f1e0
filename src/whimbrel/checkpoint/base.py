"""The interface that every kind of checkpoint implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.sharding import Share
from whimbrel.checkpoint.source import Source
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Weight

Json = dict[str, Any]


def text_config(config: Json) -> Json:
    """Return the config of a multimodal model's text part, or any other config unchanged."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    shared = ("tie_word_embeddings", "eos_token_id")
    return inner | {key: config[key] for key in shared if config.get(key) is not None}


class Checkpoint(ABC):
    """A model's tensors and configs, under the names that Hugging Face checkpoints use."""

    config: Json  # config.json
    generation_config: Json  # generation_config.json, or empty
    source = Source()
    tokenizer_folder: Path | None = None  # that replaces its own tokenizer and chat templates

    @property
    def end_tokens(self) -> frozenset[int]:
        """The EOS token ids of config.json and generation_config.json together."""
        configs = text_config(self.config), self.generation_config
        found = (config.get("eos_token_id") for config in configs)
        lists = (ids if isinstance(ids, list) else [ids] for ids in found)
        return frozenset(token for ids in lists for token in ids if isinstance(token, int))

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @property
    def nbytes(self) -> float:
        """The size of the stored weights in bytes, or infinity if it is not known."""
        return math.inf

    @property
    def shard_alignment(self) -> int:
        """The multiple of columns at which tensor parallelism should cut a matrix."""
        return 128 if self.is_quantized else 32

    @property
    @abstractmethod
    def weight_files(self) -> list[CheckpointFile]: ...

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Return a digest of the configs, the tokenizer and a sample of the weights.

        Batch outputs record it, so changing what it covers needs a new version of their rows.
        """

    def for_sizing(self) -> "Checkpoint":
        """Return a view that has the same sizes, but may leave out the values."""
        return self

    def check_format(self) -> None:  # noqa: B027 (optional)
        """Refuse quantisation settings that are not supported, without reading any weight."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Refuse files that were replaced, cut or written to since they were opened."""

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """Call `check_unchanged` after the block, even if it raises: a change may be the cause."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    @abstractmethod
    def skip(self, module: str) -> None:
        """Allow the tensors under `module` to go unread, as long as none of them is read."""

    @property
    def stored_names(self) -> dict[str, str]:
        """The names in its safetensors files, by the names that the model asks for."""
        return {}

    @abstractmethod
    def unused_tensors(self) -> list[str]:
        """Return the stored names of the unread tensors that are neither skipped nor harmless."""

    def check_all_used(self) -> None:
        """Refuse the checkpoint if it has unused tensors. Call this once the model is built."""
        if unused := self.unused_tensors():
            others = f" (nor are {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"tensor {min(unused):.200} is not used by the model that the config describes"
                f"{others}: these weights are of another architecture or format"
            )

    @abstractmethod
    def tokenizer_json(self) -> str | None:
        """Return the tokenizer in the format of tokenizer.json, or `None` if there is none."""

    @abstractmethod
    def tokenizer_config(self) -> Json:
        """Return tokenizer_config.json, with `chat_template` filled in from other files."""

    def image_processor_config(self) -> Json:
        """Return the settings of transformers' image processor, or nothing if there are none."""
        return {}

    @abstractmethod
    def has(self, module: str) -> bool:
        """Whether a matrix is stored for `module`, such as `lm_head`, in any format."""

    @abstractmethod
    def vector(self, name: str, length: int) -> Array:
        """Read a tensor with one axis, such as `model.norm.weight`, as float32."""

    @abstractmethod
    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        """Read the weight of a linear layer, with its bias if one is stored.

        `bias` makes the bias required. `only` is the shard that the caller needs: a format that
        must be converted may return just that shard. Others return the whole matrix, which is
        memory-mapped and so costs nothing yet.
        """

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        """Read one expert's matrix from a tensor that stacks all experts along its first axis.

        `place` is the expert's index and the number of experts. If `transposed`, float weights are
        stored as `[columns, rows]`.
        """
        return self.matrix(f"{module}.{place[0]}", rows, columns)

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        """Read a tensor of any shape as float32."""
        return self.vector(name, math.prod(shape)).reshape(shape)

    def module_array(self, folder: str, name: str, shape: tuple[int, ...]) -> Array:
        """Read a tensor as float32, from the folder of a sentence-transformers module."""
        raise CheckpointError(f"the module {folder} is missing")

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        """Read a tensor of integers as int64."""
        raise CheckpointError(f"tensor {name} is missing")

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, or `None` if it is not stored."""
        return None

    def rename(self, translate: Callable[[str], str]) -> None:  # noqa: B027 (optional)
        """Map each stored tensor name to the name that the model asks for."""
