"""NVIDIA ModelOpt's exports: NVFP4, FP8 and MXFP8, alone or mixed module by module."""

import msgspec
import numpy as np

from whimbrel.checkpoint.formats.fp8 import read_fp8
from whimbrel.checkpoint.formats.mxfp4 import read_mxfp4
from whimbrel.checkpoint.formats.nvfp4 import MULTIPLIER, read_nvfp4
from whimbrel.checkpoint.formats.stored import Format, StoredModule, require
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import MXFP4_GROUP, NVFP4_GROUP, Weight

_BITS = {
    "NVFP4": 4,
    "W4A16_NVFP4": 4,
    "FP8": 8,
    "FP8_PER_CHANNEL_PER_TOKEN": 8,
    "FP8_PB_WO": 8,
    "MXFP8": 8,
}
_BLOCK = 128


class Algorithm(msgspec.Struct, frozen=True):
    quant_algo: str
    group_size: int | None = None


class ModelOpt(Format, frozen=True, kw_only=True):
    quant_algo: str
    group_size: int | None = None
    quantized_layers: dict[str, Algorithm] = msgspec.field(default_factory=dict)
    weight_block_size: tuple[int, int] | None = None  # of FP8 that the source model came with

    def __post_init__(self) -> None:
        for each in self._algorithms():
            require("quant_algo", each.quant_algo, *_BITS)
            if _BITS[each.quant_algo] == 4:
                require("group_size", each.group_size or NVFP4_GROUP, NVFP4_GROUP)

    @property
    def least_bits(self) -> int:
        return min((_BITS[each.quant_algo] for each in self._algorithms()), default=4)

    def read(self, module: StoredModule) -> Weight | None:
        dtype = module.dtype_of("weight")
        if dtype in (np.int8, np.uint8):
            if module.has("scale"):  # DeepSeek-V4's own FP4, which stays in its MTP layer
                return read_mxfp4(module, "weight", "scale")
            return read_nvfp4(module, "weight", MULTIPLIER)
        return read_fp8(module, self._block(module)) if dtype == FLOAT8 else None

    def _algorithms(self) -> set[Algorithm]:
        if self.quant_algo == "MIXED_PRECISION":
            return set(self.quantized_layers.values())
        return {Algorithm(self.quant_algo, self.group_size)}

    def _block(self, module: StoredModule) -> tuple[int, int] | None:
        """Find the outputs and inputs that share an FP8 scale from the module's own tensors."""
        if module.has("weight_scale_inv") or not module.has("weight_scale"):
            return self.weight_block_size or (_BLOCK, _BLOCK)
        by_row = (module.rows,), (module.rows, 1)
        if module.dtype_of("weight_scale") == np.uint8:
            return 1, MXFP4_GROUP
        if module.is_scalar("weight_scale") or module.shape_of("weight_scale") in by_row:
            return None
        sizes = (each.group_size for each in self._algorithms() if each.quant_algo == "FP8_PB_WO")
        size = next(sizes, None) or _BLOCK
        return size, size
