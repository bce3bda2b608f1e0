"""The part of `op_suite` that tests DeepSeek's ops, and the helpers of both."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest

from tests.support.op_coverage import covers
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.entries import decode_index, decode_latents
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.batch import Batch
from whimbrel.ops.hyper_connection import Mixing
from whimbrel.ops.indexer import IndexFormat, IndexOperands, IndexVectors
from whimbrel.ops.mla import LatentFormat, Latents, PartialRope, UpProjection
from whimbrel.ops.norm import Norm
from whimbrel.ops.tensor import BFLOAT16
from whimbrel.ops.weights import Dense

LONGEST = 640
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def reference_for(ops):
    return ReferenceBackend("float32", ops.page_size)


def numbers(seed, *shape):
    """Random values that every float type holds exactly."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return np.where(np.abs(values) < 2**-7, 0, values).astype(BFLOAT16).astype(np.float32)


def given(ops, x):
    """Upload `x` in the type of activations."""
    return ops.upload(x.astype(ops.activation_dtype))


def host(ops, tensor):
    return np.array(ops.read(tensor)())


def agree(ops, run, slack=1):
    """Assert that the tensors or arrays from `run(ops)` are close to the reference's."""
    results = (run(each) for each in (ops, reference_for(ops)))
    tuples = (each if isinstance(each, tuple) else (each,) for each in results)
    for actual, expected in zip(*tuples, strict=True):
        actual = actual if isinstance(actual, np.ndarray) else host(ops, actual)
        bound = slack * TOLERANCE[ops.dtype.name] * np.abs(expected).max(initial=0)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual.astype(np.float32), expected, 0, bound, equal_nan=False)


def rope_for(ops, size, **layout):
    angles = np.random.default_rng(0).uniform(0, 7, (LONGEST, size // 2)).astype(np.float32)
    return PartialRope(
        ops.upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)), **layout
    )


def batch_for(ops, requests, **columns):
    """A batch of (cached, new) token counts. Request r always owns the same shuffled pages."""
    size, each = ops.page_size, LONGEST // ops.page_size
    pages = 1 + np.random.default_rng(0).permutation(3 * each)
    counts, lengths = [new for _, new in requests], [sum(pair) for pair in requests]
    places = np.array([first + i for first, new in requests for i in range(new)], int)
    owners = np.repeat(np.arange(len(requests)), counts)
    columns = {
        "tokens": owners * LONGEST + places,  # the row of a test's inputs that each token takes
        "positions": places,
        "slots": pages[owners * each + places // size] * size + places % size,
        "query_starts": np.cumsum([0, *counts]),
        "key_lengths": lengths,
        "page_starts": np.arange(len(requests) + 1) * each,
        "pages": pages,
    } | columns
    return Batch(
        **{name: ops.upload(np.array(column, np.int32)) for name, column in columns.items()},
        output_rows=None,
        decodes=next((i for i, count in enumerate(counts) if count > 1), len(counts)),
        max_queries=max(counts, default=0),
        max_keys=max(lengths, default=0),
        spans=tuple(requests),
    )


def inputs(ops, batch, seed, *shape):
    """Random activations, of which a token always gets the same, whatever batch it is in."""
    size = int(np.prod(shape))
    windows = np.lib.stride_tricks.sliding_window_view(_noise(seed), size)[::37]
    return given(ops, windows[host(ops, batch.tokens)].reshape(-1, *shape))


@cache
def _noise(seed):
    return numbers(seed, 3 * LONGEST * 37 + 2**17)


def poisoned_cache(ops, spec):
    cache = ops.attention.allocate_cache(spec, 3 * LONGEST // ops.page_size + 1)
    cache[...] = 255 if spec.dtype == "uint8" else np.nan
    return cache


def from_start(requests):
    return [(0, sum(pair)) for pair in requests]


def stored_keys(ops, format, requests, ratio=1):
    keys = IndexVectors(*(poisoned_cache(ops, spec) for spec in format.specs(ratio)))
    batch, width = batch_for(ops, from_start(requests)), format.width
    norm = Norm(ops.upload(numbers(5, width)), 1e-6, True, ops.upload(numbers(6, width)))
    ops.indexer.store_index_keys(
        inputs(ops, batch, 7, width), norm, rope_for(ops, 8), format, keys, batch, ratio
    )
    return keys


@dataclass
class Attention:
    heads: int
    plain: int
    rotary: int
    dtype: str
    count: int | None = None  # keys to choose, by an indexer

    @property
    def format(self):
        return LatentFormat(self.plain, self.rotary, self.dtype)

    def cache(self, ops, requests, ratio=1):
        cache, batch = (
            poisoned_cache(ops, self.format.spec(ratio)),
            batch_for(ops, from_start(requests)),
        )
        norm = Norm(ops.upload(numbers(0, self.plain)), 1e-6)
        x = inputs(ops, batch, ratio, self.plain + self.rotary)
        ops.mla.store_latents(x, norm, rope_for(ops, self.rotary), self.format, cache, batch, ratio)
        return cache

    def keys(self, ops, requests, batch, ratio=1, window=None):
        ranges, chosen = ops.mla.key_ranges(batch, ratio, window), None
        if self.count and not window:
            format = IndexFormat(32, "float32")
            q, weights = (
                inputs(ops, batch, 3, 8, 32),
                ops.upload(numbers(4, 3 * LONGEST, 8)[host(ops, batch.tokens)]),
            )
            queries = ops.indexer.index_queries(
                q, weights, batch.positions, rope_for(ops, 8), format, (1.0, 1.0)
            )
            keys = stored_keys(ops, format, requests, ratio)
            chosen = ops.indexer.select(IndexOperands(*queries, keys, format, ranges), self.count)
        return Latents(self.cache(ops, requests, ratio), ranges, chosen)

    def run(self, ops, requests, sets=((1, None),), sinks=None, **columns):
        batch = batch_for(ops, requests, **columns)
        keys = [self.keys(ops, requests, batch, *each) for each in sets]
        q = inputs(ops, batch, 2, self.heads, self.plain + self.rotary)
        options = {} if sinks is None else {"whole_values": True, "sinks": ops.upload(sinks)}
        parts = q[..., : self.plain], q[..., self.plain :]
        out = ops.mla.attend(*parts, keys, self.format, self.plain**-0.5, **options)
        return host(ops, out).astype(np.float32)


class Suite:
    @pytest.mark.parametrize("layout", [{}, {"leading": True, "interleaved": False}])
    @pytest.mark.parametrize("inverse", [False, True])
    @covers("mla.rotate")
    def test_rotate(self, ops, layout, inverse):
        def run(ops):
            batch = batch_for(ops, [(7, 3)])
            x = inputs(ops, batch, 0, 3, 50)
            ops.mla.rotate(
                x[..., 4:], batch.positions, rope_for(ops, 36, **layout), inverse=inverse
            )
            return x

        agree(ops, run)

    @pytest.mark.parametrize("tokens", [0, 1, 21])
    @covers("linear.pack_stack", "linear.grouped_linear")
    def test_grouped_linear(self, ops, tokens):
        def run(ops):
            stack = ops.linear.pack_stack(3, ([Dense(numbers(seed, 20, 32))] for seed in range(3)))
            return ops.linear.grouped_linear(given(ops, numbers(9, tokens, 3, 48))[..., :32], stack)

        agree(ops, run)

    @pytest.mark.parametrize(("heads", "plain", "rotary"), [(3, 20, 6), (40, 160, 16)])
    @pytest.mark.parametrize("fp8", [False, True])
    @covers("mla.key_ranges", "mla.store_latents", "mla.attend")
    def test_attention(self, ops, heads, plain, rotary, fp8):
        case = Attention(heads, plain, rotary, "float8_e4m3fn" if fp8 else ops.dtype.name)
        for requests in [[(0, 1), (290, 1)], [(40, 1), (0, 5), (60, 7)], []]:
            # The last bit of a norm can tip the rounding of a value.
            agree(
                ops,
                lambda ops, requests=requests: case.run(ops, requests),
                500 if fp8 and ops.dtype == "float32" else 1,
            )

    @pytest.mark.parametrize("requests", [[(3, 1), (150, 1)], [(90, 1), (20, 9), (130, 40)], []])
    @covers("mla.attend_projected")
    def test_projected_attention(self, ops, requests):
        case = Attention(3, 32, 16, ops.dtype.name)

        def run(ops):
            def stack(first, rows, columns):
                parts = ([Dense(numbers(first + h, rows, columns) / 4)] for h in range(3))
                return ops.linear.pack_stack(3, parts)

            batch, up = (
                batch_for(ops, requests),
                UpProjection(stack(0, 32, 16), stack(3, 24, 32), 3),
            )
            q, keys = inputs(ops, batch, 2, 3, 32), case.keys(ops, requests, batch)
            return ops.mla.attend_projected(
                q[..., :16], q[..., 16:], up, keys, case.format, 0.2, batch
            )

        agree(ops, run)

    @pytest.mark.parametrize(("ratio", "count"), [(4, 9), (128, None)])
    def test_a_window_and_compressed_keys_with_sinks(self, ops, ratio, count):
        case, requests = Attention(4, 16, 8, ops.dtype.name, count), [(300, 1), (0, 5), (253, 4)]
        sets = (1, 20), (ratio, None)
        agree(ops, lambda ops: case.run(ops, requests, sets, numbers(0, 4) + 2))

    @pytest.mark.parametrize("count", [None, 20])
    def test_a_tree(self, ops, count):
        case = Attention(2, 16, 8, ops.dtype.name, count)
        tree = {"masks": [0, 0, 0b1, 0b10, 0b11], "positions": [62, 63, 63, 64, 64]}
        agree(ops, lambda ops: case.run(ops, [(62, 5)], **tree))

    def test_an_fp8_latent_is_656_bytes_and_within_its_rounding(self, ops):
        exact, rounded = (Attention(1, 512, 64, dtype) for dtype in ("float32", "float8_e4m3fn"))
        slots = host(ops, batch_for(ops, [(0, 3)]).slots)
        rows = host(ops, rounded.cache(ops, [(0, 3)])).reshape(-1, 656)[slots]
        expected = exact.cache(reference_for(ops), [(0, 3)]).reshape(-1, 576)[slots]
        np.testing.assert_allclose(decode_latents(rows, rounded.format), expected, 2**-4, 1e-4)

    @pytest.mark.parametrize("encoding", ["float32", "fp8", "mxfp4"])
    @pytest.mark.parametrize("ratio", [1, 4])
    @covers("indexer.store_index_keys")
    def test_the_key_store(self, ops, encoding, ratio):
        format = IndexFormat(64, encoding, hadamard=ratio == 1)
        actual, expected = (
            IndexVectors(
                *(host(each, part) for part in stored_keys(each, format, [(0, 70)], ratio))
            )
            for each in (ops, reference_for(ops))
        )
        written = (expected.scales != 255).any(axis=2)
        assert written.sum() == 70 // ratio
        assert (actual.values[~written] == 255).all()
        a, b = (
            decode_index(IndexVectors(*(part[written] for part in keys)), format)
            for keys in (actual, expected)
        )
        assert np.isclose(a, b, 1e-5, 1e-5).mean() > 0.999

    def test_a_slot_of_minus_one_is_skipped(self, ops):
        format = IndexFormat(32, "fp8")
        keys = IndexVectors(*(poisoned_cache(ops, spec) for spec in format.specs()))
        batch, norm = batch_for(ops, [(0, 1)], slots=[-1]), Norm(ops.upload(numbers(0, 32)), 1e-6)
        ops.indexer.store_index_keys(
            inputs(ops, batch, 0, 32), norm, rope_for(ops, 8), format, keys, batch
        )
        assert all((host(ops, part) == 255).all() for part in keys)

    @pytest.mark.parametrize(("ratio", "overlap"), [(4, True), (128, False)])
    @covers("mla.compress")
    def test_the_compressor(self, ops, ratio, overlap):
        def run(ops):
            state, outs = poisoned_cache(ops, CacheSpec((80,), "float32")), []
            bias = ops.upload(numbers(2, ratio, 40))
            for requests in [(0, 126), (0, 3)], [(126, 5), (3, 1)]:
                batch = batch_for(ops, requests)
                x = inputs(ops, batch, 0, 80)
                outs.append(
                    host(
                        ops,
                        ops.mla.compress(x[:, :40], x[:, 40:], bias, state, batch, overlap=overlap),
                    )
                )
            return np.concatenate(outs)

        agree(ops, run)

    @pytest.mark.parametrize("streams", [3, 4])
    @covers(
        "hyper_connection.spread_streams",
        "hyper_connection.read_streams",
        "hyper_connection.write_streams",
    )
    def test_hyper_connections(self, ops, streams):
        def run(ops):
            count, hyper = streams * (streams + 2), ops.hyper_connection
            mixing = Mixing(*(ops.upload(numbers(seed, count)) for seed in (0, 1)), 1e-6, 1e-3, 5)
            state = hyper.spread_streams(given(ops, numbers(2, 5, 37)), streams)
            for seed in (3, 4):
                x, routes = hyper.read_streams(state, ops.upload(numbers(seed, 5, count)), mixing)
                state = hyper.write_streams(x, state, routes)
            head = replace(mixing, scales=mixing.scales[:streams], bias=mixing.bias[:streams])
            return hyper.read_streams(state, ops.upload(numbers(5, 5, streams)), head)[0]

        agree(ops, run)
