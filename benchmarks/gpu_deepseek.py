"""The indexer beside DeepGEMM, and latent attention beside FlashInfer, at DeepSeek-V3.2's sizes.

pip install sgl-deep-gemm==0.1.3 flashinfer-python==0.6.3 apache-tvm-ffi==0.1.9  # for PyTorch 2.11
"""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from gpu_figures import Figure
from gpu_reference import check

from whimbrel import kernels
from whimbrel.backends.cuda import CudaBackend
from whimbrel.backends.cuda.probe import seconds
from whimbrel.ops.mla import KeyRanges, LatentFormat, Latents
from whimbrel.ops.weights import MXFP4_VALUES

WIDTH, TOP, PAGE = 128, 2048, 64
DENSE = list(itertools.product((2048, 8192), (8192, 65536), (32, 64)))
PAGED = [(64, 8192, 0), (64, 32768, 0), (256, 8192, 0.3), (256, 65536, 0.3)]

normal = partial(torch.randn, device="cuda")
count_to = partial(torch.arange, dtype=torch.int32, device="cuda")


def vectors(*shape: int, fp4: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Random values, and their scales."""
    if fp4:
        codes = torch.randint(256, (*shape, WIDTH // 2), dtype=torch.uint8, device="cuda")
        exponents = torch.randint(125, 128, (*shape, 4), dtype=torch.uint8, device="cuda")
        return codes, exponents.view(torch.int32)[..., 0]
    values = normal(*shape, WIDTH, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    return values, torch.rand(shape, device="cuda") + 0.5


def from_mxfp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`[..., WIDTH / 2]` and `[...]` → float32 `[..., WIDTH]`."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    exponents = scales.contiguous()[..., None].view(torch.uint8).repeat_interleave(32, -1)
    return torch.from_numpy(MXFP4_VALUES).cuda()[nibbles] * torch.exp2(exponents - 127.0)


def exact_logits(q: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return torch.einsum("th,thk->tk", weights, (q @ keys.T).relu())


def dense_inputs(tokens: int, keys: int, heads: int, fp4: bool = False) -> tuple:
    (values, scales), ends = vectors(tokens, heads, fp4=fp4), count_to(keys - tokens, keys)
    queries = values, scales if fp4 else None
    return queries, vectors(keys, fp4=fp4), normal(tokens, heads), 0 * ends, ends


def paged_inputs(requests: int, keys: int, spread: float, fp4: bool = False) -> tuple:
    torch.manual_seed(0)
    lens = (keys * (1 + spread * (2 * torch.rand(requests, 1, device="cuda") - 1))).int()
    each = -(-int(lens.max()) // PAGE)
    pages = torch.cat(
        [part.view(torch.uint8).flatten(1) for part in vectors(each, PAGE, fp4=fp4)], 1
    )
    table = torch.randperm(requests * each, device="cuda").int().view(requests, each)
    values, scales = vectors(requests, 1, 64, fp4=fp4)
    cache = pages.repeat(requests, 1).view(requests * each, PAGE, 1, -1)
    return (values, scales if fp4 else None), cache, normal(requests, 64), lens, table, each * PAGE


def summary(work: str, times: list[tuple[float, float]], unit: str) -> Figure:
    """The geometric mean over shapes, of pairs of our time and the other's."""
    ratio = statistics.geometric_mean(theirs / ours for ours, theirs in times)
    each = ", ".join(f"{1e6 * ours:.0f}/{1e6 * theirs:.0f}" for ours, theirs in times)
    return Figure(work, ratio, unit, f"µs: {each}")


def dense_logits(bandwidth: float) -> Iterator[Figure]:
    import deep_gemm

    rows, scratch = [], 0
    for shape in DENSE:
        (q, _), *rest = given = dense_inputs(*shape)
        ours = partial(kernels.fp8_fp4_mqa_logits, *given)
        theirs = partial(deep_gemm.fp8_mqa_logits, q, *rest, clean_logits=False)
        seen = shape[1] - shape[0] + 2000
        a, b = (work()[-8:, :seen] for work in (ours, theirs))
        check("dense logits", a, b)
        top = partial(kernels.indexer_topk, *given, TOP)
        best = partial(theirs, clean_logits=True)()[-8:]
        check(
            "top-k", best.gather(1, top()[-8:].long()).sort().values, best.topk(TOP).values.flip(1)
        )
        torch.cuda.reset_peak_memory_stats()
        top()
        scratch = max(scratch, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        cleaned = partial(theirs, clean_logits=True)
        narrow = partial(kernels.fp8_fp4_mqa_logits, *dense_inputs(*shape, fp4=True))
        queries, keys, factors = narrow.args[:3]
        exact = exact_logits(from_mxfp4(*queries)[-8:], from_mxfp4(*keys)[:seen], factors[-8:])
        check("dense MXFP4 logits", narrow()[-8:, :seen], exact)
        works = ours, theirs, top, lambda work=cleaned: work().topk(TOP, sorted=False), narrow
        rows.append(seconds(*works))
    yield summary("dense FP8 logits", [row[:2] for row in rows], "× DeepGEMM")
    yield summary("logits and top-2048", [row[2:4] for row in rows], "× + topk")
    yield Figure("the largest scratch for that", scratch / 2**30, "GiB")
    yield summary("dense MXFP4 logits", [(row[4], row[0]) for row in rows], "× our FP8")


def paged_logits(bandwidth: float) -> Iterator[Figure]:
    import deep_gemm

    rows = []
    for shape in PAGED:
        (q, _), cache, weights, lens, table, longest = given = paged_inputs(*shape)
        plan = deep_gemm.get_paged_mqa_logits_metadata(lens, PAGE, deep_gemm.get_num_sms())
        arguments = q, cache, weights, lens, table, plan, longest
        theirs = partial(deep_gemm.fp8_paged_mqa_logits, *arguments, clean_logits=False)
        ours = partial(kernels.fp8_fp4_paged_mqa_logits, *given)
        a, b = (work()[:, :4096] for work in (ours, theirs))
        check("paged logits", a, b)
        narrow = partial(kernels.fp8_fp4_paged_mqa_logits, *paged_inputs(*shape, fp4=True))
        queries, cache, factors, _, table, _ = narrow.args
        codes, scales = cache[table[-1, : 4096 // PAGE]].flatten(1).split(PAGE * WIDTH // 2, 1)
        keys = from_mxfp4(codes.reshape(4096, -1), scales.contiguous().view(torch.int32).flatten())
        exact = exact_logits(from_mxfp4(*queries)[-1], keys, factors[-1:])
        check("paged MXFP4 logits", narrow()[-1:, :4096], exact)
        rows.append(seconds(ours, theirs, narrow, repeats=4))
    yield summary("paged FP8 logits", [row[:2] for row in rows], "× DeepGEMM")
    yield summary("paged MXFP4 logits", [(row[2], row[0]) for row in rows], "× our FP8")


def latents(requests: int, keys: int, tokens: int, dtype: str, count: int | None = None) -> Latents:
    """Inputs in which each request has `tokens` queries that see all keys, or `count` of them."""
    each = keys // PAGE
    cache = normal(requests * each, PAGE, 576, dtype=torch.bfloat16)
    if dtype != "bfloat16":
        parts = (
            cache[..., :512].to(torch.float8_e4m3fn),
            cache[..., :4].float().abs(),
            cache[..., 512:],
        )
        cache = torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
    tables, pages = (
        count_to(requests * tokens) // tokens * each,
        torch.randperm(requests * each, device="cuda"),
    )
    chosen = (
        count
        and torch.rand(len(tables), keys, device="cuda").topk(count).indices.sort().values.int()
    )
    return Latents(cache, KeyRanges(0 * tables + keys, keys, None, tables, pages.int()), chosen)


def attention(keys: Latents, heads: int, dtype: str) -> partial:
    q = [normal(len(keys.ranges.ends), heads, size, dtype=torch.bfloat16) for size in (512, 64)]
    format = LatentFormat(512, 64, dtype)
    return partial(CudaBackend("bfloat16").mla.attend, *q, [keys], format, 192**-0.5)


def latent_decode(bandwidth: float) -> Iterator[Figure]:
    import flashinfer

    keys, workspace = (
        latents(64, 4096, 1, "bfloat16"),
        torch.zeros(2**28, dtype=torch.uint8, device="cuda"),
    )
    for heads in 16, 128:
        ours, peer = (
            attention(keys, heads, "bfloat16"),
            flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace),
        )
        tables = count_to(65), count_to(65) * 64, keys.ranges.pages, keys.ranges.ends
        peer.plan(*tables, heads, 512, 64, PAGE, False, 192**-0.5, torch.bfloat16, torch.bfloat16)
        theirs = partial(peer.run, *ours.args[:2], keys.cache[..., :512], keys.cache[..., 512:])
        check("latent decode", ours(), theirs(), 0.02)
        times = seconds(ours, theirs, repeats=4)
        yield summary(f"latent decode, 64 × 4096, {heads} heads", [times], "× FlashInfer")


def exact_attention(plain: torch.Tensor, rotary: torch.Tensor, keys: Latents) -> torch.Tensor:
    """The last token's attention in float32: `[heads, 512]`."""
    chosen, ranges = keys.chosen[-1], keys.ranges
    rows = keys.cache[ranges.pages[ranges.tables[-1] + chosen // PAGE], chosen % PAGE]
    if rows.dtype == torch.uint8:
        kinds = torch.float8_e4m3fn, torch.float32, torch.bfloat16
        parts = zip(rows.split([512, 16, 128], 1), kinds, strict=True)
        codes, scales, rotary = (part.contiguous().view(kind).float() for part, kind in parts)
        rows = torch.cat([codes * scales.repeat_interleave(128, 1), rotary], 1)
    scores = torch.cat([plain[-1], rotary[-1]], 1).float() @ rows.float().T * 192**-0.5
    return scores.softmax(-1) @ rows[:, :512].float()


def sparse_attention(bandwidth: float) -> Iterator[Figure]:
    cases = ("FP8 decode", 128, 1, "float8_e4m3fn"), ("prefill", 1, 4096, "bfloat16")
    for name, requests, tokens, dtype in cases:
        keys = latents(requests, 16384, tokens, dtype, TOP)
        ours = attention(keys, 128, dtype)
        check(f"sparse attention, {name}", ours()[-1], exact_attention(*ours.args[:2], keys), 0.03)
        (time,) = seconds(ours, repeats=2)
        rate = 2 * requests * tokens * 128 * TOP * (576 + 512) / time / 1e12
        beside = f"{requests * tokens} tokens among 16,384 keys each, in {1e6 * time:.0f} µs"
        yield Figure(f"sparse attention, {name}", rate, "TFLOP/s", beside)
