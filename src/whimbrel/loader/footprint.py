"""Refuses a model that cannot fit on its device, before any weight is sent there.

The model is built once over a back end that only adds up the sizes of what it is given.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import Quantization
from whimbrel.layers.scope import Scope
from whimbrel.ops.backend import RoutedOps
from whimbrel.ops.weights import BlockFp8, Dense, Weight


def check_fit(build: Callable[[Scope], object], scope: Scope) -> None:
    """`build` makes the model in a scope."""
    # Measured before any rank loads, since ranks on CPUs share their host's memory.
    free = scope.ranks.least(scope.ops.free_memory() // scope.ranks.neighbours)
    if 2 * scope.checkpoint.nbytes > free and (needed := least_bytes(build, scope)) > free:
        smaller = scope.quantization != "int4" and not scope.checkpoint.is_quantized
        raise SettingsError(
            f"the weights need at least {needed / 2**30:.1f} GiB, but {free / 2**30:.1f} GiB is "
            f"free ({scope.ops.description}): use {'--quantization int4, ' if smaller else ''}"
            "a smaller model, or --tp over more GPUs or hosts"
        )


def least_bytes(build: Callable[[Scope], object], scope: Scope) -> int:
    """Never too many: scales are left out, and stored integers count as four bits."""
    scales = _Scales(scope.ops.dtype)
    if scope.ops.routed is not scope.ops:
        scales.elsewhere = _Scales(scope.ops.dtype)
    build(Scope(scales, _sampled(scope.checkpoint), scope.quantization, 1, ranks=scope.ranks))
    return scales.bits // 8


class _Scales(ReferenceBackend):
    bits = 0
    elsewhere: RoutedOps | None = None

    @property
    def routed(self) -> RoutedOps:
        return self.elsewhere or self

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Any:
        self.pack_experts(1, [parts], quantization=quantization)

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Any:
        for part in next(iter(experts)):
            self.bits += count * math.prod(part.shape) * self._bits_each(part, quantization)

    def _bits_each(self, weight: Weight, quantization: Quantization | None) -> int:
        if not isinstance(weight, Dense):
            return 8 if isinstance(weight, BlockFp8) else 4
        if quantization:
            return 4 if quantization == "int4" else 8
        return 8 * min(self.dtype.itemsize, weight.values.itemsize)


def _sampled(checkpoint: Checkpoint) -> Checkpoint:
    """Quantised matrices take time to read, so one stands for its like in every other layer."""
    samples: dict[tuple[object, ...], Weight] = {}

    def remember(read: Callable[..., Weight]) -> Callable[..., Weight]:
        def sample(module: str, rows: int, columns: int, *place: Any, **options: Any) -> Weight:
            options.pop("only", None)
            key = re.sub(r"\.\d+\b", "", module), rows, columns
            if key not in samples or isinstance(samples[key], Dense):
                samples[key] = read(module, rows, columns, *place, **options)
            return samples[key]

        return sample

    view = copy(checkpoint)
    vars(view).update(matrix=remember(checkpoint.matrix), stacked=remember(checkpoint.stacked))
    return view
