"""Runs a function of a batch: eagerly, or by replaying a recording."""

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunk
from whimbrel.layers.tables import Tables
from whimbrel.ops.backend import Backend
from whimbrel.runner.halves import HalfBuffer, choose_cut
from whimbrel.runner.inputs import InputBuffer, Inputs, padding_chunk
from whimbrel.runner.lockstep import EAGER, STRETCHY, Agreement, Lockstep, Wish

T = TypeVar("T")

PLAIN_DECODE = "decode"
"""The key of a network's usual work on one token for each request, which takes any padding."""


class Passes:
    """Those of one network. A pass's result lasts until the next one of any network starts."""

    def __init__(
        self,
        ops: Backend,
        capacity: Capacity,
        tables: Tables,
        lockstep: Lockstep | None,
        usual: Callable[[Inputs], object],
    ) -> None:
        """With a `lockstep`, the `usual` work also runs when only other replicas have tokens."""
        self.ops, self.capacity, self.tables, self.lockstep = ops, capacity, tables, lockstep
        self._buffer = InputBuffer(ops, capacity)
        self._recordings: dict[Hashable, Callable[[], Any]] = {}
        self._idle = partial(self._launch, [], usual, PLAIN_DECODE)
        if lockstep:
            self._stage = lockstep.add_stage(self._idle)
            self._halves = HalfBuffer(ops, capacity.max_num_seqs)

    def padded_size(self, requests: int, rows: int = 1) -> int | None:
        """The requests of `rows` rows each that a recording has room for, if there is one."""
        size = self.ops.recorded_size(requests)
        return size and min(size, self.capacity.max_num_seqs, self.capacity.step_tokens // rows)

    def run(self, chunks: Sequence[Chunk], work: Callable[[Inputs], T]) -> T:
        return self._launch(chunks, work, None, self._meet(chunks, None))

    def replay(self, chunks: Sequence[Chunk], work: Callable[[Inputs], T], key: Hashable) -> T:
        """For chunks of one length. Calls with the same `key` must give the same `work`."""
        return self._launch(chunks, work, key, self._meet(chunks, key))

    def rest(self) -> None:
        """In a step in which this replica has nothing to run."""
        agreement = self._meet([], PLAIN_DECODE)
        if agreement and any(agreement.whole.tokens):
            self._idle(agreement)

    def _meet(self, chunks: Sequence[Chunk], key: Hashable) -> Agreement | None:
        if not self.lockstep:
            return None
        lengths = [len(chunk.tokens) for chunk in chunks]
        forms: dict[Hashable, int] = {None: EAGER, PLAIN_DECODE: STRETCHY}
        form = forms[key] if key in forms else 2 + zlib.crc32(repr((key, lengths)).encode())
        return self.lockstep.meet(self._stage, Wish(sum(lengths), _cut(chunks, key), form))

    def _launch(
        self,
        chunks: Sequence[Chunk],
        work: Callable[[Inputs], T],
        key: Hashable,
        agreement: Agreement | None,
    ) -> T:
        recorded = agreement.whole.recorded if agreement else key is not None
        if agreement and recorded and key == PLAIN_DECODE:
            missing = agreement.whole.tokens[0] - len(chunks)
            chunks = [*chunks, *[padding_chunk(self.capacity)] * missing]
        spans = [(chunk.start, len(chunk.tokens)) for chunk in chunks]
        queries, keys = max((new for _, new in spans), default=1), max(map(sum, spans), default=1)
        self.tables.reach(keys)
        shape = self._buffer.fill(chunks)
        splits = agreement.halves if agreement else ()
        halves = self._halves.fill(chunks, _cut(chunks, key), splits) if splits else ()

        def bound() -> Callable[[], T]:
            known = (self.capacity.context, ()) if key else (keys, spans)
            inputs = self._buffer.inputs(shape, queries, *known)
            if agreement:
                batch = replace(inputs.batch, spread=agreement.whole, halves=halves)
                inputs = replace(inputs, batch=batch)
            return partial(work, inputs)

        if not recorded:
            return bound()()
        if (key, shape) not in self._recordings:
            self._recordings[key, shape] = self.ops.record(bound())
        result: T = self._recordings[key, shape]()
        return result


def _cut(chunks: Sequence[Chunk], key: Hashable) -> int:
    return choose_cut([len(chunk.tokens) for chunk in chunks], may_divide=key is None)
