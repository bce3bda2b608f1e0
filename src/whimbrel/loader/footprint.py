"""Refuses a model that cannot fit on its device, before any weight is sent there.

The model is built once over a back end that only adds up the sizes of what it is given.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.linear import ReferenceLinear
from whimbrel.backends.reference.moe import ReferenceMoe
from whimbrel.checkpoint import Checkpoint
from whimbrel.checkpoint.shapes import Placeholder
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import Quantization
from whimbrel.layers.scope import Scope
from whimbrel.loader.device import Memory
from whimbrel.ops.weights import BlockFp8, Dense, Weight

OVERHEAD = 1.15  # of scales and packing, over `least_bytes`
_MOST_GROWTH = 3  # of `least_bytes` over the files: a GPU holds IQ1's 1.6 bits in 4


def check_fit(build: Callable[[Scope], object], scope: Scope, draft: int = 0) -> None:
    """Raise `SettingsError` if what `build` loads, and `draft` bytes, exceed the free memory."""
    # Measured before any rank loads, since ranks on CPUs share their host's memory.
    free = scope.ranks.least(scope.ops.free_memory() // scope.ranks.neighbours)
    if _MOST_GROWTH * scope.checkpoint.nbytes + draft > free:
        memory = Memory(free, f"is free ({scope.ops.description})", scope.ops.name == "cuda")
        check_within(memory, build, scope, draft)


def check_within(
    memory: Memory, build: Callable[[Scope], object], scope: Scope, draft: int
) -> None:
    """Do the same for a given `memory`. The error names the flags with which the model fits."""
    weigh = partial(least_bytes, build, on_gpu=memory.is_gpu)
    if (needed := weigh(scope) + draft) <= memory.size:
        return

    def fits(size: int) -> bool:
        return OVERHEAD * size <= memory.size

    remedies = ["no --speculative"] if draft and fits(needed - draft) else []
    schemes: tuple[Quantization, ...] = "int8", "int4"
    for scheme in schemes:
        if fits(weigh(replace(scope, quantization=scheme)) + draft):
            remedies.append(f"--quantization {scheme}")
            break
    if memory.is_gpu and fits(weigh(scope, offloaded=True) + draft):
        remedies.append("--cpu-experts")
    shares = OVERHEAD * scope.ranks.world.place.size * needed / max(memory.size, 1)
    ranks = 2 ** math.ceil(math.log2(shares))
    remedies.append(f"--tp {ranks} over as many {'GPUs' if memory.is_gpu else 'hosts'}")
    raise SettingsError(
        f"the model needs at least {needed / 2**30:.1f} GiB, but {memory.size / 2**30:.1f} GiB "
        f"{memory.wording}: use {', '.join(remedies)}, or a smaller model"
    )


def least_bytes(
    build: Callable[[Scope], object], scope: Scope, *, on_gpu: bool = False, offloaded: bool = False
) -> int:
    """A lower bound on weights and recurrent state, without the experts if they are `offloaded`."""
    offloaded = offloaded or scope.ops.moe.is_offloaded
    counter = _Counter(scope.ops.dtype)
    counter.on_gpu = on_gpu
    ops = ReferenceBackend(scope.ops.dtype, linear=counter)
    ops.draft_head_quantization = scope.ops.draft_head_quantization
    ops.moe = _ExpertCounter(_Counter(ops.dtype) if offloaded else counter)
    own = Scope(
        ops, _sampled(scope.checkpoint.for_sizing()), scope.quantization, 1, ranks=scope.ranks
    )
    build(own)
    floats = sum(cache.spec.page_elements(1) for cache in own.caches if cache.spec.kind == "state")
    return int(counter.bits) // 8 + 2 * 4 * floats  # a request's state, and the reserved one


class _ExpertCounter(ReferenceMoe):
    """Counts a layer's experts from the first, without reading the others."""

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Any:
        self.linear.pack_stack(count, experts, quantization=quantization)


class _Counter(ReferenceLinear):
    """Adds up the sizes of the weights that it is asked to pack, and keeps none."""

    bits, on_gpu = 0.0, False

    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Any:
        self.pack_stack(1, [parts], quantization=quantization)

    def pack_stack(
        self,
        count: int,
        matrices: Iterable[Sequence[Weight]],
        *,
        quantization: Quantization | None = None,
    ) -> Any:
        for part in next(iter(matrices)):
            self.bits += count * math.prod(part.shape) * self._bits_each(part, quantization)

    def _bits_each(self, weight: Weight, quantization: Quantization | None) -> float:
        if isinstance(weight, Placeholder) and weight.bits:
            # A GPU's codes have 4 or 8 bits. With its factors, no 4-bit type takes more than 5.
            return max(weight.bits, 4 if weight.bits <= 5 else 8) if self.on_gpu else weight.bits
        if not isinstance(weight, Dense):
            return 8 if isinstance(weight, BlockFp8) else 4
        if quantization:
            return 4 if quantization == "int4" else 8
        return 8 * min(self.dtype.itemsize, weight.values.itemsize)


def _sampled(checkpoint: Checkpoint) -> Checkpoint:
    """A view of `checkpoint` that reads each quantised matrix once, and reuses it in all layers."""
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
