"""Attention whose earlier keys and values come from another model's states, as in DFlash."""

from dataclasses import dataclass
from typing import Self

from whimbrel.layers.attention import Attention, AttentionShape
from whimbrel.layers.linear import Projections
from whimbrel.layers.scope import Scope
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Weight


@dataclass(frozen=True, kw_only=True)
class ContextAttentionShape(AttentionShape):
    """The sizes and options of a `ContextAttention`."""

    @classmethod
    def of(cls, shape: AttentionShape) -> Self:
        return cls(**vars(shape))

    def build(self, layer: Scope, input_norm: Norm) -> "ContextAttention":
        return ContextAttention(layer / self.name, self, input_norm)


class ContextAttention(Attention):
    """Attention that also caches rows which have no query, and so packs `q_proj` by itself."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        batch = self._cache.view(batch)
        return self._attend(self._store([*self._q(x), *self._qkv(x)], batch), batch)

    def store(self, context: Tensor, batch: Batch) -> None:
        """Cache the keys and values of `context` `[tokens, hidden]`."""
        k, v = self._qkv(context)
        unused = self._ops.tensor.join([k])  # the op rotates queries too, in place
        self._store([unused, k, v], self._cache.view(batch))

    def _pack(self, scope: Scope, parts: list[Weight]) -> Projections:
        self._q = Projections(scope, parts[:1])
        return Projections(scope, parts[1:])
