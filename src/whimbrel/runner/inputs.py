"""A step's integer inputs, which go to the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from operator import add
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE, GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunks
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch, GroupPages, OutputQueries
from whimbrel.ops.tensor import Tensor
from whimbrel.runner.page_tables import PageTables

_ALIGNMENT = 4  # elements: GPU kernels are compiled for 16-byte addresses


class Shape(NamedTuple):
    """A step's sizes. They fix where each column lies, so one recording serves all such steps."""

    tokens: int
    requests: int
    decodes: int
    samples: int
    targets: int

    @property
    def has_output_queries(self) -> bool:
        """Whether only some rows need logits, and each of those is its request's last."""
        return self.samples < self.tokens and not self.targets


@dataclass(frozen=True)
class Inputs:
    """The tensors of one forward pass, and of the sampling and scoring that follow it."""

    batch: Batch  # its output rows are those that sample, then those that are scored
    decode_indices: Tensor  # [decodes]
    sample_indices: Tensor  # [samples]
    sample_positions: Tensor  # [samples]
    targets: Tensor  # [targets]


class InputBuffer:
    """A lasting device buffer that holds one step's columns, end to end."""

    def __init__(self, ops: Backend, capacity: Capacity, page_tables: PageTables) -> None:
        self._ops, self._capacity, self._page_tables = ops, capacity, page_tables
        requests, tokens = capacity.max_num_seqs, capacity.step_tokens
        scoring = Shape(tokens, requests, requests, requests, tokens)
        sampling = Shape(tokens + 1, requests, requests, requests, 0)  # has output queries
        size = max(_offsets(self._lengths(shape))[-1] for shape in (scoring, sampling))
        self._buffer = ops.zeros((size,), np.int32)

    def fill(self, chunks: Chunks) -> Shape:
        """Write the columns for `chunks`, once the work before them is done."""
        req_indices, starts, lengths = chunks.req_indices, chunks.starts, chunks.lengths
        decodes = lengths.count(1)
        positions, owners = starts[:decodes], req_indices[:decodes]  # one for each token
        for index in range(decodes, len(chunks)):
            positions += range(starts[index], starts[index] + lengths[index])
            owners += [req_indices[index]] * lengths[index]
        places = positions  # in the caches
        if self._capacity.rope_switch:
            offsets = self._page_tables.position_offsets
            positions = [
                place + offsets[owner] for place, owner in zip(places, owners, strict=True)
            ]
        query_starts = list(accumulate(lengths, initial=0))
        sampled_rows = [end - 1 for end in compress(query_starts[1:], chunks.samples)]
        scored_rows: list[int] = []
        targets: list[int] = []
        for index, own in chunks.targets.items():
            scored_rows += range(query_starts[index], query_starts[index] + len(own))
            targets += own

        columns = [
            chunks.tokens,
            positions,
            query_starts,
            list(map(add, starts, lengths)),
            sampled_rows + scored_rows,
            req_indices[:decodes],
            list(compress(req_indices, chunks.samples)),
            [positions[row] for row in sampled_rows],
            targets,
        ]
        for group in self._capacity.groups:
            columns += self._group_columns(group, req_indices, owners, places)
        shape = Shape(len(positions), len(chunks), decodes, len(sampled_rows), len(targets))
        if shape.has_output_queries:
            columns += self._output_columns(chunks)
        flat = array("i")
        for column in columns:
            flat.fromlist(column + [0] * (-len(column) % _ALIGNMENT))
        self._ops.write(self._buffer[: len(flat)], np.frombuffer(flat, np.int32))
        return shape

    def inputs(
        self, shape: Shape, max_queries: int, max_keys: int, spans: Sequence[tuple[int, int]] = ()
    ) -> Inputs:
        """Views of the buffer, as `fill` lays it out for `shape`."""
        lengths = self._lengths(shape)
        views = (
            self._buffer[at : at + n] for at, n in zip(_offsets(lengths), lengths, strict=False)
        )
        tokens, positions, query_starts, key_lengths, rows = (next(views) for _ in range(5))
        sampling = [next(views) for _ in range(4)]
        groups = {}
        for group in self._capacity.groups:
            slots, page_starts, own_lengths = (next(views) for _ in range(3))
            pages = GroupPages(slots, page_starts, self._page_tables[group.kind].device)
            if group.kind == "encoder":
                pages = pages._replace(key_lengths=own_lengths, max_keys=group.length)
            groups[group.kind] = pages
        output_queries = None
        if shape.has_output_queries:
            starts, ends, *tables = views
            by_kind = dict(zip(groups, tables, strict=True))
            output_queries = OutputQueries(sampling[2], starts, ends, by_kind)
        every_row = shape.samples == shape.tokens and not shape.targets
        batch = Batch(
            tokens=tokens,
            positions=positions,
            slots=groups["full"].slots,
            query_starts=query_starts,
            key_lengths=key_lengths,
            page_starts=groups["full"].page_starts,
            pages=groups["full"].pages,
            output_rows=None if every_row else rows,
            decodes=shape.decodes,
            max_queries=max_queries,
            max_keys=max_keys,
            spans=tuple(spans),
            groups=groups,
            output_queries=output_queries,
        )
        return Inputs(batch, *sampling)

    def _group_columns(
        self, group: GroupCapacity, req_indices: list[int], owners: list[int], positions: list[int]
    ) -> list[list[int]]:
        """The `slots`, `page_starts` and `key_lengths` of one `GroupPages`."""
        table, size = self._page_tables[group.kind], self._capacity.page_size
        pages, width = table.host.data, table.width  # a memoryview is quicker to index
        page_starts = [req_index * width for req_index in req_indices]
        if group.kind in ("full", "window"):
            slots = [
                pages[owner * width + position // size] * size + position % size
                for owner, position in zip(owners, positions, strict=True)
            ]
        else:
            slots = [pages[owner * width] for owner in owners]
        key_lengths = []
        if group.kind == "encoder":  # padding has no keys
            key_lengths = [0 if pages[at] == RESERVED_PAGE else group.length for at in page_starts]
        return [slots, [*page_starts, 0], key_lengths]

    def _output_columns(self, chunks: Chunks) -> list[list[int]]:
        """The `query_starts`, `key_lengths` and each group's `page_starts` of `OutputQueries`."""
        owners = list(compress(chunks.req_indices, chunks.samples))
        ends = compress(map(add, chunks.starts, chunks.lengths), chunks.samples)
        widths = (self._page_tables[group.kind].width for group in self._capacity.groups)
        tables = ([*(owner * width for owner in owners), 0] for width in widths)
        return [list(range(len(owners) + 1)), list(ends), *tables]

    def _lengths(self, shape: Shape) -> list[int]:
        """The length of each column in `fill`."""
        tokens, requests, decodes, samples, targets = shape
        lengths = [tokens, tokens, requests + 1, requests, samples + targets]
        lengths += [decodes, samples, samples, targets]
        for group in self._capacity.groups:
            lengths += [tokens, requests + 1, requests if group.kind == "encoder" else 0]
        if shape.has_output_queries:
            lengths += [samples + 1, samples] + [samples + 1] * len(self._capacity.groups)
        return lengths


def _offsets(lengths: Sequence[int]) -> list[int]:
    return list(accumulate((n + -n % _ALIGNMENT for n in lengths), initial=0))
