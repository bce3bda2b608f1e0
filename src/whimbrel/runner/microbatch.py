"""Two-batch overlap: one micro-batch computes while the other's rows travel to their experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from whimbrel.core.step import Chunks
from whimbrel.models import Model
from whimbrel.models.base import Tap
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch, DpMetadata, GroupPages, MicroBatch
from whimbrel.ops.tensor import Tensor

_IMBALANCE = 0.02  # of the tokens, beyond which a prompt is cut rather than kept whole


def choose_cut(lengths: Sequence[int], *, may_divide: bool) -> int:
    """The number of tokens in the first micro-batch. Only with `may_divide` is a chunk split."""
    if not may_divide:
        return sum(lengths[: len(lengths) // 2])
    total = sum(lengths)
    border = min(accumulate(lengths, initial=0), key=lambda end: (abs(2 * end - total), -end))
    return border if abs(border - total / 2) <= _IMBALANCE * total else total // 2


class MicroBatchBuffer:
    """A lasting device buffer for the columns that micro-batches cannot slice from their batch."""

    def __init__(self, ops: Backend, max_num_seqs: int) -> None:
        self._ops, self._table = ops, ops.zeros((4, max_num_seqs + 4 - max_num_seqs % 4), np.int32)

    def fill(
        self, chunks: Chunks, cut: int, dp_metadatas: Sequence[DpMetadata]
    ) -> tuple[MicroBatch, ...]:
        """Split `chunks` after `cut` tokens, and send both parts' columns to the device."""
        starts = list(accumulate(chunks.lengths, initial=0))
        table, micro_batches = np.zeros(self._table.shape, np.int32), []
        for row, low, high, dp_metadata in zip(
            (0, 2), (0, cut), (cut, starts[-1]), dp_metadatas, strict=True
        ):
            own = [i for i in range(len(chunks)) if max(starts[i], low) < min(starts[i + 1], high)]
            ends = [min(starts[i + 1], high) for i in own]
            spans = []
            for i, end in zip(own, ends, strict=True):
                skipped = max(low - starts[i], 0)
                spans.append((chunks.starts[i] + skipped, end - starts[i] - skipped))
            table[row, 1 : len(own) + 1] = [end - low for end in ends]
            table[row + 1, : len(own)] = [sum(span) for span in spans]
            requests = slice(own[0], own[-1] + 1) if own else slice(0, 0)
            columns = self._table[row, : len(own) + 1], self._table[row + 1, : len(own)]
            micro_batches.append(
                MicroBatch(slice(low, high), requests, *columns, tuple(spans), dp_metadata)
            )
        self._ops.write(self._table, table)
        return tuple(micro_batches)


class Overlapped(Model):
    """Runs a model once for each micro-batch, taking turns. The first is ahead in every layer."""

    def __init__(self, model: Model, ops: Backend, interleave: Callable[..., None]) -> None:
        self._model, self._ops, self._interleave = model, ops, interleave

    def __call__(self, batch: Batch, tap: Tap | None = None) -> Tensor:
        if not batch.micro_batches:
            return self._model(batch)
        ops, states = self._ops, []

        def run(micro_batch: MicroBatch) -> None:
            states.append((micro_batch.tokens, self._model(_cut(batch, micro_batch))))

        self._interleave(*(partial(run, micro_batch) for micro_batch in batch.micro_batches))
        hidden = ops.tensor.scratch(batch.tokens.shape[0], states[0][1].shape[1])
        for tokens, state in states:
            ops.tensor.put_rows(state, hidden[tokens])
        rows = batch.output_rows
        return hidden if rows is None else ops.tensor.take_rows(hidden, rows)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)


def _cut(batch: Batch, micro_batch: MicroBatch) -> Batch:
    tokens, requests = micro_batch.tokens, micro_batch.requests
    starts = slice(requests.start, requests.stop + 1)
    groups = {  # models with an encoder run on one rank, so no group has lengths of its own
        kind: GroupPages(group.slots[tokens], group.page_starts[starts], group.pages)
        for kind, group in batch.groups.items()
    }
    return replace(
        batch,
        tokens=batch.tokens[tokens],
        positions=batch.positions[tokens],
        slots=batch.slots[tokens],
        masks=None if batch.masks is None else batch.masks[tokens],
        query_starts=micro_batch.query_starts,
        key_lengths=micro_batch.key_lengths,
        page_starts=batch.page_starts[starts],
        output_rows=None,
        decodes=len(range(batch.decodes)[requests]),
        spans=micro_batch.spans if batch.spans else (),
        groups=groups,
        dp_metadata=micro_batch.dp_metadata,
        micro_batches=(),
    )
