"""Single ops at Llama-3.1-8B's sizes, each beside its peer or its limit."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from gpu_figures import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.probe import seconds
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import BlockFp8, GroupedInt, Weight

HEADS, KV_HEADS, DIM = 32, 8, 128
MATRICES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LAYERS = 4  # of distinct weights, so that even int4 ones are many times the size of L2

normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def paged(ops: CudaBackend, requests: int, keys: int, queries: int) -> tuple[torch.Tensor, Batch]:
    """A random cache, and a batch of equal requests whose pages are shuffled."""
    each = keys // ops.page_size
    cache = ops.allocate_cache(CacheSpec((2, KV_HEADS, DIM), "bfloat16"), 1 + requests * each)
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
        ours = partial(ops.attention, q, cache, batch, DIM**-0.5)
        heads = q.transpose(0, 1)[None].contiguous()
        peer = partial(scaled_dot_product_attention, heads, k, v, is_causal=True, enable_gqa=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            torch.testing.assert_close(ours(), peer()[0].transpose(0, 1), atol=0.02, rtol=0.02)
            times = seconds(ours, peer, repeats=4)
        rate, theirs = (2 * length**2 * HEADS * DIM / time / 1e12 for time in times)
        beside = f"{rate:.0f} and {theirs:.0f} TFLOP/s"
        yield Figure(f"prefill attention, {length}", rate / theirs, "× cuDNN", 1.0, beside)


def decode_attention(bandwidth: float) -> Iterator[Figure]:
    ops = CudaBackend("bfloat16")
    (cache, batch), q = paged(ops, 64, 4096, 1), normal(64, HEADS, DIM)
    narrow = cache.to(torch.float8_e4m3fn).view(torch.uint8)
    works = (partial(ops.attention, q, each, batch, DIM**-0.5) for each in (cache, narrow))
    time, fp8_time = seconds(*works, repeats=4)
    rate = cache[1:].nbytes / time
    beside = f"{rate / 1e12:.2f} TB/s"
    yield Figure("decode attention, 64 × 4096", rate / bandwidth, "× memory", 0.9, beside)
    beside = f"{narrow[1:].nbytes / fp8_time / 1e12:.2f} TB/s"
    yield Figure("the same over an FP8 cache", time / fp8_time, "× BF16", 1.6, beside)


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
    scales = random.uniform(1e-4, 3e-4, (rows, columns // 128)).astype(np.float32)
    return BlockFp8(values.reshape(rows, columns), 128, scales)


def int4_linear(bandwidth: float) -> Iterator[Figure]:
    targets = dict.fromkeys((1, 8, 16, 32), 2.3) | {128: None, 512: None, 2048: 0.85}
    return layer_products("int4", awq_like, targets)


def fp8_linear(bandwidth: float) -> Iterator[Figure]:
    return layer_products("FP8", block_fp8, dict.fromkeys((1, 32, 2048)))


def layer_products(
    name: str, make: Callable[[int, int], Weight], targets: dict[int, float | None]
) -> Iterator[Figure]:
    """The four products of a layer, one after another, for each count of tokens in `targets`."""
    ops = CudaBackend("bfloat16")
    packed = [ops.pack([weight]) for weight in [make(*shape) for shape in MATRICES] * LAYERS]
    dense = [normal(shape) * 0.02 for shape in MATRICES * LAYERS]

    def products(multiply, weights, inputs):
        for x, weight in zip(inputs, weights, strict=True):
            multiply(x, weight)

    for tokens, target in targets.items():
        inputs = [normal(tokens, columns) for _, columns in MATRICES] * LAYERS
        ours, theirs = seconds(
            partial(products, ops.linear, packed, inputs), partial(products, linear, dense, inputs)
        )
        beside = f"{ours / LAYERS * 1e6:.1f} and {theirs / LAYERS * 1e6:.1f} µs a layer"
        yield Figure(f"{name} linear, {tokens} tokens", theirs / ours, "× cuBLAS", target, beside)
