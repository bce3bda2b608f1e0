"""The indexer of sparse attention in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from whimbrel.backends.pytorch import encodings
from whimbrel.backends.pytorch.context import TorchOps, pieces
from whimbrel.backends.pytorch.encodings import EXPONENT_BIAS, power_of_two, reinterpret
from whimbrel.backends.pytorch.key_ranges import gather, longest_span, some_tokens, spans
from whimbrel.backends.pytorch.mla import apply_rope, rotary_part, rows_to_store
from whimbrel.backends.pytorch.ranking import top_indices
from whimbrel.backends.pytorch.rounding import divide
from whimbrel.ops.batch import Batch
from whimbrel.ops.indexer import Columns, IndexerOps, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import SCALE_BYTES, SMALLEST_PEAK, KeyRanges, PartialRope
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8_MAX
from whimbrel.ops.weights import MXFP4_GROUP

_FP4_MAX = 6.0


class TorchIndexer(TorchOps, IndexerOps):
    def index_queries(
        self,
        q: Tensor,
        weights: Tensor,
        positions: Tensor,
        rope: PartialRope,
        format: IndexFormat,
        scales: tuple[float, float],
    ) -> tuple[IndexVectors, Tensor]:
        q, weights = q.to(torch.float32, copy=True), weights.float()
        apply_rope(q, positions, rope)
        if format.encoding != "float32":
            rotated = rotary_part(q, rope)
            rotated.copy_(rotated.bfloat16())
        values, factors = _encode(_hadamard(q) if format.hadamard else q, format)
        if format.encoding == "mxfp4":
            return IndexVectors(values, factors), weights * scales[0] * scales[1]
        weights = weights * reinterpret(factors, torch.float32)[..., 0]
        return IndexVectors(values, None), weights * scales[0] * scales[1]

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
        if not len(x):
            return
        assert keys.scales is not None
        rows, places = rows_to_store(x, norm, rope, batch, ratio, self.context.page_size)
        rows = _hadamard(rows) if format.hadamard else rows
        rows = rows if format.encoding == "float32" else rows.bfloat16().float()
        for cache, encoded in zip((keys.values, keys.scales), _encode(rows, format), strict=True):
            places.write(cache, encoded)

    def index_logits(self, operands: IndexOperands, columns: Columns) -> Tensor:
        q, weights, keys, format, ranges = operands
        out: Tensor = weights.new_empty(len(weights), columns.count)
        queries, column, size = _decode(q, format), self.arange(columns.count), columns.block_size
        for rows in pieces(len(out), columns.count * max(queries.shape[1:])):
            part = some_tokens(ranges, rows)
            starts, _ = spans(part)
            if columns.blocks is None:
                wanted = starts * columns.relative + column
            else:
                blocks = columns.blocks[rows][:, column // size]
                wanted = blocks * size + starts % size + column % size
            out[rows] = _logits(queries[rows], weights[rows], keys, format, part, wanted)
        return out

    def select(self, operands: IndexOperands, count: int) -> Tensor:
        q, weights, keys, format, ranges = operands
        out: Tensor = weights.new_empty(len(weights), count, dtype=torch.int32)
        waits = ranges.starts is not None or not self.context.steps

        def work(q: IndexVectors, weights: Tensor, out: Tensor) -> None:
            queries, longest = _decode(q, format), longest_span(ranges, waits=waits)
            out.fill_(-1)
            for rows in pieces(len(out), longest * max(queries.shape[1:])):
                part = some_tokens(ranges, rows)
                starts, ends = spans(part)
                wanted = starts.clamp(min=0) + self.arange(longest)
                logits = _logits(queries[rows], weights[rows], keys, format, part, wanted)
                best = wanted.gather(1, top_indices(logits, count).sort(dim=1).values)
                out[rows, : best.shape[1]] = (best - starts).masked_fill(best >= ends, -1)

        self.call(work, q, weights, out, waits=waits)
        return out


def _logits(
    queries: Tensor,
    weights: Tensor,
    keys: IndexVectors,
    format: IndexFormat,
    ranges: KeyRanges,
    wanted: Tensor,
) -> Tensor:
    """The logits of the `wanted` keys `[tokens, count]`; −inf for those out of a token's range."""
    starts, ends = spans(ranges)
    seen = (wanted >= starts.clamp(min=0)) & (wanted < ends)
    assert keys.scales is not None
    stored = (gather(cache, ranges, wanted, seen) for cache in (keys.values, keys.scales))
    products = queries @ _decode(IndexVectors(*stored), format).mT
    return (weights[:, None] @ products.relu())[:, 0].masked_fill(~seen, -torch.inf)


def _hadamard(x: Tensor) -> Tensor:
    """The Hadamard transform of the last axis, in the reference back end's order of rounding."""
    width = x.shape[-1]
    for level in range(width.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], dim=-2).flatten(-3)
    scale: float = width**-0.5
    return x * scale


def _encode(x: Tensor, format: IndexFormat) -> tuple[Tensor, Tensor]:
    """Quantise float32 `[..., width]` to the bytes of its values and of its scales."""
    if format.encoding == "float32":
        return reinterpret(x, torch.uint8), reinterpret(torch.ones_like(x[..., :1]), torch.uint8)
    if format.encoding == "fp8":
        peak = x.abs().amax(dim=-1, keepdim=True).clamp(min=SMALLEST_PEAK)
        scales = power_of_two(_exponent_above(divide(peak, FLOAT8_MAX)))
        return encodings.to_fp8(x / scales), reinterpret(scales, torch.uint8)
    groups = x.unflatten(-1, (-1, MXFP4_GROUP))
    peak = groups.abs().amax(dim=-1).clamp(min=_FP4_MAX * 2.0**-126)
    exponents = _exponent_above(divide(peak, _FP4_MAX))
    codes = encodings.to_fp4(groups / power_of_two(exponents)[..., None]).flatten(-2)
    padded = pad(exponents, (0, SCALE_BYTES - exponents.shape[-1]), value=EXPONENT_BIAS)
    return encodings.pack_nibbles(codes), padded.to(torch.uint8)


def _decode(vectors: IndexVectors, format: IndexFormat) -> Tensor:
    values, scales = vectors
    if format.encoding == "mxfp4":
        assert scales is not None
        factors = encodings.per_column(power_of_two(scales), MXFP4_GROUP, format.width)
        return encodings.from_fp4(encodings.unpack_nibbles(values)) * factors
    is_fp8 = format.encoding == "fp8"
    decoded = encodings.from_fp8(values) if is_fp8 else reinterpret(values, torch.float32)
    return decoded if scales is None else decoded * reinterpret(scales, torch.float32)


def _exponent_above(x: Tensor) -> Tensor:
    """The biased exponent of the smallest power of two that is at least `x`."""
    return x.view(torch.int32) + 0x7FFFFF >> 23
