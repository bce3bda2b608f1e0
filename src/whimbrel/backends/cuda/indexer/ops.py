"""Launches the kernels that encode the indexer's vectors, and its logits and top-k."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.entries import HEADS, store_entries, vector_of
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.indexer.kernels import indexer, selection
from whimbrel.backends.cuda.kernels import entries
from whimbrel.backends.cuda.key_ranges import as_argument, paging
from whimbrel.backends.pytorch.key_ranges import some_tokens
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import Columns, IndexerOps, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import SCALE_BYTES, PartialRope
from whimbrel.ops.norm import Norm

_SCRATCH_BYTES = 2**29

_ALIGNMENT = 32  # columns

_MOST_LISTED = 16384  # keys that the top-k holds in registers


@dataclass
class CudaIndexer(IndexerOps):
    gpu: Gpu
    page_size: int

    def index_queries(
        self,
        q: Tensor,
        weights: Tensor,
        positions: Tensor,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Tensor]:
        gpu, (tokens, heads, width) = self.gpu, q.shape
        values = gpu.empty(tokens, heads, format.value_bytes, dtype=torch.uint8)
        exponents = gpu.empty(tokens, heads, SCALE_BYTES, dtype=torch.uint8)
        folded = gpu.empty(tokens, heads)
        gpu.launch(
            entries.index_queries, (tokens, blocks(heads, HEADS)), q, weights, positions,
            rope.cos_sin, values, exponents.view(torch.int32), folded,
            heads, *q.stride()[:2], weights.stride(0), format.value_bytes, *map(float, scales),
            vector_of(width, rope, format), HEADS, enable_fp_fusion=False,
        )  # fmt: skip
        return IndexVectors(values, exponents if format.encoding == "mxfp4" else None), folded

    def store_index_keys(
        self,
        x: Tensor,
        norm: Norm,
        rope: PartialRope,
        format: IndexFormat,
        keys: IndexVectors,
        batch: Batch,
        ratio: int = 1,
    ) -> None:
        assert keys.scales is not None
        stored = keys.values, keys.scales.view(torch.int32)
        store_entries(self.gpu, self.page_size, x, norm, rope, *stored, batch, ratio, format)

    def index_logits(self, operands: IndexOperands, columns: Columns) -> Tensor:
        out = self.gpu.empty(len(operands.weights), columns.count)
        if columns.clean:
            out.fill_(-torch.inf)
        _fill(self.gpu, _prepared(self.gpu, operands, columns), columns, out)
        return out

    def select(self, operands: IndexOperands, count: int) -> Tensor:
        """Select the top keys a few rows at a time, which bounds the memory for logits."""
        gpu, tokens, ranges = self.gpu, len(operands.weights), operands.ranges
        columns = Columns(blocks(max(ranges.limit, 1), _ALIGNMENT) * _ALIGNMENT)
        q, weights, keys, format, _ = _prepared(gpu, operands, columns)
        listed = min(max(2 * power_of_two(count), 1024), _MOST_LISTED)
        most = max(_SCRATCH_BYTES // (4 * (columns.count + listed)) // _ALIGNMENT, 1) * _ALIGNMENT
        scratch = gpu.empty(min(tokens, most), columns.count)
        lists = gpu.empty(len(scratch), listed, dtype=torch.int32)
        marks = gpu.empty(len(scratch), columns.count // _ALIGNMENT, dtype=torch.int32)
        out = gpu.empty(tokens, count, dtype=torch.int32)
        for first in range(0, tokens, most):
            rows = slice(first, min(first + most, tokens))
            part = some_tokens(ranges, rows)
            if ranges.limit > count:
                exponents = None if q.scales is None else q.scales[rows]
                queries = IndexVectors(q.values[rows], exponents), weights[rows]
                _fill(gpu, IndexOperands(*queries, keys, format, part), columns, scratch)
            gpu.launch(
                selection.select, (rows.stop - first,), scratch, as_argument(part), marks, lists,
                out[rows], columns.count, count, listed, num_warps=tuning.selection_warps(listed),
            )  # fmt: skip
        return out


def _is_block_scaled(gpu: Gpu, format: IndexFormat) -> bool:
    """Whether block-scaled instructions multiply this format. They take 64 values at a time."""
    return "block_scaled" in gpu.features and format.encoding != "float32" and format.width >= 64


def _prepared(gpu: Gpu, operands: IndexOperands, columns: Columns) -> IndexOperands:
    """Unless the GPU multiplies MXFP4, convert such queries to FP8, and keys that many will read.

    The result's `format` is that of its keys.
    """
    q, weights, keys, format, ranges = operands
    weights, queries = weights.contiguous(), q.values.contiguous()
    if format.encoding != "mxfp4":
        return IndexOperands(IndexVectors(queries, None), weights, keys, format, ranges)
    assert q.scales is not None and keys.scales is not None
    if _is_block_scaled(gpu, format):
        return IndexOperands(
            IndexVectors(queries, q.scales.contiguous()), weights, keys, format, ranges
        )
    codes, folded = _widen(gpu, queries.flatten(0, 1), q.scales.flatten(0, 1), weights)
    if ranges.tables is None and columns.blocks is None:
        values, scales = _widen(gpu, keys.values[0], keys.scales[0], None)
        keys = IndexVectors(values[None], scales[None, :, None].view(torch.uint8))
        format = replace(format, encoding="fp8")
    q = IndexVectors(codes.view(*weights.shape, format.width), None)
    return IndexOperands(q, folded.view(weights.shape), keys, format, ranges)


def _widen(
    gpu: Gpu, packed: Tensor, exponents: Tensor, factors: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, width, words = len(packed), 2 * packed.shape[1], exponents.view(torch.int32)
    codes, scales = gpu.empty(count, width, dtype=torch.uint8), gpu.empty(count)
    gpu.launch(
        indexer.widen_mxfp4, (blocks(count, 64),), packed, words, factors, codes, scales,
        count, packed.stride(0), words.stride(0), width, 64,
    )  # fmt: skip
    return codes, scales


def _fill(gpu: Gpu, operands: IndexOperands, columns: Columns, out: Tensor) -> None:
    """Write the logits of `operands`, which come from `_prepared`, to `out`."""
    (queries, exponents), weights, keys, format, ranges = operands
    assert keys.scales is not None
    (tokens, heads), values, scales = weights.shape, keys.values, keys.scales.view(torch.int32)
    if not (tokens and ranges.limit and columns.count):
        return
    if format.encoding == "float32":
        queries, values = queries.view(torch.float32), values.view(torch.float32)
    alone = columns.blocks is not None or ranges.masks is not None
    run = 1 if alone else tokens if ranges.tables is None else ranges.run
    exact, (_, entries, size) = format.encoding == "float32", values.shape
    fits = (
        not (alone or exact)
        and not any(each % 16 for each in (values.data_ptr(), *values.stride()[:2]))
        and size >= 32
        and scales.stride(1) == 1
        and (ranges.tables is None or entries >= 64)  # a tile's keys lie in one page
    )
    rule = dispatch.choose(gpu, "index_logits", tokens, specialised=fits)
    tile = rule.tile(gpu, heads, tokens, run, exact)
    tile = tile._replace(splits=max(min(tile.splits, columns.count // 512), 1))
    if rule.kernel == "hopper_index_logits":
        from whimbrel.backends.cuda.indexer import hopper

        hopper.index_logits(gpu, queries, weights, values, scales, ranges, columns, out, tile)
        return
    tiles, splits = blocks(tokens, tile.tokens), tile.splits
    words = None if exponents is None else exponents.view(torch.int32)
    stored = values, scales, (*values.stride()[:2], *scales.stride()[:2])
    gpu.launch(
        indexer.index_logits, (tiles, splits), queries, words, weights, stored, as_argument(ranges),
        columns.blocks, out, tokens, heads, columns.count, out.stride(0), splits,
        format.encoding, format.width, _is_block_scaled(gpu, format),
        paging(ranges, values.shape[1]), columns.relative, columns.block_size,
        tile.tokens, tile.columns // tile.tokens, tile.rows,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
