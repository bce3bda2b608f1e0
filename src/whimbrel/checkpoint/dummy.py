"""Random weights of the shapes that a config asks for, to time a model without downloading it."""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from whimbrel.checkpoint.base import text_config
from whimbrel.checkpoint.file import CheckpointFile
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.sharding import Share
from whimbrel.ops.tensor import BFLOAT16, Array
from whimbrel.ops.weights import MXFP4_GROUP, Dense, Mxfp4, Weight

logger = logging.getLogger(__name__)

_PERIOD = 1_000_003  # a prime, so that rows of any width differ
_DEVIATION = 0.02
_MXFP4_EXPONENT = 120  # which gives random codes about that deviation


class DummyCheckpoint(FolderCheckpoint):
    """A folder's config with random weights. Float matrices are views of one repeating buffer."""

    def __init__(self, folder: Path, *, warns: bool = True) -> None:
        super().__init__(folder)
        self._has_mxfp4 = (self.config.get("quantization_config") or {}).get(
            "quant_method"
        ) == "mxfp4"
        if warns and self.is_quantized and not self._has_mxfp4:
            logger.warning("dummy weights are floats unless --quantization rounds them")
        self._run = np.random.default_rng(0).normal(0, _DEVIATION, _PERIOD).astype(BFLOAT16)

    @property
    def nbytes(self) -> float:
        return np.inf

    @property
    def weight_files(self) -> list[CheckpointFile]:
        return []

    @property
    def stored_names(self) -> dict[str, str]:
        return {}

    def has(self, module: str) -> bool:
        # Without the key, the family decides: it reads a head that is not tied all the same.
        return module != "lm_head" or text_config(self.config).get("tie_word_embeddings") is False

    def array(self, name: str, shape: tuple[int, ...]) -> Array:
        return np.ones(shape, np.float32)

    def module_array(self, folder: str, name: str, shape: tuple[int, ...]) -> Array:
        return self.array(name, shape)

    def ids(self, name: str, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(np.arange(shape[-1]), shape)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return None

    def rename(self, translate: Callable[[str], str]) -> None:
        pass

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        start, size = zlib.crc32(module.encode()) % _PERIOD, rows * columns  # alike on all ranks
        if len(self._run) < _PERIOD + size:
            self._run = np.tile(self._run[:_PERIOD], size // _PERIOD + 2)
        values = self._run[start : start + size].reshape(rows, columns)
        return Dense(values, np.zeros(rows, np.float32) if bias else None)

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        name = f"{module}.{place[0]}"
        if not self._has_mxfp4:
            return self.matrix(name, rows, columns)
        # gpt-oss's experts, whose format no flag makes.
        codes = np.random.default_rng(zlib.crc32(name.encode())).bytes(rows * columns // 2)
        exponents = np.full((rows, columns // MXFP4_GROUP), _MXFP4_EXPONENT, np.uint8)
        return Mxfp4(np.frombuffer(codes, np.uint8).reshape(rows, -1), exponents)
