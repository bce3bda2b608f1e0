"""A step's integers, sent to the device in one copy."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.core.step import Chunk
from whimbrel.ops.backend import Backend
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import Tensor

_ALIGNMENT = 4  # elements: GPU kernels are compiled for 16-byte addresses
_NOBODY = Request(-1, [0], SamplingParams())


class Shape(NamedTuple):
    """Fixes where each column lies in the buffer, so a recording serves all steps of its shape."""

    tokens: int
    requests: int
    decodes: int
    samples: int
    targets: int


@dataclass(frozen=True)
class Inputs:
    batch: Batch  # its output rows are those that sample, then those that are scored
    decode_indices: Tensor  # [decodes]
    sample_indices: Tensor  # [samples]
    sample_positions: Tensor  # [samples]
    targets: Tensor  # [targets]


def padding_chunk(capacity: Capacity, tokens: int = 1, start: int = 0) -> Chunk:
    """It touches only the reserved pages and seat."""
    pages = [RESERVED_PAGE] * capacity.pages_for(start + tokens)
    return Chunk(_NOBODY, capacity.max_num_seqs, start, [0] * tokens, pages, True, [], pages)


def source_pages(capacity: Capacity, req_index: int) -> range:
    """Where the encoder's output for the request in `req_index` is kept."""
    each = capacity.pages_for(capacity.source_length)
    return range(req_index * each, (req_index + 1) * each)


class InputBuffer:
    """A second pool's slots and pages, or an encoder's, travel in a copy of their own."""

    def __init__(self, ops: Backend, capacity: Capacity) -> None:
        self._ops, self._capacity = ops, capacity
        requests, tokens = capacity.max_num_seqs, capacity.step_tokens
        tables = requests * capacity.pages_for(max(capacity.context, capacity.source_length))
        size = _offsets(_lengths(Shape(tokens, requests, requests, requests, tokens)))[-1] + tables
        self._buffer = ops.zeros((size,), np.int32)
        self._recent = ops.zeros((size if capacity.window else 0,), np.int32)
        self._sources = ops.zeros((size if capacity.source_length else 0,), np.int32)

    def fill(self, chunks: Sequence[Chunk]) -> Shape:
        tokens: list[int] = []
        positions: list[int] = []
        scored: list[int] = []
        query_starts = [0]
        for chunk in chunks:
            scored += range(len(tokens), len(tokens) + len(chunk.targets))
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            query_starts.append(len(tokens))
        slots, page_starts, pages = self._places(chunks, [chunk.pages for chunk in chunks])
        if self._capacity.window:
            recent_slots, _, recent = self._places(chunks, [chunk.recent for chunk in chunks])
            self._write(self._recent, [recent_slots], recent)
        if self._capacity.source_length:
            self._fill_sources(chunks)

        req_indices = [chunk.req_index for chunk in chunks]
        last_rows = [end - 1 for end in query_starts[1:]]
        sampling = [i for i, chunk in enumerate(chunks) if chunk.samples]
        decodes = sum(len(chunk.tokens) == 1 for chunk in chunks)
        columns = (
            tokens,
            positions,
            slots,
            query_starts,
            [positions[row] + 1 for row in last_rows],
            page_starts,
            [last_rows[i] for i in sampling] + scored,
            req_indices[:decodes],
            [req_indices[i] for i in sampling],
            [positions[last_rows[i]] for i in sampling],
            [target for chunk in chunks for target in chunk.targets],
        )
        self._write(self._buffer, columns, pages)
        return Shape(len(tokens), len(req_indices), decodes, len(sampling), len(scored))

    def _places(
        self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]
    ) -> tuple[list[int], list[int], Sequence[int]]:
        """A batch's slots, page starts and pages."""
        size = self._capacity.page_size
        slots: list[int] = []
        pages = array("i")
        starts = [0]
        for chunk, table in zip(chunks, tables, strict=True):
            span = range(chunk.start, chunk.start + len(chunk.tokens))
            slots += [table[p // size] * size + p % size for p in span]
            pages.extend(table[: -(-span.stop // size)])
            starts.append(len(pages))
        return slots, starts, pages

    def _fill_sources(self, chunks: Sequence[Chunk]) -> None:
        capacity = self._capacity
        tables = [source_pages(capacity, c.req_index) if c.request.source else () for c in chunks]
        lengths = [capacity.source_length if table else 0 for table in tables]
        starts = list(accumulate(map(len, tables), initial=0))
        self._write(self._sources, [lengths, starts], [page for table in tables for page in table])

    def _write(self, buffer: Tensor, columns: Sequence[list[int]], pages: Sequence[int]) -> None:
        flat = array("i")
        for column in columns:
            flat.fromlist(column + [0] * (-len(column) % _ALIGNMENT))
        flat.extend(pages)
        self._ops.write(buffer[: len(flat)], np.frombuffer(flat, np.int32))

    def inputs(
        self, shape: Shape, max_queries: int, max_keys: int, spans: Sequence[tuple[int, int]] = ()
    ) -> Inputs:
        """Views of the buffers, as `fill` lays them out for `shape`."""
        *views, pages = _cut(self._buffer, _lengths(shape))
        tokens, positions, slots, query_starts, key_lengths, page_starts, rows, *rest = views
        every_row = shape.samples == shape.tokens and not shape.targets
        batch = Batch(
            tokens=tokens,
            positions=positions,
            slots=slots,
            query_starts=query_starts,
            key_lengths=key_lengths,
            page_starts=page_starts,
            pages=pages,
            output_rows=None if every_row else rows,
            decodes=shape.decodes,
            max_queries=max_queries,
            max_keys=max_keys,
            spans=tuple(spans),
        )
        if self._capacity.window:
            slots, pages = _cut(self._recent, [shape.tokens])
            batch = replace(batch, recent=replace(batch, slots=slots, pages=pages))
        if length := self._capacity.source_length:
            lengths, starts, pages = _cut(self._sources, [shape.requests, shape.requests + 1])
            keys = replace(batch, key_lengths=lengths, page_starts=starts, pages=pages)
            batch = replace(batch, sources=replace(keys, max_keys=length))
        return Inputs(batch, *rest)


def _lengths(shape: Shape) -> tuple[int, ...]:
    """Of the columns in `InputBuffer.fill`. The page tables follow them."""
    tokens, requests, decodes, samples, targets = shape
    batch = (tokens, tokens, tokens, requests + 1, requests, requests + 1, samples + targets)
    return *batch, decodes, samples, samples, targets


def _offsets(lengths: Sequence[int]) -> list[int]:
    return list(accumulate((n + -n % _ALIGNMENT for n in lengths), initial=0))


def _cut(buffer: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    """Columns of these lengths, and then all the rest."""
    *starts, end = _offsets(lengths)
    return [
        *(buffer[start : start + n] for start, n in zip(starts, lengths, strict=True)),
        buffer[end:],
    ]
