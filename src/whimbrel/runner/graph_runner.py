"""Runs a function of a batch: eagerly, or by replaying a recording."""

import zlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, TypeVar

from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunks
from whimbrel.layers.tables import Tables
from whimbrel.ops.backend import Backend
from whimbrel.runner.adapter_slots import AdapterSlots
from whimbrel.runner.dp_sync import EAGER, PADDED, DpDecision, DpProposal, DpSync
from whimbrel.runner.inputs import InputBuffer, Inputs, Shape
from whimbrel.runner.microbatch import MicroBatchBuffer, choose_cut
from whimbrel.runner.page_tables import PageTables

T = TypeVar("T")

PLAIN_DECODE = "decode"
"""The key of a model's usual work on one token for each request, which takes any padding."""

WITH_PROMPTS = "prompts"
"""The key of its usual work on chunks from `pad_prompts`."""

_MOST_WITH_PROMPTS = 128  # recordings; each takes a few MB on a GPU


class GraphRunner:
    """Runs one model's forward passes, eagerly or from recorded graphs.

    Outputs are scratch: the next pass of any model overwrites them.
    """

    def __init__(
        self,
        ops: Backend,
        capacity: Capacity,
        tables: Tables,
        page_tables: PageTables,
        dp_sync: DpSync | None,
        usual: Callable[[Inputs], object],
        adapters: AdapterSlots | None = None,
    ) -> None:
        """With a `dp_sync`, the `usual` work also runs when only other replicas have tokens."""
        self.ops, self.capacity, self.dp_sync = ops, capacity, dp_sync
        self.tables, self.page_tables, self._adapters = tables, page_tables, adapters
        self._buffer = InputBuffer(ops, capacity, page_tables)
        self._recordings: dict[Hashable, Callable[[], Any]] = {}
        self.draft: GraphRunner | None = None
        self._prompt_shapes: set[Shape] = set()
        self._idle = partial(self._launch, Chunks(), usual, PLAIN_DECODE)
        if dp_sync:
            self._stage = dp_sync.add_stage(self._idle)
            self._micro_batches = MicroBatchBuffer(ops, capacity.max_num_seqs)

    def forget(self) -> None:
        """Drop all recordings, a draft's too. Each is made again when it is next needed."""
        self._recordings.clear()
        if self.draft:
            self.draft.forget()
        self.ops.forget_recordings()

    def padded_size(self, requests: int, rows: int = 1) -> int | None:
        """The size to pad `requests` of `rows` rows each to for replay; `None` to run eagerly."""
        size = self.ops.recorded_size(requests)
        return size and min(size, self.capacity.max_num_seqs, self.capacity.step_tokens // rows)

    def pad(self, chunks: Chunks, size: int, start: int = 0) -> Chunks:
        """Fill up to `size` with chunks that touch only the reserved page and request index."""
        return chunks.padded(size, self.capacity.max_num_seqs, start)

    def pad_prompts(self, chunks: Chunks) -> Chunks | None:
        """Pad a step with prompts for replay, or return `None` if it should run eagerly.

        Padding that samples comes first.
        """
        if self.dp_sync or chunks.targets:
            return None
        decodes = chunks.lengths.count(1)
        size = self.padded_size(decodes) if decodes else 0
        if size is None:
            return None
        used = len(chunks.tokens) + size - decodes
        total = self.ops.recorded_tokens(used)
        if total == used + 1:  # a chunk of one token would be a decode
            total = self.ops.recorded_tokens(used + 2)
        if not total or total > self.capacity.step_tokens or total - used > self.capacity.context:
            return None
        padded = chunks.padded_around(size - decodes, total - used, self.capacity.max_num_seqs)
        if len(self._prompt_shapes) < _MOST_WITH_PROMPTS:
            self._prompt_shapes.add(Shape.of(padded))
        return padded if Shape.of(padded) in self._prompt_shapes else None

    def run(self, chunks: Chunks, work: Callable[[Inputs], T]) -> T:
        """Call `work` eagerly on the inputs of `chunks`."""
        return self._launch(chunks, work, None, self._agree(chunks, None))

    def replay(self, chunks: Chunks, work: Callable[[Inputs], T], key: Hashable) -> T:
        """Replay `work` on padded chunks, recording it the first time.

        Calls with the same `key` must give the same `work`.
        """
        return self._launch(chunks, work, key, self._agree(chunks, key))

    def run_idle(self) -> None:
        """Take part in the other replicas' passes, in a step in which this one has no tokens."""
        decision = self._agree(Chunks(), PLAIN_DECODE)
        if decision and any(decision.whole.tokens):
            self._idle(decision)

    def _agree(self, chunks: Chunks, key: Hashable) -> DpDecision | None:
        if not self.dp_sync:
            return None
        forms: dict[Hashable, int] = {None: EAGER, PLAIN_DECODE: PADDED}
        form = forms[key] if key in forms else 2 + zlib.crc32(repr((key, chunks.lengths)).encode())
        proposal = DpProposal(len(chunks.tokens), _cut(chunks, key), form)
        return self.dp_sync.agree(self._stage, proposal)

    def _launch(
        self,
        chunks: Chunks,
        work: Callable[[Inputs], T],
        key: Hashable,
        decision: DpDecision | None,
    ) -> T:
        recorded = decision.whole.recorded if decision else key is not None
        if decision and recorded and key == PLAIN_DECODE:
            chunks = self.pad(chunks, decision.whole.tokens[0])
        keys = max(map(add, chunks.starts, chunks.lengths), default=1)
        self.tables.reach(keys + self.capacity.rope_switch)
        shape = self._buffer.fill(chunks)
        adapted = self._adapters and self._adapters.fill(chunks)
        splits = decision.micro_batches if decision else ()
        micro_batches = (
            self._micro_batches.fill(chunks, _cut(chunks, key), splits) if splits else ()
        )

        def bound() -> Callable[[], T]:
            spans = list(zip(chunks.starts, chunks.lengths, strict=True))
            known = (self.capacity.context, ()) if key else (keys, spans)
            queries = max(chunks.lengths, default=1)
            if key == WITH_PROMPTS:  # a replay may share the tokens out in another way
                queries = max(shape.tokens - shape.decodes, 1)
            inputs = self._buffer.inputs(shape, queries, *known)
            if decision:
                batch = replace(
                    inputs.batch, dp_metadata=decision.whole, micro_batches=micro_batches
                )
                inputs = replace(inputs, batch=batch)
            return partial(work, inputs)

        if not recorded:
            return bound()()
        if (key, shape, adapted) not in self._recordings:
            self._recordings[key, shape, adapted] = self.ops.record(bound())
        result: T = self._recordings[key, shape, adapted]()
        return result


def _cut(chunks: Chunks, key: Hashable) -> int:
    return choose_cut(chunks.lengths, may_divide=key is None)
