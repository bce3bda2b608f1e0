"""The token embedding and the LM head, which may be tied."""

from functools import partial

import numpy as np

from whimbrel.layers.scope import Scope
from whimbrel.ops.tensor import Tensor
from whimbrel.ops.weights import Dense, Packed, Source, Weight

_ALIGNMENT = 16  # of each rank's range of token ids


class Vocabulary:
    """The embedding and the LM head, each `[vocab, hidden]`, sharded over ranks by token id.

    A tied model may store either matrix, or both. Adapters change each of the two by itself.
    """

    def __init__(
        self, embedding: Scope, head: Scope, size: int, hidden: int, *, tied: bool
    ) -> None:
        self._ops, self._group, self._size = embedding.ops, embedding.ranks.replica, size
        self._span = self._group.place.span(size, _ALIGNMENT)
        shape, ids = (size, hidden), np.arange(size)[self._span]
        self._table_lora, self._head_lora = (
            each.adapters.add_site(each.ops, [Source(each.name, shape, ids)], hidden)
            for each in (embedding, head)
        )
        pack = partial(pack_vocabulary, embedding)
        read = partial(Scope.matrix, rows=size, columns=hidden, outputs=self._span)
        journal = embedding.journal
        tied = tied and head.name not in journal.own_heads  # as the first build found
        if tied and not (embedding.is_stored and head.is_stored):
            self.table = self.head = pack(read(head if head.is_stored else embedding))
            journal.tied_heads[embedding.name] = head.name
            return
        first, last = read(embedding), read(head)
        self.table, is_copy = pack(first), tied and _is_same_matrix(first, last)
        del first  # unmaps it, which lowers the peak
        self.head = self.table if is_copy else pack(last)
        if is_copy:
            journal.tied_heads[embedding.name] = head.name
        else:
            journal.own_heads.add(head.name)

    def embed(self, tokens: Tensor, scale: float = 1.0) -> Tensor:
        """Look up int32 `[tokens]` → `[tokens, hidden]`."""
        return self._group.look_up(tokens, self._span, partial(self._find, scale=scale))

    def logits(self, hidden: Tensor, scale: float = 1.0, soft_cap: float | None = None) -> Tensor:
        """Apply the LM head: `[rows, hidden]` → float32 `[rows, vocab]`."""
        own = self._ops.linear.logits(hidden, self.head, scale, soft_cap)
        if (lora := self._head_lora) and lora.slots is not None:
            assert soft_cap is None, "a head whose logits are capped is given no room for adapters"
            self._ops.lora.add(hidden, lora.stack, lora.slots, own, scale)
        return self._group.join(own, self._size, _ALIGNMENT)

    def _find(self, ids: Tensor, scale: float) -> Tensor:
        rows = self._ops.linear.embed(ids, self.table, scale)
        if (lora := self._table_lora) and lora.slots is not None:
            self._ops.lora.add_embedding(ids, lora.stack, lora.slots, rows, scale)
        return rows


def pack_vocabulary(scope: Scope, weight: Weight) -> Packed:
    """Pack an embedding or an LM head, in at least 8 bits if it is quantised at load."""
    # Four bits here would cost as much accuracy as in all the other layers together.
    quantization = "int8" if scope.quantization == "int4" else scope.quantization
    return scope.ops.linear.pack([weight], quantization=quantization)


def _is_same_matrix(first: Weight, last: Weight) -> bool:
    if not (isinstance(first, Dense) and isinstance(last, Dense)) or last.bias is not None:
        return False
    pairs = zip(first.values.view(np.uint8), last.values.view(np.uint8), strict=True)
    return first.kind == last.kind and all(a.tobytes() == b.tobytes() for a, b in pairs)
