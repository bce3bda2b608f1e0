"""RoPE, the cache write and attention, against the reference back end. Unused slots hold NaN."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.cuda.cases import on_fp8_cores
from tests.support.gpu import (
    HALF,
    HAS_GPU,
    assert_close,
    needs_gpu,
    normal,
    on_gpu,
    open_gpu,
    paged_batch,
    strided,
)
from whimbrel.backends.cuda import tuning
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.rounding import to_float8
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.attention import PLAIN, CacheScales, Rotary, Variant
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import FLOAT8

MIXED = [(0, 1), (130, 1), (63, 1), (0, 9), (50, 35), (5, 1), (127, 2)]  # (cached, new) tokens
LONG = [(3000, 1), (0, 1100), (777, 515), (128, 128), (1, 2), (64, 191)]
FEW = [(200, 1), (126, 5), (0, 3), (300, 20)]
SINKS = np.array([2.0, -1.0, 5.0, -np.inf], np.float32)
VARIANTS = {
    "window": Variant(window=37),
    "long window": Variant(window=150),
    "own key": Variant(window=1),
    "chunk": Variant(chunk=100),
    "capped, with sinks": Variant(soft_cap=1.5, sinks=SINKS),
    "cross": Variant(causal=False),
    "two-sided window": Variant(causal=False, window=65),
}


def old_keys(ops, requests, variant, spec):
    """A host cache of the keys before this step. Pages that no query needs hold NaN too."""
    size, kept = ops.page_size, []
    for cached, new in requests:
        first = cached - min(cached % (variant.chunk or 2**30), (variant.window or 2**30) - 1)
        kept += [first // size * size <= key < cached for key in range(cached + new)]
    whole = paged_batch(ops, [(0, cached + new) for cached, new in requests])
    slots = whole.slots[np.array(kept, bool)]
    cache = np.full(((1 + len(whole.pages)) * size, *spec.entry_shape), np.nan, spec.dtype)
    cache[slots] = np.random.default_rng(1).standard_normal((len(slots), *spec.entry_shape), "f")
    return cache


def check_attention(
    ops, requests, heads, kv_heads, dim, variant=PLAIN, *, norms=False, fp8=False, masks=None
):
    size = ops.page_size
    reference = ReferenceBackend(ops.dtype, size)
    batch, host_batch = (paged_batch(backend, requests, masks) for backend in (ops, reference))
    spec = CacheSpec((2, kv_heads, dim), FLOAT8.name if fp8 else ops.dtype.name)
    host_cache = old_keys(reference, requests, variant, spec)
    cache = ops.attention.allocate_cache(spec, len(host_cache) // size)
    by_page = host_cache.reshape(-1, size, 2, kv_heads, dim).transpose(0, 2, 3, 1, 4)
    ops.write(cache, by_page.view(np.uint8) if fp8 else by_page)

    random = np.random.default_rng(0)
    angles = random.uniform(0, 7, (batch.max_keys, dim // 2))
    table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    gains = random.normal(1, 0.3, (2 * norms, dim)).astype(np.float32)
    rotary, host_rotary = (
        Rotary(backend.upload(table), *(Norm(backend.upload(gain), 0.1) for gain in gains))
        for backend in (ops, reference)
    )
    if fp8:  # unrotated, so that both round the very same keys
        factors = random.uniform(0.5, 1, batch.max_keys).astype(np.float32)
        rotary, host_rotary = (Rotary(None, query_scales=f) for f in (ops.upload(factors), factors))
    counts = heads, kv_heads, kv_heads
    parts = [strided(ops, len(batch.tokens), n, dim, seed=i) for i, n in enumerate(counts)]
    qkv, host_qkv = zip(*parts, strict=True)
    q = ops.attention.rope_store(*qkv, rotary, cache, batch, variant.scales)
    host_q = reference.attention.rope_store(
        *host_qkv, host_rotary, host_cache, host_batch, variant.scales
    )
    assert_close(ops, q, host_q)

    scale = 1.5 * dim**-0.5  # sharp enough that one wrong key shows
    host_q = ops.read(q)().astype(np.float32)
    expected = reference.attention.attention(host_q, host_cache, host_batch, scale, variant)
    if variant.sinks is not None:
        variant = replace(variant, sinks=ops.upload(variant.sinks))
    as_recorded = [replace(batch, max_keys=100_000)] if batch.decodes else []
    for each in batch, *as_recorded:
        actual = ops.attention.attention(q, cache, each, scale, variant)
        if on_fp8_cores(ops, q, cache, each, scale, variant):
            errors = np.linalg.norm(ops.read(actual)().astype(np.float32) - expected, axis=2)
            errors /= np.linalg.norm(expected, axis=2)
            assert errors.max() < 0.2 and errors.mean() < 0.05
        else:
            assert_close(ops, actual, expected, slack=2)


def test_mixed_batch(ops):
    check_attention(ops, MIXED, 4, 2, 32, norms=True)


@pytest.mark.parametrize("requests", [[], [(0, 1)], [(300, 1)], [(48, 16)], [(3, 2)]], ids=str)
def test_small_batch(half, requests):
    check_attention(half, requests, 2, 1, 64)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 18), (2, 2, 80), (20, 1, 16)])
def test_odd_shapes(half, heads, kv_heads, dim):
    check_attention(half, [(66, 1), (60, 7)], heads, kv_heads, dim, norms=True)


@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(16, 1, 3), (16, 2, 33)])
def test_heads_of_512(half, heads, kv_heads, queries):
    """Those of Gemma 4 12B and 26B-A4B, on a few queries and on a prompt."""
    check_attention(half, [(66, 1), (9, queries)], heads, kv_heads, 512, norms=True)


@pytest.mark.parametrize(
    "requests", [FEW, [(256, 1), (190, 70)], on_gpu(LONG)], ids=["few", "many", "long"]
)
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(half, name, requests):
    check_attention(half, requests, 4, 1, 64 if HAS_GPU else 16, VARIANTS[name])


@pytest.mark.parametrize("queries", [5, 40])
@pytest.mark.parametrize(
    "variant",
    [PLAIN, Variant(window=3), Variant(chunk=64)],
    ids=["plain", "window", "chunk"],
)
def test_a_tree_node_sees_its_own_branch(half, variant, queries):
    """A chain, then nodes with the parents (-, 0, 0, 2, 1), across a page's border."""
    masks = [0b10, *[0] * (queries - 5), 0, 0, 0b1, 0b10, 0b11]
    check_attention(half, [(70, 1), (131 - queries, queries)], 2, 1, 32, variant, masks=masks)


@pytest.mark.parametrize("queries", [1, 3, 40])
def test_no_keys_give_zeros(half, queries):
    batch = paged_batch(half, [(0, queries)])
    batch = replace(batch, key_lengths=half.zeros((1,), np.int32), max_keys=0)
    cache = half.attention.allocate_cache(CacheSpec((2, 1, 32), HALF), 2).fill_(np.nan)
    out = half.attention.attention(
        normal(half, queries, 2, 32)[0], cache, batch, 1.0, VARIANTS["cross"]
    )
    assert not half.read(out)().any()


@pytest.mark.parametrize("requests", [[(130, 1), (50, 35)], on_gpu(LONG)], ids=["mixed", "long"])
def test_an_fp8_cache(ops, requests):
    variant = Variant(scales=CacheScales(key=0.5, value=0.25))
    check_attention(ops, requests, 4, 2, 128 if HAS_GPU else 16, variant, fp8=True)


def test_fp8_rounds_to_even_and_saturates():
    ops, exact = open_gpu("float32"), np.arange(127, dtype=np.uint8).view(FLOAT8).astype("f")
    ties = (exact[1:] + exact[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (0, 999)]
    values = np.concatenate([exact, ties, *near, [1e-9, 449, 464, 465, 480, 1e9, 3e38]], dtype="f")
    values = np.concatenate([values, -values]).reshape(1, 8, 128)
    cache, x = (
        ops.attention.allocate_cache(CacheSpec((2, 8, 128), FLOAT8.name), 2),
        ops.upload(values),
    )
    ops.attention.rope_store(x.clone(), x, x, Rotary(None), cache, paged_batch(ops, [(0, 1)]))
    stored = ops.read(cache[1, 1, :, 0])()
    np.testing.assert_array_equal(stored, to_float8(values[0]).view(np.uint8))


@pytest.mark.parametrize("splits", [(1, 64), (3, 128), on_gpu((32, 64))])
def test_any_split_of_the_keys(half, monkeypatch, splits):
    monkeypatch.setattr(tuning, "decode_splits", lambda *_: splits)
    check_attention(half, [(400, 1), (127, 1), (128, 1)], 2, 1, 32)


@needs_gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(8, 2, 128), (7, 1, 128), (6, 2, 64), (2, 2, 64), (2, 1, 256)]
)
def test_real_sizes(ops, heads, kv_heads, dim):
    check_attention(ops, LONG, heads, kv_heads, dim)


@needs_gpu
def test_the_shortest_prompts_for_hopper_prefill(half):
    check_attention(half, [(0, 64), (150, 200)], 2, 1, 128)
