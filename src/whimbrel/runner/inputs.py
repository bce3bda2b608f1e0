"""A step's integer inputs, which go to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE, GroupCapacity
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunks
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch, GroupPages, OutputQueries
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.runner.page_tables import PageTables

_ALIGNMENT = 4  # elements: GPU kernels are compiled for 16-byte addresses

_Column = Array | list[int]


class Shape(NamedTuple):
    """A step's sizes. They fix where each column lies, so one recording serves all such steps."""

    tokens: int
    requests: int
    decodes: int
    samples: int
    targets: int

    @classmethod
    def of(cls, chunks: Chunks) -> Self:
        lengths, targets = chunks.lengths, sum(map(len, chunks.targets.values()))
        return cls(len(chunks.tokens), len(lengths), lengths.count(1), sum(chunks.samples), targets)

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
        requests, tokens = 2 * capacity.max_num_seqs + 1, capacity.largest_step  # with padding
        scoring = Shape(tokens, requests, requests, requests, tokens)
        sampling = Shape(tokens + 1, requests, requests, requests, 0)  # has output queries
        size = max(_offsets(self._lengths(shape))[-1] for shape in (scoring, sampling))
        self._buffer = ops.zeros((size,), np.int32)

    def fill(self, chunks: Chunks) -> Shape:
        """Write the columns for `chunks`, once the work before them is done."""
        given = chunks.req_indices, chunks.starts, chunks.lengths, chunks.samples
        req_indices, starts, lengths, samples = np.array(given, np.intp)
        query_ends, key_lengths = lengths.cumsum(), starts + lengths
        # These three have an entry for each token.
        owners = req_indices.repeat(lengths)
        places = np.arange(len(owners)) + (key_lengths - query_ends).repeat(lengths)  # in caches
        positions = self._page_tables.positions(owners, places)

        (sampled,) = samples.nonzero()
        sampled_rows, sampled_indices = query_ends[sampled] - 1, req_indices[sampled]
        scored_rows: list[int] = []
        targets: list[int] = []
        for index, own in chunks.targets.items():
            first = query_ends[index] - lengths[index]
            scored_rows += range(first, first + len(own))
            targets += own
        shape = Shape.of(chunks)

        columns: list[_Column] = [
            chunks.tokens,
            positions,
            np.concatenate(([0], query_ends)),
            key_lengths,
            np.concatenate((sampled_rows, scored_rows)),
            req_indices[: shape.decodes],
            sampled_indices,
            positions[sampled_rows],
            targets,
        ]
        for group in self._capacity.groups:
            columns += self._group_columns(group, req_indices, owners, places)
        if shape.has_output_queries:
            columns += self._output_columns(sampled_indices, key_lengths[sampled])
        *offsets, size = _offsets(self._lengths(shape))
        flat = np.zeros(size, np.int32)
        for at, column in zip(offsets, columns, strict=True):
            flat[at : at + len(column)] = column
        self._ops.write(self._buffer[:size], flat)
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
        self, group: GroupCapacity, req_indices: Array, owners: Array, places: Array
    ) -> list[_Column]:
        """The `slots`, `page_starts` and `key_lengths` of one `GroupPages`."""
        table, size = self._page_tables[group.kind], self._capacity.page_size
        page_starts = req_indices * table.width
        if group.kind in ("full", "window"):
            pages, rows = divmod(places, size)
            slots = table.host[owners * table.width + pages] * size + rows
        else:
            slots = table.host[owners * table.width]
        key_lengths: _Column = []
        if group.kind == "encoder":  # padding has no keys
            key_lengths = np.where(table.host[page_starts] == RESERVED_PAGE, 0, group.length)
        return [slots, page_starts, key_lengths]

    def _output_columns(self, req_indices: Array, key_lengths: Array) -> list[_Column]:
        """The `query_starts`, `key_lengths` and each group's `page_starts` of `OutputQueries`."""
        widths = (self._page_tables[group.kind].width for group in self._capacity.groups)
        return [np.arange(len(req_indices) + 1), key_lengths, *(req_indices * w for w in widths)]

    def _lengths(self, shape: Shape) -> list[int]:
        """The room for each column in `fill`. What a column leaves of it is zero."""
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
