"""A checkpoint with shapes but no values, to check and size a model from its config alone."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from whimbrel.checkpoint.base import text_config
from whimbrel.checkpoint.dummy import DummyCheckpoint
from whimbrel.checkpoint.sharding import Share
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight

_FLOAT_LISTS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_USUALLY_FLOAT = r".*(embed_tokens\w*|lm_head|\.gate|\.router)$"


@dataclass(frozen=True)
class Placeholder(Dense):
    """A matrix of zeros that takes no memory."""

    bits: float | None = None  # of each value, if the real one is stored quantised

    def dequantize(self) -> Array:
        return np.broadcast_to(np.float32(0), self.shape)


class ShapeCheckpoint(DummyCheckpoint):
    """A folder's config, with a `Placeholder` for each matrix, under the first of its names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, warns=False)

    def has(self, module: str) -> bool:
        return False

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        # A CPU keeps 16-bit weights as they are, even when it computes in float32.
        is_wide = "float32" in (self.config.get("dtype"), self.config.get("torch_dtype"))
        zeros = np.broadcast_to(np.float32(0) if is_wide else np.float16(0), (rows, columns))
        return Placeholder(zeros, bits=self._stored_bits(module))

    def _stored_bits(self, module: str) -> int | None:
        if self._format is None or self._float_modules.match(module):
            return None
        has_fp4 = text_config(self.config).get("expert_dtype") == "fp4"
        return 4 if has_fp4 and ".experts." in module else self._format.least_bits

    @cached_property
    def _float_modules(self) -> re.Pattern[str]:
        """A pattern for the modules that the quantisation settings leave in floats."""
        lists = (self.config["quantization_config"].get(key) for key in _FLOAT_LISTS)
        names = (str(name) for each in lists if isinstance(each, list) for name in each)
        return re.compile("|".join([_USUALLY_FLOAT, *map(_as_pattern, names)]))


def _as_pattern(name: str) -> str:
    """Translate a module's name, a glob or a `re:` pattern, to match that module and its parts."""
    if name.startswith("re:"):
        try:
            return re.compile(f"(?:{name.removeprefix('re:')})").pattern
        except re.error:
            pass  # loading never reads these lists, so a bad one must not refuse the model
    glob = re.escape(name.replace("language_model.", "")).replace(r"\*", ".*")
    return rf"(?:.*\.)?{glob}(?:\.|$)"
