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
from whimbrel.runner.dp_sync import EAGER, PADDED, DpDecision, DpProposal, DpSync
from whimbrel.runner.inputs import InputBuffer, Inputs, padding_chunk
from whimbrel.runner.microbatch import MicroBatchBuffer, choose_cut

T = TypeVar("T")

PLAIN_DECODE = "decode"
"""The key of a network's usual work on one token for each request, which takes any padding."""


class GraphRunner:
    """Those of one network. A pass's result lasts until the next one of any network starts."""

    def __init__(
        self,
        ops: Backend,
        capacity: Capacity,
        tables: Tables,
        dp_sync: DpSync | None,
        usual: Callable[[Inputs], object],
    ) -> None:
        """With a `dp_sync`, the `usual` work also runs when only other replicas have tokens."""
        self.ops, self.capacity, self.tables, self.dp_sync = ops, capacity, tables, dp_sync
        self._buffer = InputBuffer(ops, capacity)
        self._recordings: dict[Hashable, Callable[[], Any]] = {}
        self._idle = partial(self._launch, [], usual, PLAIN_DECODE)
        if dp_sync:
            self._stage = dp_sync.add_stage(self._idle)
            self._micro_batches = MicroBatchBuffer(ops, capacity.max_num_seqs)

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
        decision = self._meet([], PLAIN_DECODE)
        if decision and any(decision.whole.tokens):
            self._idle(decision)

    def _meet(self, chunks: Sequence[Chunk], key: Hashable) -> DpDecision | None:
        if not self.dp_sync:
            return None
        lengths = [len(chunk.tokens) for chunk in chunks]
        forms: dict[Hashable, int] = {None: EAGER, PLAIN_DECODE: PADDED}
        form = forms[key] if key in forms else 2 + zlib.crc32(repr((key, lengths)).encode())
        return self.dp_sync.meet(self._stage, DpProposal(sum(lengths), _cut(chunks, key), form))

    def _launch(
        self,
        chunks: Sequence[Chunk],
        work: Callable[[Inputs], T],
        key: Hashable,
        decision: DpDecision | None,
    ) -> T:
        recorded = decision.whole.recorded if decision else key is not None
        if decision and recorded and key == PLAIN_DECODE:
            missing = decision.whole.tokens[0] - len(chunks)
            chunks = [*chunks, *[padding_chunk(self.capacity)] * missing]
        spans = [(chunk.start, len(chunk.tokens)) for chunk in chunks]
        queries, keys = max((new for _, new in spans), default=1), max(map(sum, spans), default=1)
        self.tables.reach(keys)
        shape = self._buffer.fill(chunks)
        splits = decision.micro_batches if decision else ()
        micro_batches = (
            self._micro_batches.fill(chunks, _cut(chunks, key), splits) if splits else ()
        )

        def bound() -> Callable[[], T]:
            known = (self.capacity.context, ()) if key else (keys, spans)
            inputs = self._buffer.inputs(shape, queries, *known)
            if decision:
                batch = replace(
                    inputs.batch, dp_metadata=decision.whole, micro_batches=micro_batches
                )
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
