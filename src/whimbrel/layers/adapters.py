"""The room that a model keeps for LoRA adapters, beside each of its GEMMs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from whimbrel.core.adapters import AdapterLimits, AdapterWeights
from whimbrel.ops.backend import Backend
from whimbrel.ops.lora import LoraStack
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Source

# The modules whose rows are a batch's tokens, unlike those of an image's encoder.
_TEXT_MODULES = ("model.layers.", "model.embed_tokens", "model.per_layer_", "lm_head")
# Stacks are cut from blocks of so many values, which a CPU keeps on huge pages: a step reads all.
_BLOCK, _ALIGNMENT = 2**24, 64


@dataclass(eq=False)
class Adapters:
    """A model's `slots` for adapters, and the slot of each row that is being computed."""

    slots: int = 0  # without any, the model takes no adapters
    max_rank: int = 0
    sites: list["LoraSite"] = field(default_factory=list)
    rows: Tensor | None = None  # int32 `[rows]`; None while no row has an adapter
    output_rows: Tensor | None = None  # the same for `Batch.output_rows`
    _spare: Tensor | None = None  # the rest of the last block

    def add_site(
        self, ops: Backend, sources: Sequence[Source | None], columns: int
    ) -> "LoraSite | None":
        """Make room beside a GEMM whose parts come from `sources`, if adapters can change it."""
        known = [each for each in sources if each and each.module.startswith(_TEXT_MODULES)]
        if not self.slots or len(known) < len(sources):
            return None
        self.sites.append(LoraSite(self, ops, known, columns))
        return self.sites[-1]

    def allocate(self, ops: Backend, *shape: int) -> Tensor:
        """Allocate floats for a stack."""
        size = math.prod(shape)
        if self._spare is None or self._spare.shape[0] < size:
            self._spare = ops.zeros((max(size, _BLOCK),), ops.dtype)
        own, self._spare = self._spare[:size], self._spare[size + -size % _ALIGNMENT :]
        return ops.view(own, shape)

    def keep_outputs(self) -> None:
        """Take note that the model has dropped all but its output rows."""
        self.rows = self.output_rows

    def limits(self, ops: Backend) -> AdapterLimits | None:
        shapes = {source.module: source.shape for site in self.sites for source in site.sources}
        return AdapterLimits(shapes, self.max_rank, ops.dtype.name) if self.slots else None


class LoraSite:
    """The adapters of one GEMM."""

    def __init__(
        self, adapters: Adapters, ops: Backend, sources: list[Source], columns: int
    ) -> None:
        self._adapters, self._ops, self.sources = adapters, ops, sources
        self.is_used = False  # until an adapter changes this GEMM, nothing is launched for it
        slots, rank = adapters.slots, adapters.max_rank
        widths = tuple(len(source.rows) for source in sources)
        self._borders = list(accumulate(widths, initial=0))
        self.stack = LoraStack(
            adapters.allocate(ops, slots, len(widths), rank, columns),
            adapters.allocate(ops, slots, rank, sum(widths)),
            ops.zeros((slots, len(widths)), np.int32),
            ops.upload(np.array(self._borders, np.int32)),
            widths,
        )

    @property
    def slots(self) -> Tensor | None:
        """The slot of each row that is being computed, or None if there is nothing to add."""
        return self._adapters.rows if self.is_used else None

    def load(self, slot: int, adapter: AdapterWeights) -> None:
        """Put this GEMM's share of `adapter` into `slot`, once the work before is done."""
        ops, stack = self._ops, self.stack
        found = [adapter.modules.get(source.module) for source in self.sources]
        ranks = [factors.rank if factors else 0 for factors in found]
        ops.write(stack.ranks[slot], np.array(ranks, np.int32))
        if not any(ranks):
            return
        self.is_used = True
        ups = np.zeros((max(ranks), self._borders[-1]), ops.dtype)
        parts = zip(self.sources, found, pairwise(self._borders), strict=True)
        for part, (source, factors, (start, end)) in enumerate(parts):
            if factors:
                down, up = (
                    np.frombuffer(data, ops.dtype).reshape(factors.rank, -1)
                    for data in (factors.down, factors.up)
                )
                ops.write(stack.down[slot, part, : factors.rank], down[:, source.columns])
                ups[: factors.rank, start:end] = up.take(source.rows, axis=1)
        ops.write(stack.up[slot, : len(ups)], ups)
