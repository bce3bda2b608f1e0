"""Runs one layer of the model in NumPy, and gathers statistics of each linear's input.

The layer is built by the model's own code, from a checkpoint that labels each weight with its name,
on a back end that keeps the labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.linear import ReferenceLinear
from whimbrel.checkpoint.folder import FolderCheckpoint
from whimbrel.checkpoint.sharding import Share
from whimbrel.core.errors import CheckpointError
from whimbrel.core.settings import Quantization
from whimbrel.layers.attention import AttentionShape
from whimbrel.layers.scope import Scope
from whimbrel.models.decoder import DecoderConfig
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Dense, Weight

_SAMPLES_AT_ONCE = 8
# An expert's gate, up and down. Other engines read Granite's under Mixtral's names.
_LLAMA_NAMES, _MIXTRAL_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass(frozen=True)
class _Labelled(Dense):
    name: str = ""


class LabellingCheckpoint(FolderCheckpoint):
    """A checkpoint that labels each matrix with its name, and keeps the vectors that are read."""

    vectors: dict[str, Array]  # those read since this was last set

    def vector(self, name: str, length: int) -> Array:
        return self.vectors.setdefault(name, super().vector(name, length))

    def matrix(
        self, module: str, rows: int, columns: int, *, bias: bool = False, only: Share | None = None
    ) -> Weight:
        return _label(super().matrix(module, rows, columns, bias=bias), module)

    def stacked(
        self, module: str, rows: int, columns: int, place: tuple[int, int], *, transposed: bool
    ) -> Weight:
        """Label one matrix of a stack as a separate expert, which is how AWQ stores it."""
        block = module.rpartition(".")[0].removesuffix(".experts")
        weight = super().stacked(module, rows, columns, place, transposed=transposed)
        return _label(weight, f"{block}.experts.{place[0]}.")


def _label(weight: Weight, name: str) -> _Labelled:
    assert isinstance(weight, Dense)
    return _Labelled(weight.values, weight.bias, name)


@dataclass
class Hessian:
    """The running sum `XᵀX` of a linear's input, which determines its squared output error."""

    total: Any = 0.0  # [columns, columns] once there are tokens
    tokens: int = 0

    def add(self, x: Array) -> None:
        self.total += x.T @ x
        self.tokens += len(x)


@dataclass(eq=False)
class FusedLinear:
    """Linears that share an input and run as one GEMM: q, k and v, or gate and up, or just one."""

    parts: list[Any]  # each a `_Labelled`
    is_router: bool
    is_gated: bool
    hessian: Hessian | None = field(default_factory=Hessian)  # None if another linear has it

    @property
    def name(self) -> str:
        return str(self.parts[0].name)

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @cached_property
    def values(self) -> Array:
        """The weight as float32 `[rows, columns]`, which scaling changes in place."""
        values = [part.dequantize() for part in self.parts]
        for part, floats in zip(self.parts, values, strict=True):
            if not np.isfinite(floats).all():
                raise CheckpointError(f"{part.name} holds a weight that is not finite")
        return np.concatenate(values)

    @cached_property
    def bias(self) -> Array:
        biases = [np.zeros(p.shape[0]) if p.bias is None else p.bias for p in self.parts]
        return np.asarray(np.concatenate(biases), np.float32)

    def spans(self) -> dict[str, slice]:
        """The rows of each stored module. Gate and up may be stored as one."""
        spans: dict[str, slice] = {}
        end = 0
        for part in self.parts:
            start = spans[part.name].start if part.name in spans else end
            end += part.shape[0]
            spans[part.name] = slice(start, end)
        return spans


class _ObservingLinear(ReferenceLinear):
    """The linear ops, with every input added to the Hessian of its weight."""

    def __init__(self) -> None:
        super().__init__(np.dtype(np.float32))
        self.linears: list[FusedLinear] = []

    def pack(
        self, parts: Sequence[Any], *, gated: bool = False, quantization: Quantization | None = None
    ) -> Any:
        if parts[0].name.endswith("."):  # cut from a stack
            spelling = _MIXTRAL_NAMES if ".block_sparse_moe." in parts[0].name else _LLAMA_NAMES
            names = spelling[:2] if gated else spelling[2:]
            parts = [replace(p, name=p.name + name) for p, name in zip(parts, names, strict=True)]
        self.linears.append(
            FusedLinear(list(parts), is_router=quantization is None, is_gated=gated)
        )
        return self.linears[-1]

    def linear(self, x: Array, weight: Any) -> Array:
        if weight.hessian is not None:
            weight.hessian.add(x)
        y: Array = x @ weight.values.T
        y += weight.bias
        return y


class ObservedLayer:
    """One decoder layer under calibration. The constructor checks tensors, but reads no matrix."""

    def __init__(
        self, config: DecoderConfig, checkpoint: LabellingCheckpoint, index: int, positions: int
    ) -> None:
        observer = _ObservingLinear()
        self._ops = ReferenceBackend(linear=observer)
        self.config, self.name = config, f"model.layers.{index}"
        mixer = config.layer(index).mixer
        assert isinstance(mixer, AttentionShape)
        self.attention = mixer
        self.vectors = checkpoint.vectors = dict[str, Array]()
        self._scope = scope = Scope(self._ops, checkpoint, "int4", positions, name=self.name)
        self._block = config.build_block(scope, index)
        scope.tables.reach(positions)
        self.linears = observer.linears

        # The router, every expert and a shared one read the same norm. One Hessian serves them
        # all, and rests on more tokens than any one expert saw.
        self.mlp_inputs = sorted(
            (linear for linear in self.linears if linear.is_router or linear.is_gated),
            key=lambda linear: not linear.is_router,
        )
        for linear in self.mlp_inputs[1:]:
            linear.hessian = None

    def find(self, name: str) -> FusedLinear:
        return next(linear for linear in self.linears if linear.name == f"{self.name}.{name}")

    def run(self, hidden: Array, lengths: list[int]) -> None:
        """Run the layer on `[tokens, hidden]` in place: samples of `lengths`, end to end."""
        (cache,), end = self._scope.caches, 0
        for first in range(0, len(lengths), _SAMPLES_AT_ONCE):
            batch = _batch(lengths[first : first + _SAMPLES_AT_ONCE], self._ops.page_size)
            start, end = end, end + len(batch.positions)
            cache.storage = self._ops.attention.allocate_cache(cache.spec, len(batch.pages))
            x, residual = self._block(None, hidden[start:end], batch, None)
            hidden[start:end] = residual + x * self.config.scales.branch


def _batch(lengths: list[int], page_size: int) -> Batch:
    pages = -(-max(lengths) // page_size)  # for each sample
    positions = np.concatenate([np.arange(length) for length in lengths])
    return Batch(
        tokens=np.zeros_like(positions),
        positions=positions,
        slots=positions + np.repeat(np.arange(len(lengths)), lengths) * pages * page_size,
        query_starts=np.array(list(accumulate(lengths, initial=0))),
        key_lengths=np.array(lengths),
        page_starts=np.arange(len(lengths) + 1) * pages,
        pages=np.arange(len(lengths) * pages),
        output_rows=None,
        decodes=0,
        max_queries=max(lengths),
        max_keys=max(lengths),
    )
