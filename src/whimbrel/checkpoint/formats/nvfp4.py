"""NVFP4: 4-bit floats, an e4m3 scale for each 16, and one float32 scale for the matrix.

The scale for inputs is never read: it is for kernels that round activations to 4 bits.
"""

import numpy as np

from whimbrel.checkpoint.formats.stored import StoredModule
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import NVFP4_GROUP, Nvfp4

MULTIPLIER, DIVISOR = "weight_scale_2", "weight_global_scale"  # ModelOpt's, compressed-tensors'
_NAN = 0x7F  # in e4m3, with either sign


def read_nvfp4(module: StoredModule, codes: str, matrix_scale: str) -> Nvfp4:
    rows, columns = module.shape
    groups = columns // module.group_size(codes, NVFP4_GROUP)
    packed = module.by_row(codes, (rows, columns // 2), (np.uint8, np.int8)).view(np.uint8)
    scales = module.by_row("weight_scale", (rows, groups), [FLOAT8])
    if (scales.view(np.uint8) & _NAN).max() == _NAN:
        raise module.error("weight_scale", "holds a scale that is not finite")
    scale = module.scalar(matrix_scale)
    if matrix_scale == DIVISOR:
        if abs(scale) < np.finfo(np.float32).tiny:
            raise module.error(DIVISOR, "is zero, but must divide the weights")
        scale = 1 / scale
    return Nvfp4(packed, scales, np.full(rows, scale, np.float32))
