"""The indexer of DeepSeek's sparse attention: its queries, its logits and their top-k."""

import sys
from numbers import Real

import numpy as np

from whimbrel.kernels.tensors import FLOATS, Device, check, check_count, device_of, type_of
from whimbrel.ops.indexer import Columns, IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import SCALE_BYTES, KeyRanges, PartialRope
from whimbrel.ops.tensor import FLOAT8, Tensor

Quantized = tuple[Tensor, Tensor | None]
"""FP8 values, with float32 scales for keys and none for queries; or MXFP4 with int32 scales."""

_PAGE_SIZES = (32, 64, 128, 256)
_MAX_HEADS = 128


def fused_indexer_q_rope_quant(
    positions: Tensor,
    q: Tensor,
    cos_sin: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    hadamard: bool = False,
    fp4: bool = False,
) -> tuple[Quantized, Tensor]:
    """Apply RoPE to the last values of `q` `[T, H, D]`, in pairs `(2i, 2i + 1)`, and quantise it.

    Also returns float32 `weights` `[T, H]`, times both scales and any FP8 scale.
    """
    check("q", q, device := device_of("q", q), FLOATS, (None,) * 3, packed=1)
    tokens, heads, width = q.shape
    check("positions", positions, device, ("int64", "int32"), (tokens,), packed=1)
    check("cos_sin", cos_sin, device, ("float32",), (None, None), packed=1)
    check("weights", weights, device, FLOATS, (tokens, heads), packed=1)
    if not all(isinstance(scale, Real) for scale in (softmax_scale, head_scale)):
        raise TypeError("softmax_scale and head_scale must be numbers")
    format = _format(width, heads, fp4=fp4, hadamard=hadamard)
    if (rotary := cos_sin.shape[1]) % 2 or not 0 < rotary <= width:
        raise ValueError(f"cos_sin's rows must be even and at most {width} long, not {rotary}")
    with Device(device, type_of(q)) as ctx:
        places = ctx.view(positions)
        problem = f"positions must be from 0 to {len(cos_sin) - 1}"
        ctx.require(lambda: (places >= 0) & (places < len(cos_sin)), problem)
        queries = ctx.view(q) if ctx.on_gpu or type_of(q) == "float32" else ctx.convert(q)
        inputs = queries, ctx.convert(weights, "float32"), ctx.convert(positions, "int32")
        rope = PartialRope(ctx.convert(cos_sin, "float32"))
        factors = float(softmax_scale), float(head_scale)
        (values, scales), folded = ctx.ops.indexer.index_queries(*inputs, rope, format, factors)
        values = ctx.export(values, q, None if fp4 else FLOAT8.name)
        scales = ctx.export(scales, q, "int32")[..., 0] if fp4 else None
        return (values, scales), ctx.export(folded, q)


def fp8_fp4_mqa_logits(
    q_out: Quantized,
    kv: Quantized,
    weights: Tensor,
    ks: Tensor,
    ke: Tensor,
    clean_logits: bool = False,
    max_seqlen_k: int = 0,
    blocks: Tensor | None = None,
    block_size: int = 16,
) -> Tensor:
    """Score keys `ks ≤ j < ke` as `Σ weights · max(0, q · key)` over heads: float32 `[T, N]`.

    With `max_seqlen_k`, column `c` is key `ks + c`; with `blocks`, only those are scored.
    """
    check_count("max_seqlen_k", max_seqlen_k, 0)
    if bool(clean_logits) + bool(max_seqlen_k) + (blocks is not None) > 1:
        raise ValueError("clean_logits, max_seqlen_k and blocks exclude each other")
    with _IndexerCall(q_out, weights, rank=3) as call:
        keys, ranges = call.dense(kv, ks, ke)
        if max_seqlen_k:
            problem = f"max_seqlen_k ({max_seqlen_k}) is less than the longest ke - ks"
            call.require(lambda: ranges.ends - ranges.starts <= max_seqlen_k, problem)
        columns = Columns(int(max_seqlen_k) or ranges.limit, bool(max_seqlen_k), bool(clean_logits))
        return call.logits(keys, ranges, call.candidates(blocks, block_size) or columns)


def fp8_fp4_paged_mqa_logits(
    q_out: Quantized,
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    max_context_len: int,
    indices: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int = 16,
) -> Tensor:
    """Score paged keys for queries `[b, next_n, H, …]`: float32 `[b · next_n, max_context_len]`."""
    check_count("max_context_len", max_context_len, 0)
    with _IndexerCall(q_out, weights, rank=4) as call:
        (requests, each), device = call.leading, call.device
        check("context_lens", context_lens, device, ("int32",), (requests, each))
        check("block_table", block_table, device, ("int32",), (requests, None))
        if indices is not None:
            check("indices", indices, device, ("int32",), (requests,))
            if each != 1:
                raise ValueError(f"with indices, next_n must be 1, not {each}")
        keys, lens = call.paged(cache), call.convert(context_lens, "int32")
        table, (pages, size, _) = call.convert(block_table, "int32"), keys.values.shape
        limit = min(int(max_context_len), table.shape[1] * size)
        problem = f"context_lens must be from 0 to {limit}, which the table and the output hold"
        call.require(lambda: (lens >= 0) & (lens <= limit), problem)
        call.require(
            lambda: (
                ((table >= 0) & (table < pages))[:, None]
                | (call.multiples(table.shape[1], size) >= lens[..., None])
            ),
            f"block_table names a page outside the cache's {pages}",
        )
        tables = call.multiples(requests, max(table.shape[1], 1))
        if each != 1:  # on a GPU every step here is a kernel, and a twentieth of a short call
            tables = tables[call.multiples(requests * each, 1) // max(each, 1)]
        ranges = KeyRanges(lens.reshape(-1), limit, None, tables, table.reshape(-1), run=each)
        columns = call.candidates(blocks, block_size) or Columns(int(max_context_len))
        return call.logits(keys, ranges, columns)


def indexer_topk(
    q_out: Quantized, kv: Quantized, weights: Tensor, ks: Tensor, ke: Tensor, k: int
) -> Tensor:
    """Choose each token's `k` keys with the largest logits: int32 `[T, k]`.

    They are counted from `ks`, and padded with −1.
    """
    check_count("k", k, 1)
    with _IndexerCall(q_out, weights, rank=3) as call:
        operands = call.operands(*call.dense(kv, ks, ke))
        return call.export(call.ops.indexer.select(operands, int(k)), weights)


def _format(width: int, heads: int, *, fp4: bool, hadamard: bool = False) -> IndexFormat:
    format = IndexFormat(width, "mxfp4" if fp4 else "fp8", bool(hadamard))
    if width not in (32, 64, 128) or not 0 < heads <= _MAX_HEADS:
        raise ValueError(
            f"q has {heads} heads of {width}, but needs 1 to {_MAX_HEADS} of 32, 64 or 128"
        )
    return format


def _pair(name: str, given: object) -> Quantized:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{name} must be a pair (values, scales)")
    return given[0], given[1]


class _IndexerCall(Device):
    """One call's checked queries, with methods that check and convert its keys."""

    def __init__(self, q_out: Quantized, weights: Tensor, rank: int) -> None:
        values, scales = _pair("q_out", q_out)
        self.device, self._like = device_of("q", values), weights
        super().__init__(self.device)
        self._fp4 = scales is not None
        self._types = ("uint8", "int8") if self._fp4 else (FLOAT8.name,)
        check("q", values, self.device, self._types, (None,) * rank)
        *self.leading, heads, size = values.shape
        self._tokens = int(np.prod(self.leading))
        self.format = _format(size * (2 if self._fp4 else 1), heads, fp4=self._fp4)
        check("weights", weights, self.device, FLOATS, (self._tokens, heads))
        if self._fp4:
            check("q's scales", scales, self.device, ("int32",), (*self.leading, heads))
            scales = self._bytes(scales).reshape(self._tokens, heads, SCALE_BYTES)
        self.q = IndexVectors(self._bytes(values).reshape(self._tokens, heads, size), scales)
        self.weights = self.convert(weights, "float32")

    def dense(self, kv: Quantized, ks: Tensor, ke: Tensor) -> tuple[IndexVectors, KeyRanges]:
        (values, scales), size = _pair("kv", kv), self.format.value_bytes
        if device_of("keys", values) and type_of(values) not in self._types:
            raise TypeError(f"q is {self.format.encoding}, but the keys are {type_of(values)}")
        check("keys", values, self.device, self._types, (None, size))
        scale_type = "int32" if self._fp4 else "float32"
        check("key_scales", scales, self.device, (scale_type,), (len(values),))
        for name, bound in ("ks", ks), ("ke", ke):
            check(name, bound, self.device, ("int32",), (self._tokens,))
        count = len(values)
        keys = IndexVectors(
            self._bytes(values).reshape(1, count, size),
            self._bytes(scales).reshape(1, count, SCALE_BYTES),
        )
        return keys, KeyRanges(self.convert(ke, "int32"), count, self.convert(ks, "int32"))

    def paged(self, cache: Tensor) -> IndexVectors:
        size = self.format.value_bytes
        shape = None, None, 1, size + SCALE_BYTES
        check("cache", cache, self.device, ("uint8",), shape, packed=3)
        (pages, rows, *_), own = cache.shape, self.view(cache)
        if rows not in _PAGE_SIZES:
            raise ValueError(f"a page must hold 32, 64, 128 or 256 keys, not {rows}")
        if (own.stride(0) if self.on_gpu else own.strides[0]) % SCALE_BYTES:
            raise ValueError("the cache's pages must be a multiple of 4 bytes apart")
        flat = own.reshape(pages, rows * (size + SCALE_BYTES))
        values = flat[:, : rows * size].reshape(pages, rows, size)
        scales = flat[:, rows * size :].reshape(pages, rows, SCALE_BYTES)
        return IndexVectors(values, scales)

    def candidates(self, blocks: Tensor | None, size: int) -> Columns | None:
        if blocks is None:
            return None
        if size not in (8, 16):
            raise ValueError(f"block_size must be 8 or 16, not {size!r}")
        check("blocks", blocks, self.device, ("int32",), (self._tokens, None))
        count = blocks.shape[1] * size
        return Columns(count, blocks=self.convert(blocks, "int32"), block_size=int(size))

    def operands(self, keys: IndexVectors, ranges: KeyRanges) -> IndexOperands:
        return IndexOperands(self.q, self.weights, keys, self.format, ranges)

    def logits(self, keys: IndexVectors, ranges: KeyRanges, columns: Columns) -> Tensor:
        out = self.ops.indexer.index_logits(self.operands(keys, ranges), columns)
        return self.export(out, self._like)

    def multiples(self, count: int, step: int) -> Tensor:
        if self.on_gpu:
            torch = sys.modules["torch"]
            return torch.arange(0, count * step, step, dtype=torch.int32, device=self.device)
        return np.arange(0, count * step, step, dtype=np.int32)

    def _bytes(self, tensor: Tensor) -> Tensor:
        flat = self.convert(tensor, type_of(tensor)).reshape(-1)
        if self.on_gpu:  # an empty tensor may have any stride
            flat = flat.as_strided(flat.shape, (1,))
        return self.view(flat, "uint8")
