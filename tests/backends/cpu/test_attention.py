from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, assert_same_bits, backends
from whimbrel.backends.cpu import CpuBackend
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.attention import PLAIN, CacheScales, Rotary, Variant
from whimbrel.ops.batch import Batch
from whimbrel.ops.norm import Norm

PAGE, PAGES_EACH = CpuBackend.page_size, 10


def precision(isa, dtype):
    """The tolerance of attention. Zen 4 and 5 round queries and weights to BF16."""
    return 0.01 if (isa, dtype) == ("avx512_vnni", "bfloat16") else 1e-5


class Layer:
    """One attention layer's random inputs for a few requests, on shuffled pages."""

    def __init__(self, rng, heads, kv_heads, dim, requests=3, norms=False):
        length = PAGE * PAGES_EACH
        self.shape = 2, kv_heads, dim
        self.qkv = activations(rng, requests, length, heads + 2 * kv_heads, dim)
        self.tables = 1 + rng.permutation(requests * PAGES_EACH).reshape(requests, -1)
        angles = rng.uniform(0, 7, (length, dim // 2)).astype(np.float32)
        weights = [Norm(activations(rng, dim), 1e-5) for _ in "qk"] if norms else []
        self.rotary = Rotary(np.concatenate([np.cos(angles), np.sin(angles)], axis=1), *weights)

    def cache(self, ops, dtype=None):
        spec = CacheSpec(self.shape, dtype or ops.dtype.name)
        cache = ops.attention.allocate_cache(spec, self.tables.size + 1)
        if isinstance(ops, CpuBackend):
            cache.bytes()[:] = 0xFF  # NaN in every float type
        return cache

    def batch(self, spans):
        """`spans` holds (request, first position, end)."""
        rows = [(request, p) for request, start, end in spans for p in range(start, end)]
        requests, positions = np.array(rows, np.int32).reshape(-1, 2).T.copy()
        counts, ends = [end - start for _, start, end in spans], [end for *_, end in spans]
        batch = Batch(
            tokens=None,
            positions=positions,
            slots=(self.tables[requests, positions // PAGE] * PAGE + positions % PAGE).astype("i4"),
            query_starts=np.cumsum([0, *counts], dtype=np.int32),
            key_lengths=np.array(ends, np.int32),
            page_starts=np.array([span[0] * PAGES_EACH for span in spans] + [0], np.int32),
            pages=self.tables.ravel().astype(np.int32),
            output_rows=None,
            decodes=0,
            max_queries=max(counts, default=1),
            max_keys=max(ends, default=1),
        )
        kv_heads = self.shape[1]
        return batch, np.split(self.qkv[requests, positions], [-2 * kv_heads, -kv_heads], axis=1)

    def step(self, ops, cache, spans, variant=PLAIN, **changes):
        batch, (q, k, v) = self.batch(spans)
        batch = replace(batch, **changes)
        q = ops.attention.rope_store(q, k, v, self.rotary, cache, batch, variant.scales)
        return ops.attention.attention(q, cache, batch, 0.2, variant)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "norms"),
    [
        ("float32", 6, 2, 64, False),
        ("float32", 2, 2, 18, True),
        ("float32", 14, 1, 16, False),
        ("float32", 7, 7, 16, False),
        ("float32", 16, 1, 512, False),  # Gemma 4 12B
        ("bfloat16", 16, 2, 512, True),  # Gemma 4 26B-A4B
        ("bfloat16", 3, 1, 80, True),
        ("float16", 4, 2, 32, False),
    ],
)
def test_matches_the_reference(isa, rng, dtype, heads, kv_heads, dim, norms):
    layer, both = Layer(rng, heads, kv_heads, dim, norms=norms), backends(isa, dtype)
    caches = [layer.cache(ops) for ops in both]
    # A norm's last bit can tip the rounding of a key.
    tolerance = max(precision(isa, dtype), 3e-3 if norms and dtype != "float32" else 0)
    steps = [[(0, 0, 131), (1, 0, 1)], [(1, 1, 2), (0, 131, 132), (2, 0, 33)], [(0, 132, 150)], []]
    for spans in steps:
        actual, expected = (layer.step(*pair, spans) for pair in zip(both, caches, strict=True))
        assert_close(actual, expected, tolerance)


SINKS = np.array([2.0, -1.0, 5.0], np.float32)
VARIANTS = {
    "plain": PLAIN,
    "window": Variant(window=37),
    "long window": Variant(window=150),
    "own key": Variant(window=1),
    "chunk": Variant(chunk=100),
    "capped, with sinks": Variant(soft_cap=1.5, sinks=SINKS),
}


@pytest.mark.parametrize(
    "variant",
    [*VARIANTS.values(), Variant(causal=False), Variant(causal=False, window=65)],
    ids=[*VARIANTS, "cross", "two-sided window"],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_variants_match_the_reference(isa, rng, variant, dtype):
    layer, both, tolerance = Layer(rng, 3, 1, 18), backends(isa, dtype), precision(isa, dtype)
    caches = [layer.cache(ops) for ops in both]
    for spans in [[(0, 0, 260)], [(1, 0, 1), (0, 260, 261)], [(0, 261, 264)]]:
        pairs = zip(both, caches, strict=True)
        assert_close(*(layer.step(*pair, spans, variant) for pair in pairs), tolerance)


def test_pages_before_the_window_are_not_read(isa, rng):
    layer, cpu, variant = Layer(rng, 3, 1, 16), CpuBackend("bfloat16", 2, isa), Variant(window=33)
    cache = layer.cache(cpu)
    whole = layer.step(cpu, cache, [(0, 0, 230)], variant)
    layer.tables[0, :5] = 0  # which holds NaN
    assert_same_bits(layer.step(cpu, cache, [(0, 192, 230)], variant), whole[192:])


def test_no_keys_give_zeros(isa, rng):
    layer, cpu = Layer(rng, 3, 1, 16), CpuBackend("bfloat16", 2, isa)
    lengths = np.array([0, 2], np.int32)
    out = layer.step(
        cpu, layer.cache(cpu), [(0, 0, 3), (1, 0, 2)], Variant(causal=False), key_lengths=lengths
    )
    assert not out[:3].any()
    assert out[3:].all()


def test_an_fp8_cache_scales_and_saturates(isa, rng):
    layer, both = Layer(rng, 4, 2, 48), backends(isa)
    layer.rotary = Rotary(None, query_scales=rng.uniform(1, 2, 200).astype(np.float32))
    variant = Variant(scales=CacheScales(key=0.004, value=0.005))  # the largest do not fit
    caches = [layer.cache(ops, "float8_e4m3fn") for ops in both]
    for spans in [[(0, 0, 140)], [(0, 140, 141)]]:
        pairs = zip(both, caches, strict=True)
        assert_close(*(layer.step(*pair, spans, variant) for pair in pairs))


@pytest.mark.parametrize(
    "variant", [PLAIN, Variant(window=2), Variant(chunk=64)], ids=["plain", "window", "chunk"]
)
def test_a_tree_node_sees_its_own_branch(isa, rng, variant):
    """Nodes with the parents (-, 0, 0, 2, 1), across a block's border."""
    layer, (cpu, reference) = Layer(rng, 3, 1, 16), backends(isa, "float32")
    tree = {
        "masks": np.array([0, 0, 0b1, 0b10, 0b11], np.int32),
        "positions": np.array([126, 127, 127, 128, 128], np.int32),
    }
    outs = []
    for ops in (cpu, reference):
        cache = layer.cache(ops)
        layer.step(ops, cache, [(0, 0, 126)], variant)
        outs.append(layer.step(ops, cache, [(0, 126, 131)], variant, **tree))
    assert_close(*outs)
    layer.qkv[0, 127:129] = layer.qkv[0, 128:130]
    chain = layer.step(cpu, layer.cache(cpu), [(0, 0, 129)], variant)
    assert_close(outs[0][[0, 2, 3]], chain[126:])


@pytest.mark.parametrize(
    ("dtype", "name"), [("float32", "plain"), *(("bfloat16", name) for name in VARIANTS)]
)
def test_bits_depend_on_neither_chunks_nor_splits_nor_threads(isa, rng, dtype, name):
    layer = Layer(rng, 3, 1, 32)
    alone, crowd = CpuBackend(dtype, 1, isa), CpuBackend(dtype, 3, isa)
    whole = layer.step(alone, layer.cache(alone), [(0, 0, 300)], VARIANTS[name])
    cache, borders = layer.cache(crowd), [0, 1, 50, 127, 128, 129, 255, 258, 259, 299, 300]
    for index, (start, end) in enumerate(pairwise(borders)):
        out = layer.step(crowd, cache, [(1, index, index + 1), (0, start, end)], VARIANTS[name])
        assert_same_bits(out[1:], whole[start:end])


def test_bad_batches_raise(rng):
    layer, cpu = Layer(rng, 4, 2, 16), CpuBackend("bfloat16", 2)
    cache, (batch, (q, k, v)) = layer.cache(cpu), layer.batch([(0, 0, 4), (1, 0, 2)])

    def wrong(field, *values):
        return replace(batch, **{field: np.array(values, np.int32)})

    for bad, problem in [
        (wrong("slots", 0, 0, 0, 0, 0, 10**6), "cache slot 1000000"),
        (wrong("positions", 0, 0, -1, 0, 0, 0), "position -1"),
    ]:
        with pytest.raises(ValueError, match=problem):
            cpu.attention.rope_store(q, k, v, layer.rotary, cache, bad)
    for bad, problem in [
        (wrong("pages", *[99] * 30), "page 99"),
        (wrong("key_lengths", 4, 10**6), "key length"),
        (wrong("key_lengths", 3, 2), "query count"),
        (wrong("query_starts", 0, 4, 7), "query offset"),
        (wrong("query_starts", 0, 4, 3), "query offset"),
        (wrong("page_starts", 0, -1, 0), "page table offset"),
        (wrong("page_starts", 0, 1), "page_starts"),
        (wrong("masks", 0, 0, 4, 0, 0, 0), "mask 4"),
    ]:
        with pytest.raises(ValueError, match=problem):
            cpu.attention.attention(q, cache, bad, 1.0)
    with pytest.raises(ValueError, match="no multiple"):
        cpu.attention.attention(q[:, :3], cache, batch, 1.0)
    for size in ("window", "chunk"):
        with pytest.raises(ValueError, match=f"{size} must be positive"):
            cpu.attention.attention(q, cache, batch, 1.0, Variant(**{size: 0}))


@pytest.mark.parametrize(("dim", "window"), [(32, None), (18, 9)])
def test_an_encoder_in_bfloat16_matches_the_reference_in_any_batch(isa, rng, dim, window):
    layer = Layer(rng, heads=2, kv_heads=1, dim=dim)

    def attend(ops, spans):
        batch, qkv = layer.batch(spans)
        cache = layer.cache(ops)
        return ops.attention.encoder_attention(qkv, Rotary(None), cache, batch, 0.2, window)

    ops, reference = backends(isa, "bfloat16")
    spans = [(0, 0, 1), (1, 0, 18), (2, 0, 131)]
    together = attend(ops, spans)
    assert_close(together, attend(reference, spans), 0.01)
    assert_same_bits(attend(ops, spans[2:]), together[19:])
