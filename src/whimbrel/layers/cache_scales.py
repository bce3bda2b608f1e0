"""The scales of an FP8 cache: the checkpoint's, or else ones at which nothing can saturate."""

import math

import numpy as np

from whimbrel.core.errors import CheckpointError
from whimbrel.layers.scope import Scope
from whimbrel.ops.backend import Backend
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8_MAX
from whimbrel.ops.weights import Weight

_SPELLINGS = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


def stored_scale(attention: Scope, letter: str) -> float | None:
    """Read the checkpoint's scale for keys (`letter` k) or values (v), if it has one."""
    for spelling in _SPELLINGS:
        name = (attention / spelling.format(letter)).name
        if (shape := attention.checkpoint.shape_of(name)) is None:
            continue
        if math.prod(shape) != 1:
            raise CheckpointError(f"tensor {name} has shape {list(shape)}, but must be one number")
        scale = float(attention.checkpoint.array(name, shape).item())
        if not 0 < scale < math.inf:
            raise CheckpointError(f"tensor {name} is {scale}, but must be positive and finite")
        return scale
    return None


def largest_output(ops: Backend, norm: Norm, weight: Weight | None = None) -> float:
    """Bound the magnitude of `weight(norm(x))` over all x, or of `norm(x)` without a weight.

    Before its gain, a normed vector is at most √width long. FP8 is a float, so a bound that is a
    hundred times too high costs no precision.
    """
    gain = ops.read(norm.weight)()
    shift = np.zeros_like(gain) if norm.bias is None else ops.read(norm.bias)()
    length = math.sqrt(gain.shape[-1])
    if weight is None:
        return float(np.max(np.abs(gain) * length + np.abs(shift)))
    values = weight.dequantize()
    fixed = values @ shift.ravel() + (0 if weight.bias is None else weight.bias)
    spread = np.sqrt(np.square(values) @ np.square(gain.ravel()) * gain.size)
    return float(np.max(spread + np.abs(fixed)))


def safe_scale(largest: float) -> float:
    """Return a scale at which `largest` fits in FP8: a power of two, so that it rounds nothing."""
    return float(2.0 ** math.ceil(math.log2(max(largest, 1e-6) / FLOAT8_MAX)))
