"""Runs one layer of the model's own code in NumPy, noting what each linear is fed.

The model is not described a second time: its layer is loaded from a checkpoint that labels each
weight, onto a back end that keeps the labels.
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

_WINDOWS_AT_ONCE = 8
# An expert's gate, up and down. Other engines read Granite's under Mixtral's names.
_LLAMA_NAMES, _MIXTRAL_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


@dataclass(frozen=True)
class _Labelled(Dense):
    name: str = ""


class LabellingCheckpoint(FolderCheckpoint):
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
        """AWQ stores experts one by one, so they are labelled that way."""
        block = module.rpartition(".")[0].removesuffix(".experts")
        weight = super().stacked(module, rows, columns, place, transposed=transposed)
        return _label(weight, f"{block}.experts.{place[0]}.")


def _label(weight: Weight, name: str) -> _Labelled:
    assert isinstance(weight, Dense)
    return _Labelled(weight.values, weight.bias, name)


@dataclass
class Moment:
    """`XᵀX` of an input: all that a linear's squared error depends on."""

    total: Any = 0.0  # [columns, columns] once there are tokens
    tokens: int = 0

    def add(self, x: Array) -> None:
        self.total += x.T @ x
        self.tokens += len(x)


@dataclass(eq=False)
class Product:
    """Linears that share an input and run as one: q, k and v, or gate and up, or one alone."""

    parts: list[Any]  # each a `_Labelled`
    is_router: bool
    is_gated: bool
    moment: Moment | None = field(default_factory=Moment)  # None if another product notes it

    @property
    def name(self) -> str:
        return str(self.parts[0].name)

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @cached_property
    def values(self) -> Array:
        """Float32 `[rows, columns]`, which scaling changes in place."""
        values = [part.dequantize() for part in self.parts]
        for part, floats in zip(self.parts, values, strict=True):
            if not np.isfinite(floats).all():
                raise CheckpointError(f"{part.name} holds a weight that is not finite")
        return np.concatenate(values)

    @cached_property
    def bias(self) -> Array:
        biases = [np.zeros(p.shape[0]) if p.bias is None else p.bias for p in self.parts]
        return np.concatenate(biases).astype(np.float32)

    def spans(self) -> dict[str, slice]:
        """The rows of each stored module. Gate and up may be halves of one."""
        spans: dict[str, slice] = {}
        end = 0
        for part in self.parts:
            start = spans[part.name].start if part.name in spans else end
            end += part.shape[0]
            spans[part.name] = slice(start, end)
        return spans


class _WatchingLinear(ReferenceLinear):
    def __init__(self) -> None:
        super().__init__(np.dtype(np.float32))
        self.products: list[Product] = []

    def pack(
        self,
        parts: Sequence[Any],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Any:
        if parts[0].name.endswith("."):  # cut from a stack
            spelling = _MIXTRAL_NAMES if ".block_sparse_moe." in parts[0].name else _LLAMA_NAMES
            names = spelling[:2] if gated else spelling[2:]
            parts = [replace(p, name=p.name + name) for p, name in zip(parts, names, strict=True)]
        self.products.append(Product(list(parts), is_router=quantization is None, is_gated=gated))
        return self.products[-1]

    def linear(self, x: Array, weight: Any) -> Array:
        if weight.moment is not None:
            weight.moment.add(x)
        y: Array = x @ weight.values.T
        y += weight.bias
        return y


class WatchedLayer:
    """Making one checks its tensors, but reads no matrix."""

    def __init__(
        self, config: DecoderConfig, checkpoint: LabellingCheckpoint, index: int, positions: int
    ) -> None:
        linear = _WatchingLinear()
        self._ops = ReferenceBackend(linear=linear)
        self.config, self.name = config, f"model.layers.{index}"
        mixer = config.layer(index).mixer
        assert isinstance(mixer, AttentionShape)
        self.attention = mixer
        self.vectors = checkpoint.vectors = dict[str, Array]()
        self._scope = scope = Scope(self._ops, checkpoint, "int4", positions, name=self.name)
        self._block = config.build_block(scope, index)
        scope.tables.reach(positions)
        self.products = linear.products

        # The router, every expert and a shared one read the same norm. One moment serves them
        # all, and is better founded than those of experts that saw few tokens.
        self.mlp_inputs = sorted(
            (product for product in self.products if product.is_router or product.is_gated),
            key=lambda product: not product.is_router,
        )
        for product in self.mlp_inputs[1:]:
            product.moment = None

    def find(self, name: str) -> Product:
        return next(product for product in self.products if product.name == f"{self.name}.{name}")

    def run(self, hidden: Array, lengths: list[int]) -> None:
        """Advance `[tokens, hidden]` in place. It holds windows of `lengths`, end to end."""
        (cache,), end = self._scope.caches, 0
        for first in range(0, len(lengths), _WINDOWS_AT_ONCE):
            batch = _batch(lengths[first : first + _WINDOWS_AT_ONCE], self._ops.page_size)
            start, end = end, end + len(batch.positions)
            cache.storage = self._ops.attention.allocate_cache(cache.spec, len(batch.pages))
            x, residual = self._block(None, hidden[start:end], replace(batch, recent=batch), None)
            hidden[start:end] = residual + x * self.config.scales.branch


def _batch(lengths: list[int], page_size: int) -> Batch:
    pages = -(-max(lengths) // page_size)  # for each window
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
