"""Single ops at Llama-3.1-8B's sizes, each beside its peer or its limit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from gpu_figures import Figure
from gpu_reference import check, swiglu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.linear.staging import stage_inputs
from whimbrel.backends.cuda.probe import seconds
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.activation import SILU
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import BlockFp8, GroupedInt, Weight

HEADS, KV_HEADS, DIM = 32, 8, 128
MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LAYERS = 4  # of distinct weights, so that even int4 ones are many times the size of L2
FP8_TOLERANCE = 0.04  # rounding inputs to FP8 costs under 3%

normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def paged(ops: CudaBackend, requests: int, keys: int, queries: int) -> tuple[torch.Tensor, Batch]:
    """A random cache, and a batch of equal requests whose pages are shuffled."""
    each = keys // ops.page_size
    cache = ops.attention.allocate_cache(
        CacheSpec((2, KV_HEADS, DIM), "bfloat16"), 1 + requests * each
    )
    pages = 1 + np.random.default_rng(0).permutation(requests * each)
    starts = np.arange(requests + 1)
    columns = starts * queries, np.full(requests, keys), starts * each, pages
    tensors = [ops.upload(column.astype(np.int32)) for column in columns]
    decodes = requests if queries == 1 else 0
    return cache.normal_(), Batch(None, None, None, *tensors, None, decodes, queries, keys)


def prefill_attention(bandwidth: float) -> Iterator[Figure]:
    ops = CudaBackend("bfloat16")
    for length in (2048, 8192):
        (cache, batch), q = paged(ops, 1, length, length), normal(length, HEADS, DIM)
        k, v = cache[batch.pages].permute(1, 2, 0, 3, 4).reshape(2, 1, KV_HEADS, length, DIM)
        ours = partial(ops.attention.attention, q, cache, batch, DIM**-0.5)
        heads = q.transpose(0, 1)[None].contiguous()
        peer = partial(scaled_dot_product_attention, heads, k, v, is_causal=True, enable_gqa=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            check("prefill attention", ours(), peer()[0].transpose(0, 1), 0.02)
            times = seconds(ours, peer, repeats=4)
        rate, theirs = (2 * length**2 * HEADS * DIM / time / 1e12 for time in times)
        beside = f"{rate:.0f} and {theirs:.0f} TFLOP/s"
        yield Figure(f"prefill attention, {length}", rate / theirs, "× cuDNN", beside)


def fp8_prefill_attention(bandwidth: float) -> Iterator[Figure]:
    """Over an FP8 cache, beside the same values in BF16."""
    ops, length = CudaBackend("bfloat16"), 8192
    (cache, batch), q = paged(ops, 1, length, length), normal(length, HEADS, DIM)
    narrow = cache.to(torch.float8_e4m3fn)
    ours, exact = (
        partial(ops.attention.attention, q, each, batch, DIM**-0.5)
        for each in (narrow.view(torch.uint8), narrow.bfloat16())
    )
    check("FP8 prefill attention", actual := ours(), expected := exact(), 4 * FP8_TOLERANCE)
    error = (actual.float() - expected).norm() / expected.float().norm()
    time, bf16 = seconds(ours, exact, repeats=4)
    beside = f"{2 * length**2 * HEADS * DIM / time / 1e12:.0f} TFLOP/s; off by {error:.3f}"
    yield Figure(f"FP8 prefill attention, {length}", bf16 / time, "× BF16", beside)


def decode_attention(bandwidth: float) -> Iterator[Figure]:
    ops = CudaBackend("bfloat16")
    (cache, batch), q = paged(ops, 64, 4096, 1), normal(64, HEADS, DIM)
    narrow = cache.to(torch.float8_e4m3fn).view(torch.uint8)
    works = [
        partial(ops.attention.attention, q, each, batch, DIM**-0.5) for each in (cache, narrow)
    ]
    for work, values in zip(works, (cache, narrow.view(torch.float8_e4m3fn)), strict=True):
        pages = values.float()[batch.pages].unflatten(0, (64, -1))
        k, v = pages.permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
        queries = q.float().unflatten(1, (KV_HEADS, -1))
        check("decode attention", work(), scaled_dot_product_attention(queries, k, v).flatten(1, 2))
    time, fp8_time = seconds(*works, repeats=4)
    rate = cache[1:].nbytes / time
    beside = f"{rate / 1e12:.2f} TB/s"
    yield Figure("decode attention, 64 × 4096", rate / bandwidth, "× memory", beside)
    beside = f"{narrow[1:].nbytes / fp8_time / 1e12:.2f} TB/s"
    yield Figure("the same over an FP8 cache", time / fp8_time, "× BF16", beside)


def awq_like(rows: int, columns: int) -> GroupedInt:
    random, groups = np.random.default_rng(0), (rows, columns // 128)
    codes = np.frombuffer(random.bytes(rows * columns // 2), np.uint8).reshape(rows, -1)
    scales = random.uniform(0.002, 0.006, groups).astype(np.float16)
    return GroupedInt(codes, 4, 128, scales, random.integers(6, 10, groups, np.uint8))


def block_fp8(rows: int, columns: int) -> BlockFp8:
    random = np.random.default_rng(0)
    values = np.resize(
        random.normal(0, 100, 1_000_003).clip(-448, 448).astype(FLOAT8), rows * columns
    )
    scales = random.uniform(1e-4, 3e-4, (rows // 128, columns // 128)).astype(np.float32)
    return BlockFp8(values.reshape(rows, columns), 128, scales.repeat(128, 0))


def int4_linear(bandwidth: float) -> Iterator[Figure]:
    return layer_products("int4", awq_like, (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192))


def fp8_linear(bandwidth: float) -> Iterator[Figure]:
    return layer_products("FP8", block_fp8, (1, 32, 128, 512, 2048, 8192), FP8_TOLERANCE)


def fp8_beside_deep_gemm(bandwidth: float) -> Iterator[Figure]:
    """A layer's four products. Ours round their inputs, and the peer gets its own ready."""
    import deep_gemm

    ops, weights = CudaBackend("bfloat16"), [block_fp8(*shape) for shape in MATRICES] * 2
    packed = [ops.linear.pack([weight]) for weight in weights]
    for tokens in 128, 256, 512, 2048, 8192:
        ours, theirs, rounding, work = [], [], [], f"block-FP8 linear, {tokens} tokens"
        for weight, matrix in zip(weights, packed, strict=True):
            x, out = normal(tokens, matrix.columns), normal(tokens, matrix.rows)
            groups = x.float().unflatten(1, (-1, 128))
            scales = groups.abs().amax(2) / 448
            codes = (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
            values = ops.upload(weight.values.view(np.uint8)).view(torch.float8_e4m3fn)
            left = codes, deep_gemm.get_mn_major_tma_aligned_tensor(scales)
            right = values, ops.upload(weight.scales[::128].copy())
            ours.append(partial(ops.linear.linear, x, matrix))
            rounding.append(partial(stage_inputs, ops.gpu, x, fp8=True))
            theirs.append(partial(deep_gemm.fp8_gemm_nt, left, right, out))
            theirs[-1]()
            check(work, ours[-1](), out, 2 * FP8_TOLERANCE)
        lists = ours, theirs, theirs + rounding
        time, peer, both = seconds(*(lambda each=each: [run() for run in each] for each in lists))
        beside = f"{time / 2 * 1e6:.0f} and {peer / 2 * 1e6:.0f} µs a layer"
        beside += f"; {both / time:.2f} × if the peer's time includes our rounding"
        yield Figure(work, peer / time, "× DeepGEMM", beside)


def layer_products(
    name: str, make: Callable[[int, int], Weight], counts: Sequence[int], tolerance: float = 0.01
) -> Iterator[Figure]:
    """The four products of a layer, one after another, for each count of tokens."""
    ops, weights = CudaBackend("bfloat16"), [make(*shape) for shape in MATRICES]
    packed = [ops.linear.pack([weight]) for weight in weights * LAYERS]
    exact = [ops.upload(weight.dequantize()) for weight in weights]
    dense = [normal(shape) * 0.02 for shape in MATRICES * LAYERS]

    def products(multiply, weights, inputs):
        for x, weight in zip(inputs, weights, strict=True):
            multiply(x, weight)

    for tokens in counts:
        inputs = [normal(tokens, columns) for _, columns in MATRICES] * LAYERS
        work = f"{name} linear, {tokens} tokens"
        for x, weight, floats in zip(inputs, packed, exact, strict=False):
            check(work, ops.linear.linear(x, weight), x.float() @ floats.T, tolerance)
        ours, theirs = seconds(
            partial(products, ops.linear.linear, packed, inputs),
            partial(products, linear, dense, inputs),
        )
        beside = f"{ours / LAYERS * 1e6:.1f} and {theirs / LAYERS * 1e6:.1f} µs a layer"
        yield Figure(work, theirs / ours, "× cuBLAS", beside)


def fp8_experts(bandwidth: float) -> Iterator[Figure]:
    """Qwen3-30B-A3B's expert layer, without its router. Every expert gets as many tokens."""
    ops, (count, top_k, hidden, inner) = CudaBackend("bfloat16"), (128, 8, 2048, 768)
    # The experts differ by a factor, so that the reference needs only one copy of the weights.
    gate_up, down = block_fp8(2 * inner, hidden), block_fp8(hidden, inner)
    factors = np.random.default_rng(0).permutation(np.linspace(0.5, 1.5, count, dtype=np.float32))
    stacks = [
        ops.moe.pack_experts(count, ([replace(weight, scales=weight.scales * f)] for f in factors))
        for weight in (gate_up, down)
    ]
    first, second = (ops.upload(weight.dequantize()) for weight in (gate_up, down))
    for tokens in 1, 16, 256, 2048, 8192:
        x, weights = normal(tokens, hidden), normal(tokens, top_k).float().softmax(-1)
        # In turn, these read every expert, so no weights are found in L2.
        rounds = max(count // (tokens * top_k), 1)
        spread = torch.arange(rounds * tokens * top_k, device="cuda") * 37 % count
        routes = spread.int().view(rounds, tokens, top_k)
        works = [partial(ops.moe.experts, x, *stacks, weights, ids, SILU) for ids in routes]
        own = ops.upload(factors)[routes[0], None]
        terms = swiglu((x.float() @ first.T)[:, None] * own) @ second.T * own
        work = f"FP8 experts, {tokens} tokens"
        check(work, works[0](), (terms * weights[..., None]).sum(1), 2 * FP8_TOLERANCE)
        (time,) = seconds(lambda works=works: [each() for each in works])
        read = sum(stack.nbytes for stack in stacks) * min(tokens * top_k / count, 1) / bandwidth
        rate = 6 * tokens * top_k * hidden * inner * rounds / time / 1e12
        beside = f"{rate:.0f} TFLOP/s; reading the weights takes {1e6 * read:.0f} µs"
        yield Figure(work, 1e6 * time / rounds, "µs", beside)
