"""Every op against the reference back end, in cases that any back end can run.

A back end's `test_ops.py` subclasses `Suite`, and provides the fixture `ops`. Its other tests go
deeper where its own kernels branch. This module needs only NumPy.
"""

from dataclasses import fields, replace

import numpy as np
import pytest

from tests.support import latent, lora, recurrent
from tests.support.latent import (
    LONGEST,
    agree,
    batch_for,
    from_start,
    given,
    host,
    inputs,
    numbers,
    poisoned_cache,
    reference_for,
    rope_for,
    stored_keys,
)
from tests.support.op_coverage import covers
from tests.support.weights import random_weight, width_for
from whimbrel.core.cache import CacheSpec
from whimbrel.core.step import NOT_FINITE, PENDING
from whimbrel.ops.activation import GELU_TANH, RELU2, SILU, Activation
from whimbrel.ops.attention import PLAIN, CacheScales, Rotary, Variant
from whimbrel.ops.batch import GroupPages
from whimbrel.ops.indexer import Columns, IndexFormat, IndexOperands
from whimbrel.ops.moe import Routing
from whimbrel.ops.norm import Norm
from whimbrel.ops.sampling import FloatParam, IntParam, SamplerState
from whimbrel.ops.speculation import Runs, TreeShape
from whimbrel.ops.tree import new_tree
from whimbrel.ops.weights import Dense

each_count = pytest.mark.parametrize("tokens", [0, 3])
CLIPPED = Activation(1.702, limit=1.0, shift=1.0)
VARIANTS = {
    "plain": PLAIN,
    "window": Variant(window=37),
    "chunk": Variant(chunk=50),
    "capped, with sinks": Variant(soft_cap=1.5, sinks=np.array([2, -1, 5, -np.inf], np.float32)),
    "cross": Variant(causal=False),
    "two-sided window": Variant(causal=False, window=9),
}
_RANDOM = np.random.default_rng(0)
ROUTINGS = {
    "softmax": Routing(3, True),
    "groups": Routing(2, False, "sigmoid", groups=3, kept_groups=1),
    "biased groups": Routing(3, True, "sigmoid", 2.5, 3, 2, bias=numbers(1, 12)),
    "table": Routing(2, True, "sqrtsoftplus", table=_RANDOM.integers(0, 12, (9, 2), np.int32)),
}


def equal(ops, run):
    """Assert that the tensors from `run(ops)` hold exactly the reference's values."""
    reference = reference_for(ops)
    for actual, expected in zip(run(ops), run(reference), strict=True):
        np.testing.assert_array_equal(host(ops, actual), host(reference, expected), strict=True)


def ints(ops, values):
    return ops.upload(np.array(values, np.int32))


def strided(ops, seed, tokens, width):
    """Activations that are some columns of wider rows."""
    return given(ops, numbers(seed, tokens, width + 32))[:, 16:-16]


def uploaded(ops, parameters):
    """A copy of a dataclass, with its arrays on the device."""
    arrays = {k: v for k, v in vars(parameters).items() if isinstance(v, np.ndarray)}
    return replace(parameters, **{name: ops.upload(array) for name, array in arrays.items()})


def kv_cache(ops, requests, dtype=None, rotary=None, scales=PLAIN.scales):
    """A cache of 2 KV heads of size 32 with every key of `requests`, and the rotated queries."""
    spec = CacheSpec((2, 2, 32), dtype or ops.dtype.name)
    cache = ops.attention.allocate_cache(spec, 3 * LONGEST // ops.page_size + 1)
    if hasattr(cache, "fill_"):  # a tensor, whose memory could hold anything
        cache.fill_(np.nan if cache.is_floating_point() else 255)
    batch = batch_for(ops, from_start(requests))
    q, k, v = (inputs(ops, batch, seed, heads, 32) for seed, heads in enumerate((4, 2, 2)))
    return cache, ops.attention.rope_store(q, k, v, rotary or Rotary(None), cache, batch, scales)


def attend(ops, cache, requests, variant=PLAIN, **columns):
    batch = batch_for(ops, requests, **columns)
    q = inputs(ops, batch, 5, 4, 32)
    return ops.attention.attention(q, cache, batch, 0.25, uploaded(ops, variant))


def sampler_state(ops, requests, vocab):
    """Requests with random mixes of all settings."""
    random = np.random.default_rng(0)
    floats = np.zeros((requests, len(FloatParam)), np.float32)
    for column, values in {
        FloatParam.TEMPERATURE: [0, 0.7, 3, 9],
        FloatParam.TOP_P: [1, 1, 0.6, 0],
        FloatParam.MIN_P: [0, 0, 0.2],
        FloatParam.REPETITION_PENALTY: [1, 3],
        FloatParam.FREQUENCY_PENALTY: [0, -0.5, 2],
        FloatParam.PRESENCE_PENALTY: [0, 1],
    }.items():
        floats[:, column] = random.choice(values, requests)
    words = random.integers(-(2**31), 2**31, (requests, len(IntParam)), np.int32)
    words[:, IntParam.TOP_K] = random.choice([0, 0, 2, 40], requests)
    words[:, IntParam.USES] = np.arange(requests) % 8
    counts = random.integers(0, 6, (requests, vocab), np.int32)
    allowed = random.integers(-(2**31), 2**31, (requests, -(-vocab // 32)), np.int32)
    tables = floats, words, numbers(0, requests, vocab), counts, allowed, 0 * counts[:, 0]
    return SamplerState(*map(ops.upload, tables))


class Suite(latent.Suite, lora.Suite, recurrent.Suite):
    @each_count
    @covers("tensor.take_rows", "tensor.put_rows", "tensor.add", "tensor.scale_rows")
    def test_rows(self, ops, tokens):
        def run(ops):
            x, rows = strided(ops, 0, tokens, 50), ints(ops, [2, 0, 1][:tokens])
            total = given(ops, numbers(1, tokens, 50))
            ops.tensor.put_rows(ops.tensor.take_rows(x, rows), total, rows)
            ops.tensor.add(ops.tensor.scale_rows(x, ops.upload(numbers(2, tokens, 1))), total)
            return total

        agree(ops, run)

    @each_count
    @covers("tensor.scratch", "tensor.join")
    def test_join(self, ops, tokens):
        agree(ops, lambda ops: ops.tensor.join([strided(ops, n, tokens, n) for n in (16, 50)]))

    @each_count
    @pytest.mark.parametrize(("shape", "centered"), [((54,), False), ((3, 18), True)])
    @covers("norm.rms_norm", "norm.add_rms_norm")
    def test_norms(self, ops, tokens, shape, centered):
        def run(ops):
            bias = numbers(1, *shape) if centered else None
            norm = uploaded(ops, Norm(numbers(0, *shape), 0.1, centered, bias))
            x, residual = (strided(ops, seed, tokens, 54) for seed in (2, 3))
            outputs = ops.norm.rms_norm(x, norm), ops.norm.add_rms_norm(x, residual, norm, 0.3)
            return np.stack([host(ops, each) for each in (*outputs, residual)])

        agree(ops, run)

    @each_count
    @covers("activation.gate", "activation.multiply", "activation.relu2", "activation.gelu")
    def test_activations(self, ops, tokens):
        def pair(ops):
            return (strided(ops, seed, tokens, 37) for seed in (0, 1))

        agree(ops, lambda ops: ops.activation.gelu(next(pair(ops))))
        agree(ops, lambda ops: ops.activation.gelu(next(pair(ops)), tanh=True))
        agree(ops, lambda ops: ops.activation.relu2(next(pair(ops))))
        for each in SILU, GELU_TANH, CLIPPED:
            agree(ops, lambda ops, each=each: ops.activation.gate(*pair(ops), each))
        for sigmoid in False, True:
            agree(ops, lambda ops, each=sigmoid: ops.activation.multiply(*pair(ops), each))

    @each_count
    @covers("activation.clamp")
    def test_clamp(self, ops, tokens):
        agree(ops, lambda ops: ops.activation.clamp(strided(ops, 0, tokens, 37), -0.25, 0.75))

    @each_count
    @pytest.mark.parametrize("name", ["bfloat16", "int4-64", "q6_k", "fp8-128", "mxfp4"])
    @covers("linear.pack", "linear.embed", "linear.linear", "linear.gated_linear", "linear.logits")
    def test_products(self, ops, tokens, name):
        width, random = width_for(name, 128), np.random.default_rng(0)
        parts = [random_weight(name, random, 24, width, bias=True) for _ in range(2)]
        table = [replace(part, bias=None) for part in parts]

        def run(ops):
            linear, x = ops.linear, strided(ops, 0, tokens, width)
            return (
                linear.linear(x, linear.pack(parts)),
                linear.gated_linear(x, linear.pack(parts, gated=True), SILU),
                linear.logits(x, linear.pack(parts), 0.5, 4.0),
                linear.embed(ints(ops, [47, 0, 47][:tokens]), linear.pack(table), 2.0),
            )

        agree(ops, run)

    @pytest.mark.parametrize("normed", [False, True])
    @pytest.mark.parametrize("width", [32, 10])
    @covers("attention.allocate_cache", "attention.rope_store")
    def test_rope(self, ops, normed, width):
        def run(ops):
            norms = [Norm(ops.upload(numbers(seed, 32) / 2), 0.1) for seed in range(2 * normed)]
            factors = ops.upload(numbers(2, LONGEST)) if normed else None
            rotary = Rotary(rope_for(ops, width).cos_sin, *norms, query_scales=factors)
            cache, q = kv_cache(ops, [(0, 70)], rotary=rotary)
            return q, attend(ops, cache, [(69, 1)])

        agree(ops, run)

    @pytest.mark.parametrize("name", VARIANTS)
    @covers("attention.attention")
    def test_paged_attention(self, ops, name):
        for requests in [(0, 1), (130, 1), (50, 35)], [(3, 4), (70, 4)], []:
            agree(
                ops,
                lambda ops, each=requests: attend(
                    ops, kv_cache(ops, each)[0], each, VARIANTS[name]
                ),
            )

    @pytest.mark.parametrize("window", [None, 9])
    @covers("attention.encoder_attention")
    def test_encoder_attention(self, ops, window):
        def run(ops):
            cache, _ = kv_cache(ops, [])
            batch = batch_for(ops, [(0, 1), (0, 131), (0, 18)])
            qkv = [inputs(ops, batch, seed, heads, 32) for seed, heads in enumerate((4, 2, 2))]
            rotary = Rotary(ops.upload(numbers(3, 131, 16)) if window else None)
            return ops.attention.encoder_attention(qkv, rotary, cache, batch, 0.25, window)

        agree(ops, run)

    def test_an_fp8_kv_cache(self, ops):
        requests, variant = [(130, 1), (0, 9)], Variant(scales=CacheScales(0.5, 2**-8))

        def run(ops):
            cache, _ = kv_cache(ops, requests, "float8_e4m3fn", scales=variant.scales)
            return attend(ops, cache, requests, variant)

        agree(ops, run)

    @pytest.mark.parametrize("variant", [PLAIN, Variant(window=3), Variant(chunk=8)], ids=str)
    def test_paged_attention_over_a_tree(self, ops, variant):
        tree = {"masks": [0, 0, 0b1, 0b10, 0b11], "positions": [62, 63, 63, 64, 64]}
        agree(ops, lambda ops: attend(ops, kv_cache(ops, [(62, 5)])[0], [(62, 5)], variant, **tree))

    @pytest.mark.parametrize("encoding", ["float32", "fp8", "mxfp4"])
    @covers("indexer.index_queries", "indexer.index_logits", "indexer.select")
    def test_the_indexer(self, ops, encoding):
        format, requests = IndexFormat(64, encoding), [(90, 1), (0, 3)]

        def operands(ops, window=None):
            batch, weights = batch_for(ops, requests), ops.upload(numbers(1, 4, 8))
            q, rope = inputs(ops, batch, 0, 8, 64), rope_for(ops, 8)
            queries = ops.indexer.index_queries(q, weights, batch.positions, rope, format, (2, 0.3))
            ranges = ops.mla.key_ranges(batch, window=window)
            return IndexOperands(*queries, stored_keys(ops, format, requests), format, ranges)

        def logits(ops, columns, window=None):
            out = ops.indexer.index_logits(operands(ops, window), uploaded(ops, columns))
            return np.nan_to_num(host(ops, out), nan=np.nan, neginf=-99)

        def chosen(ops):
            return [ops.upload(np.sort(host(ops, ops.indexer.select(operands(ops), 7))))]

        blocks = np.array([[5, 1]] + [[0, 2]] * 3, np.int32)
        # A GPU's FP8 matrix instructions sum with fewer bits than float32 has.
        slack = 100 if encoding != "float32" and ops.dtype == np.float32 else 1
        agree(ops, lambda ops: logits(ops, Columns(96, clean=True)), slack)
        agree(ops, lambda ops: logits(ops, Columns(32, relative=True), window=20)[0, :20], slack)
        agree(ops, lambda ops: logits(ops, Columns(16, blocks=blocks, block_size=8))[0], slack)
        equal(ops, chosen)

    @each_count
    @pytest.mark.parametrize("name", ROUTINGS)
    @covers("moe.route")
    def test_routing(self, ops, tokens, name):
        def run(ops):
            logits = ops.upload((2 * numbers(0, tokens, 12)).round())  # with ties
            routing = uploaded(ops, ROUTINGS[name])
            return ops.moe.route(logits, routing, ints(ops, [8, 0, 3][:tokens]))

        agree(ops, lambda ops: run(ops)[0])
        equal(ops, lambda ops: run(ops)[1:])

    @each_count
    @pytest.mark.parametrize(
        ("activation", "has_shared"), [(CLIPPED, False), (CLIPPED, True), (RELU2, True)], ids=str
    )
    @covers("moe.pack_experts", "moe.experts")
    def test_experts(self, ops, tokens, activation, has_shared):
        def weight(seed, *shape):
            return Dense(numbers(seed, *shape) / 8, numbers(seed, shape[0]))

        def run(ops):
            gated = activation != RELU2
            parts = ([weight(e, 24, 32), weight(4 + e, 24, 32)][: 1 + gated] for e in range(4))
            gate_up = ops.moe.pack_experts(4, parts, gated=gated)
            down = ops.moe.pack_experts(4, ([weight(8 + e, 32, 24)] for e in range(4)))
            ids = ints(ops, [[3, 0], [-1, 3], [-1, -1]])[:tokens]
            x, weights = strided(ops, 0, tokens, 32), ops.upload(numbers(1, tokens, 2))
            shared = given(ops, numbers(2, tokens, 32)) if has_shared else None
            return ops.moe.experts(x, gate_up, down, weights, ids, activation, shared)

        agree(ops, run)

    @pytest.mark.parametrize("rows", [0, 24])
    @covers("sampling.process_logits")
    def test_processed_logits(self, ops, rows):
        def run(ops):
            state, logits = sampler_state(ops, 24, 203), ops.upload(3 * numbers(1, rows, 203))
            processed = ops.sampling.process_logits(logits, ints(ops, np.arange(rows)), state)
            return ops.upload(np.maximum(ops.read(processed)(), -1000))

        agree(ops, run)

    @pytest.mark.parametrize("rows", [0, 24])
    @covers("sampling.sample", "sampling.fill_pending")
    def test_the_same_draws(self, ops, rows):
        def run(ops):
            state, tokens = sampler_state(ops, 24, 203), []
            req_indices = ints(ops, np.random.default_rng(0).permutation(24)[:rows])
            for step, logits in enumerate(
                [3 * numbers(1, rows, 203), numbers(2, rows, 203).round()]
            ):
                positions = ints(ops, 997 * np.arange(rows) + step)
                tokens.append(
                    ops.sampling.sample(ops.upload(logits), req_indices, positions, state)
                )
            waiting = ints(ops, [PENDING, 7] * 13)
            ops.sampling.fill_pending(waiting, req_indices, state)
            return *tokens, waiting, state.counts

        equal(ops, run)

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    def test_a_row_that_is_not_finite_is_marked(self, ops, value):
        logits, rows = numbers(0, 4, 203), ints(ops, range(4))
        state = sampler_state(ops, 4, 203)
        logits[0] = logits[1, 5] = logits[2, -1] = value
        tokens = host(ops, ops.sampling.sample(ops.upload(logits), rows, rows, state))
        assert (tokens == NOT_FINITE).tolist() == [True, True, True, False]
        assert all(0 <= token < 203 for token in host(ops, state.last_tokens))

    @each_count
    @pytest.mark.parametrize("top", [0, 5])
    @covers("sampling.logprobs")
    def test_logprobs(self, ops, tokens, top):
        def run(ops):
            logits = ops.upload((2 * numbers(0, tokens, 203)).round() + 0)  # with ties
            return ops.sampling.logprobs(logits, ints(ops, [202, NOT_FINITE, 9][:tokens]), top)

        agree(ops, lambda ops: run(ops)[1])
        equal(ops, lambda ops: run(ops)[::2])

    @pytest.mark.parametrize(
        ("shape", "border"), [(TreeShape(3, 1, 4), 32), (TreeShape(4, 3, 14), 0)], ids=str
    )
    @covers(
        "speculation.grow",
        "speculation.place_frontier",
        "speculation.place_nodes",
        "speculation.walk",
        "speculation.keep_runs",
        "speculation.fill_bonus_tokens",
        "speculation.fill_accept_out_cache_loc",
        "speculation.compact",
    )
    def test_a_cycle_of_speculation(self, ops, shape, border):
        requests = [(cached, shape.nodes) for cached in (62, 0, 30)]

        def cycle(ops):
            tree, frontiers = drafted_tree(ops, shape)
            batch = batch_for(ops, requests)
            ops.speculation.place_nodes(tree, batch, ints(ops, [2, 0, 1]))
            walk_tree(ops, tree, batch, border)
            runs = Runs(ints(ops, [9] * 4), ints(ops, np.full((4, 7), 9)), None)
            ops.speculation.keep_runs(tree, ints(ops, [2, 0, 1]), runs)
            bonus, index = ints(ops, [0] * 3), ops.view(tree.accept_index, (-1,))
            accepted = ops.view(tree.accept_tokens, (-1,))
            ops.speculation.fill_bonus_tokens(accepted, tree.accept_lens, bonus, shape.steps + 1)
            ops.speculation.fill_accept_out_cache_loc(index, batch.slots, tree.accept_slots)
            columns = [getattr(tree, each.name) for each in fields(tree)[1:]] + list(runs[:2])
            return tree, batch, [*columns, *frontiers, batch.tokens, batch.positions, bonus]

        def compacted(ops):
            (tree, batch, _), (cache, _) = cycle(ops), kv_cache(ops, requests)
            rows = poisoned_cache(ops, CacheSpec((6,), "float32"))
            ops.write(rows, numbers(0, *rows.shape))
            for each in cache, rows:
                ops.speculation.compact(each, batch.slots, tree)
            return attend(ops, cache, requests), rows

        assert host(ops, cycle(ops)[0].accept_lens).tolist() == [1, 2, 2 if border else 3]
        equal(ops, lambda ops: cycle(ops)[2])
        agree(ops, compacted)

    @covers("speculation.shift_rows", "speculation.fill_latest")
    def test_a_batch_follows_the_runs_before_it(self, ops):
        size, indices, kinds = ops.page_size, ints(ops, [3, 0, 2, 1]), ("full", "window")
        lens, tokens = ints(ops, [4, 0, 2, 1]), ints(ops, 10 + np.arange(20).reshape(4, 5))
        runs = Runs(lens, tokens, ints(ops, [50, 51, 52, 99]))

        def batch_at(starts):
            places, owners = np.add.outer(starts, np.arange(4)), np.arange(4)[:, None]
            groups = {}
            for kind, pages in zip(kinds, (np.arange(8)[::-1], np.arange(8) + 9), strict=True):
                slots = pages[2 * owners + places // size] * size + places % size
                columns = slots.ravel(), [0, 2, 4, 6, 0], pages
                groups[kind] = GroupPages(*(ints(ops, column) for column in columns))
            batch, full = batch_for(ops, [(0, 4)]), groups["full"]
            own = {"positions": ints(ops, places.ravel() + 100), "groups": groups}
            own |= {"key_lengths": ints(ops, np.add(starts, 4)), "tokens": ints(ops, [0] * 16)}
            return replace(batch, slots=full[0], page_starts=full[1], pages=full[2], **own)

        def columns(batch):
            slots = (batch.groups[kind].slots for kind in kinds)
            return [host(ops, it).tolist() for it in (batch.positions, batch.key_lengths, *slots)]

        batch = batch_at([5, size - 5, size - 1, 0])
        ops.speculation.shift_rows(batch, indices, runs, size)
        assert columns(batch) == columns(batch_at([5, size - 2, size, 0]))
        for known, expected in [
            ([1, 2, PENDING], [[1, 2, 60], [11, 12, 50], [2, 20, 52], [1, 2, 51]]),
            ([PENDING], [[60], [50], [52], [51]]),
            ([1, 2, 70], [[1, 2, 70]] * 4),
        ]:
            rows = ints(ops, [[*known, 7]] * 4)
            ops.speculation.fill_latest(rows[:, :-1], indices, runs, 60)
            assert host(ops, rows).tolist() == [[*row, 7] for row in expected]


def drafted_tree(ops, shape):
    """A tree for three requests, and the tokens and positions of each batch of its frontier."""
    tree, frontiers, k = new_tree(ops, 3, shape), [], shape.topk
    vocabulary = ints(ops, 3 * np.arange(99))
    for level in range(shape.steps):
        rows = 3 * (k if level % 2 else 1)  # at level 2, all nodes get the same children
        ids = np.random.default_rng(level).random((rows, 99)).argsort()[:, :k]
        logprobs = (2 * numbers(level, rows, k) - 1).round() / 2 + 0  # with ties, and some above 0
        logprobs[0, -1] = np.nan
        ops.speculation.grow(tree, level, ints(ops, ids), ops.upload(logprobs), vocabulary)
        if level + 1 < shape.steps:
            batch = batch_for(ops, [(40 + level * k, k)] * 3)
            ops.speculation.place_frontier(tree, batch)
            frontiers += batch.tokens, batch.positions
    return tree, frontiers


def walk_tree(ops, tree, batch, border):
    """Request r takes r steps, by late children that have children if it can, and then leaves."""
    tokens, parents = host(ops, batch.tokens).reshape(3, -1), host(ops, tree.node_parents)
    for depth in range(tree.shape.steps + 1):
        sampled = [1] * 3  # which no draft token is
        for r, node in enumerate(host(ops, tree.rows) % tree.shape.nodes):
            children = 1 + np.flatnonzero(parents[r, 1:] == node)
            if depth < r and len(children):
                sampled[r] = tokens[r, max(children, key=lambda c: (c in parents[r], c))]
        ops.speculation.walk(tree, depth, batch, ints(ops, sampled), 9, border)
