"""AutoRound's own export, whose `packing_format` names the layout of another format."""

from typing import Any

import msgspec

from whimbrel.checkpoint.formats.awq import Awq
from whimbrel.checkpoint.formats.fp8 import read_fp8
from whimbrel.checkpoint.formats.gptq import Gptq, Override
from whimbrel.checkpoint.formats.mxfp4 import read_mxfp4
from whimbrel.checkpoint.formats.nvfp4 import DIVISOR, read_nvfp4
from whimbrel.checkpoint.formats.stored import Format, StoredModule, require
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import MXFP4_GROUP, Weight

_GPTQ_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
_AWQ, _FLOATS = "auto_round:auto_awq", "auto_round:llm_compressor"
_FLOAT_TYPES = ("nv_fp", "nv_fp4", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil")


class AutoRound(Format, frozen=True, kw_only=True):
    bits: int = 4
    group_size: int = 128
    data_type: str = "int"
    packing_format: str | None = None
    backend: str = "auto_round:auto_gptq"  # the older name of `packing_format`
    extra_config: dict[str, Override] = msgspec.field(default_factory=dict)
    rotation_config: Any = None

    def __post_init__(self) -> None:
        require("packing_format", self._packing, *_GPTQ_LAYOUTS, _AWQ, _FLOATS)
        require(
            "data_type", self.data_type, *(_FLOAT_TYPES if self._packing == _FLOATS else ["int"])
        )
        if self.rotation_config:
            raise ValueError("rotation_config (rotated weights) is not supported")
        widths = {_AWQ: (4,), _FLOATS: (4, 8)}.get(self._packing, (2, 3, 4, 8))
        for scheme in self._schemes():
            require("bits", scheme.bits, *widths)

    @property
    def least_bits(self) -> int:
        return max(min((scheme.bits or 16 for scheme in self._schemes()), default=16), 4)

    def read(self, module: StoredModule) -> Weight | None:
        if self._packing == _FLOATS:
            return self._read_floats(module)
        if not any(map(module.has, ("qweight", "qzeros", "scales"))):
            return None
        if self._packing == _AWQ:
            sizes = [scheme.group_size or -1 for scheme in self._schemes()]
            groups = module.shape_of("scales")[:1]
            fitting = (size for size in sizes if (max(module.columns // size, 1),) == groups)
            return Awq(group_size=next(fitting, self.group_size)).read(module)
        first, *others = self._schemes() or [Override(4, self.group_size)]
        return Gptq(
            bits=first.bits or self.bits,
            group_size=first.group_size or self.group_size,
            format=_GPTQ_LAYOUTS[self._packing],
            dynamic={str(index): scheme for index, scheme in enumerate(others)},
        ).read(module)

    @property
    def _packing(self) -> str:
        return self.packing_format or self.backend

    def _schemes(self) -> list[Override]:
        """Return each pair of bits and group size in use, the default first. 16 bits are floats."""
        given = dict.fromkeys([Override(), *self.extra_config.values()])
        pairs = [(it.bits or self.bits, it.group_size or self.group_size) for it in given]
        return [Override(bits, size) for bits, size in pairs if bits < 16]

    def _read_floats(self, module: StoredModule) -> Weight | None:
        if not module.has("weight_packed"):
            is_fp8 = module.dtype_of("weight") == FLOAT8
            return read_fp8(module, (1, MXFP4_GROUP)) if is_fp8 else None
        if module.dtype_of("weight_scale") == FLOAT8:
            return read_nvfp4(module, "weight_packed", DIVISOR)
        return read_mxfp4(module, "weight_packed", "weight_scale")
