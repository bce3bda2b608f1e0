"""Attention and latent attention through FlashInfer, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.cuda.test_attention import (
    FEW,
    LONG,
    MIXED,
    SINKS,
    VARIANTS,
    check_attention,
)
from tests.support import latent
from tests.support.gpu import HALF, assert_close, normal, on_gpu, open_gpu, paged_batch
from whimbrel.backends.cuda import flash_planner
from whimbrel.backends.cuda.mla import flash as flash_mla
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.core.cache import CacheSpec
from whimbrel.core.errors import SettingsError
from whimbrel.ops.attention import PLAIN, CacheScales, Variant
from whimbrel.ops.mla import LatentFormat, Latents, UpProjection
from whimbrel.ops.tensor import FLOAT8
from whimbrel.ops.weights import Dense

REFUSED = {"chunk": "chunked attention", "two-sided window": "two-sided windows"}
SCALES = CacheScales(key=0.5, value=0.25)
TREE = [0, 0, 0b1, 0b10, 0b11]  # nodes with the parents (-, 0, 0, 2, 1)
CONTEXT, PAGES = 512, 24
COLUMNS = "positions", "query_starts", "key_lengths", "page_starts"

# Steps of one shape each: the (cached, new) tokens of every request, and their masks.
STEPS = {
    "decodes": [([(0, 1), (63, 1), (5, 1)], None), ([(300, 1), (64, 1), (129, 1)], None)],
    "prompts": [([(9, 1), (0, 40), (3, 2)], None), ([(200, 1), (126, 7), (190, 35)], None)],
    "trees": [([(1, 5), (62, 5)], TREE + [0] * 5), ([(255, 5), (99, 5)], [0] * 5 + TREE)],
    # The third level of a draft, whose masks hide keys that earlier levels stored.
    "draft levels": [
        ([(5, 2), (65, 2)], [0b0101, 0b10101, 0b1010, 0b01011]),
        ([(129, 2), (300, 2)], [0b0110, 0b10011, 0b1001, 0b01101]),
    ],
}


@pytest.mark.parametrize("requests", [MIXED, [], [(300, 1)], on_gpu(LONG)], ids=str)
def test_decodes_and_prompts(flash, requests):
    check_attention(flash, requests, 4, 2, 64)


@pytest.mark.parametrize(
    "requests", [FEW, on_gpu([(256, 1), (190, 70)]), on_gpu(LONG)], ids=["few", "many", "long"]
)
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in REFUSED])
def test_variants(flash, name, requests):
    check_attention(flash, requests, 4, 1, 64, VARIANTS[name])


@pytest.mark.parametrize("requests", [[(130, 1), (50, 33)], on_gpu(LONG)], ids=["mixed", "long"])
def test_an_fp8_cache(flash, requests):
    check_attention(flash, requests, 4, 2, 64, Variant(scales=SCALES), fp8=True)


@pytest.mark.parametrize("queries", [5, on_gpu(40)])
@pytest.mark.parametrize("window", [None, 1, 3, 70])
def test_a_tree_node_sees_its_own_branch(flash, window, queries):
    requests, masks = [(70, 1), (135 - queries, queries)], [0b10, *[0] * (queries - 5), *TREE]
    check_attention(flash, requests, 2, 1, 64, Variant(window=window), masks=masks)


@pytest.mark.parametrize("queries", [1, 40])
def test_no_keys_give_zeros(flash, queries):
    batch = replace(paged_batch(flash, [(0, queries)]), key_lengths=flash.zeros((1,), np.int32))
    cache = flash.attention.allocate_cache(CacheSpec((2, 1, 64), HALF), 2).fill_(np.nan)
    q = normal(flash, queries, 2, 64)[0]
    out = flash.attention.attention(q, cache, batch, 1.0, VARIANTS["cross"])
    assert not flash.read(out)().any()


class Heads:
    """A layer of attention with a full cache, on the GPU and in the reference."""

    def __init__(self, ops, variant=PLAIN, heads=4):
        self.ops, self.variant, self.sizes = ops, variant, (heads, 64)
        self.host_cache = normal(ops, PAGES * ops.page_size, 2, 1, 64)[1]
        is_fp8 = variant.scales == SCALES
        self.host_cache = self.host_cache.astype(FLOAT8 if is_fp8 else ops.dtype)
        paged = self.host_cache.reshape(PAGES, -1, 2, 1, 64).transpose(0, 2, 3, 1, 4)
        self.cache = ops.upload(paged.view(np.uint8) if is_fp8 else paged)
        self.own = variant if variant.sinks is None else replace(variant, sinks=ops.upload(SINKS))

    def run(self, q, batch):
        return self.ops.attention.attention(q, self.cache, batch, 0.2, self.own)

    def expected(self, reference, q, batch):
        return reference.attention.attention(q, self.host_cache, batch, 0.2, self.variant)


class Latent:
    """The same for latent attention, on absorbed queries."""

    def __init__(self, ops, heads=3):
        self.ops, self.sizes = ops, (heads, 576)
        self.cache, self.host_cache = normal(ops, PAGES, ops.page_size, 576)

    def run(self, q, batch):
        parts = q[..., :512], q[..., 512:]
        return flash_mla.attend(self.ops.mla.planner, *parts, self.cache, 0.06, batch)

    def expected(self, reference, q, batch):
        if batch.masks is not None:
            batch = replace(batch, positions=batch.positions - np.bitwise_count(batch.masks))
        keys = Latents(self.host_cache, reference.mla.key_ranges(batch))
        format = LatentFormat(512, 64, "float32")
        return reference.mla.attend(q[..., :512], q[..., 512:], [keys], format, 0.06)


LAYERS = {
    "plain": Heads,
    "window": lambda ops: Heads(ops, Variant(window=4)),
    "all at once": lambda ops: Heads(ops, Variant(True, 70, None, 1.5, SINKS, SCALES)),
    "latent": Latent,
    "128 latent heads": lambda ops: Latent(ops, 128),
}


class Recording:
    """Layers that are recorded for steps like the one given, while the batch holds only zeros."""

    def __init__(self, ops, layers, requests, masks=None):
        self.ops, self.layers, given = ops, layers, paged_batch(ops, requests, masks)
        blank = {name: torch.zeros_like(getattr(given, name)) for name in COLUMNS}
        bounds = {"max_queries": len(given.tokens) - given.decodes or 1, "max_keys": CONTEXT}
        self.batch = replace(given, **blank, **bounds, pages=ops.zeros((PAGES,), np.int32))
        self.q, self.host_q = normal(ops, len(given.tokens), *layers[0].sizes)
        self.new_masks = None if masks is None else torch.zeros_like(given.masks)
        self.replay = ops.record(self.step)

    def step(self):
        if self.new_masks is not None:  # the device writes them in the same step, as in a cycle
            self.batch.masks.copy_(self.new_masks)
        return tuple(layer.run(self.q, self.batch) for layer in self.layers)

    def check(self, requests, masks=None):
        ops, reference = self.ops, ReferenceBackend(np.float32, self.ops.page_size)
        batch = paged_batch(reference, requests, masks)
        for name in *COLUMNS, "pages":
            ops.write(getattr(self.batch, name)[: len(getattr(batch, name))], getattr(batch, name))
        if masks is not None:
            ops.write(self.new_masks, batch.masks)
        for layer, out in zip(self.layers, self.replay(), strict=True):
            assert_close(ops, out, layer.expected(reference, self.host_q, batch), slack=2)


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_replay_follows_new_lengths_and_masks(flash, layer, steps):
    recording = Recording(flash, [layer(flash)], *steps[0])
    for step in steps:
        recording.check(*step)


@pytest.mark.parametrize("layer", [Heads, Latent])
def test_recordings_and_eager_passes_take_turns(flash, layer):
    """They share wrappers and buffers, which grow. One batch is recorded twice, and run eagerly."""
    layers = [layer(flash)]
    recordings = [(Recording(flash, layers, *steps[0]), steps) for steps in STEPS.values()]
    for turn in range(2):
        for recording, steps in recordings:
            recording.check(*steps[turn])
            recording.replay = flash.record(recording.step) if turn else recording.step
            recording.check(*steps[turn])
            recording.replay = flash.record(recording.step)


def test_an_eager_batch_is_planned_again_after_its_wrapper_has_served_another(flash, monkeypatch):
    monkeypatch.setattr(flash_planner, "_MOST_WRAPPERS", 0)  # so that the replay uses it too
    layer, q = Heads(flash), normal(flash, 1, 4, 64)[0]
    recording = Recording(flash, [layer], [(9, 1)])
    first, second = (paged_batch(flash, [(cached, 1)]) for cached in (5, 200))
    before, between, after = (layer.run(q, batch) for batch in (first, second, first))
    assert torch.equal(before, after) and not torch.equal(before, between)
    recording.check([(100, 1)])
    assert torch.equal(layer.run(q, first), before)


def test_a_replay_plans_once_for_each_kind_of_layer_and_launches_no_layer(flash, calls):
    windowed, steps = LAYERS["window"], STEPS["decodes"]
    recording = Recording(flash, [Heads(flash), windowed(flash)] * 3, *steps[0])
    calls.clear()
    recording.check(*steps[1])
    assert calls == {"plan": 2}


@pytest.mark.parametrize("name", ["prompts", "trees"])
@pytest.mark.parametrize("layer", [Heads, Latent])
def test_with_no_wrapper_left_layers_run_between_graphs(flash, calls, monkeypatch, layer, name):
    monkeypatch.setattr(flash_planner, "_MOST_WRAPPERS", 0)
    recording = Recording(flash, [layer(flash)] * 2, *STEPS[name][0])
    for step in STEPS[name]:
        recording.check(*step)
    assert calls["run"] == 2 * calls["plan"] > 0 and calls["__init__"] <= 2


@pytest.mark.parametrize(
    ("heads", "requests"),
    [(64, [(1, 3)] * 20), (64, [(300, 33)]), (256, [(0, 2)] * 19 + [(0, 33)])],
    ids=["many tiles", "many splits", "a long schedule"],
)
def test_a_shape_that_would_overflow_a_workspace_still_runs(flash, heads, requests):
    flash.attention.planner.has_fa3 &= heads == 256
    Recording(flash, [Heads(flash, heads=heads)], requests).check(requests)


def test_latent_shapes_share_their_wrappers(flash, calls):
    layers = [Latent(flash)]
    for count in range(5, 9):
        Recording(flash, layers, [(9, 1)] * count).check([(70, 1)] * count)
    assert calls["__init__"] == 1


@pytest.mark.parametrize(
    ("requests", "tree"),
    [
        ([(90, 1), (20, 3)], {}),
        ([], {}),
        on_gpu([(3, 1), (0, 70), (130, 300)], {}),
        on_gpu([(62, 5)], {"masks": TREE, "positions": [62, 63, 63, 64, 64]}),
    ],
    ids=str,
)
def test_projected_latent_attention(flash, requests, tree):
    format = LatentFormat(512, 64, HALF)

    def run(ops):
        def stack(first, rows, columns):
            parts = ([Dense(latent.numbers(first + h, rows, columns) / 16)] for h in range(2))
            return ops.linear.pack_stack(2, parts)

        batch = latent.batch_for(ops, requests, **tree)
        cache = ops.upload(normal(flash, len(batch.pages) + 1, 64, 576)[1].astype(ops.dtype))
        q, up = (
            latent.inputs(ops, batch, 2, 2, 80),
            UpProjection(stack(0, 512, 16), stack(2, 16, 512), 2),
        )
        keys = Latents(cache, ops.mla.key_ranges(batch))
        return ops.mla.attend_projected(q[..., :16], q[..., 16:], up, keys, format, 0.2, batch)

    latent.agree(flash, run)


@pytest.mark.parametrize(
    ("dim", "variant", "named"),
    [(80, PLAIN, "heads of size 80"), *((64, VARIANTS[key], REFUSED[key]) for key in REFUSED)],
)
def test_what_flashinfer_lacks_is_refused(flash, dim, variant, named):
    cache = flash.attention.allocate_cache(CacheSpec((2, 1, dim), HALF), 2)
    q, batch = normal(flash, 1, 2, dim)[0], paged_batch(flash, [(0, 1)])
    with pytest.raises(SettingsError, match=named):
        flash.attention.attention(q, cache, batch, 1.0, variant)


@pytest.mark.parametrize(
    ("format", "heads", "tokens", "named"),
    [
        (LatentFormat(512, 64, FLOAT8.name), 16, 1, "an FP8 latent cache"),
        (LatentFormat(256, 64, HALF), 16, 1, "latents other than 512"),
        (LatentFormat(512, 64, HALF), 256, 1, "over 128 heads"),
        (LatentFormat(512, 64, HALF), 128, 16384, "at max_num_batched_tokens 16384"),
    ],
)
def test_latents_that_flashinfer_lacks_are_refused(flash, format, heads, tokens, named):
    up, batch = UpProjection(None, None, heads), paged_batch(flash, [(0, tokens)])
    with pytest.raises(SettingsError, match=named):
        flash.mla.attend_projected(None, None, up, Latents(None, None), format, 1.0, batch)


def test_float32_is_refused():
    with pytest.raises(SettingsError, match="dtype float32"):
        open_gpu("float32", "flashinfer")
