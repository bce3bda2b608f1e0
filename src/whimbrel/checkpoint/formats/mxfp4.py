"""MXFP4: 4-bit floats, the even input in the low nibble, and a power of two for each 32."""

from dataclasses import replace

import numpy as np

from whimbrel.checkpoint.formats.stored import Format, StoredModule
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import MXFP4_GROUP, Mxfp4, Weight, take_rows

_NAN = 255


class Microscaled(Format, frozen=True, kw_only=True):
    """gpt-oss's format: stacked experts as `…_blocks` `[experts, N, K / 32, 16]` and `…_scales`."""

    def read(self, module: StoredModule) -> Weight | None:
        if not module.has("blocks"):
            return None
        weight = read_mxfp4(module, "blocks", "scales")
        if not module.name.endswith("gate_up_proj"):
            return weight
        if module.has("bias"):
            weight = replace(weight, bias=module.read("bias", (module.rows,)).astype(np.float32))
        # These rows alternate between gate and up.
        return take_rows(weight, np.arange(module.rows).reshape(-1, 2).T.ravel())


def read_mxfp4(module: StoredModule, codes: str, scales: str) -> Mxfp4:
    rows, columns = module.shape
    groups = columns // module.group_size(codes, MXFP4_GROUP)
    shape = (rows, groups, MXFP4_GROUP // 2) if codes == "blocks" else (rows, columns // 2)
    packed = module.read(codes, shape, (np.uint8, np.int8)).view(np.uint8).reshape(rows, -1)
    return Mxfp4(packed, read_exponents(module, scales, (rows, groups)))


def read_exponents(module: StoredModule, part: str, shape: tuple[int, ...]) -> Array:
    """Read E8M0 scales: bytes that stand for `2^(byte − 127)`."""
    exponents = module.read(part, shape, [np.uint8])
    if exponents.max() == _NAN:
        raise module.error(part, "holds a scale that is not finite")
    return exponents
