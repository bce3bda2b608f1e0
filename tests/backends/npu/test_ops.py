"""Every op against the reference, with `torch_npu` or its stand-in."""

import numpy as np
import pytest

from tests.backends.npu import stand_in
from tests.backends.npu.conftest import needs_stand_in
from tests.backends.pytorch.watching import Portable
from tests.support import latent, op_suite
from tests.support.latent import agree, batch_for, from_start, inputs, numbers
from whimbrel.backends.pytorch import encodings
from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import EngineSettings
from whimbrel.loader.device import open_device
from whimbrel.ops.attention import PLAIN, Rotary, Variant
from whimbrel.ops.norm import Norm


@pytest.fixture
def ops(npu, monkeypatch):
    monkeypatch.setattr(encodings, "HAS_FLOAT8", ())
    with Portable():
        yield open_device(EngineSettings(device="npu"))


class TestAgainstTheReference(op_suite.Suite):
    pass


def met(ops):
    return {limit.name for limit in ops.limits.met}


@pytest.mark.parametrize(
    "variant", [PLAIN, Variant(window=37), Variant(window=200), Variant(chunk=150)], ids=str
)
def test_pages_before_a_window_are_not_read(ops, variant):
    requests = [(430, 1), (2, 1), (380, 140)]

    def run(own):
        cache, _ = op_suite.kv_cache(own, requests)
        if own is ops and variant is not PLAIN:
            first = batch_for(ops, requests)
            cache[first.pages[first.page_starts[[0, 2]]]] = np.nan
        return op_suite.attend(own, cache, requests, variant)

    agree(ops, run)
    assert not met(ops)


@pytest.mark.parametrize("soft_cap", [None, 5.0], ids=["fused", "plain"])
def test_a_request_with_no_keys_gets_zeros(ops, soft_cap):
    requests, variant = [(0, 1), (40, 1)], Variant(causal=False, soft_cap=soft_cap)

    def run(ops):
        cache, _ = op_suite.kv_cache(ops, requests)
        return op_suite.attend(ops, cache, requests, variant, key_lengths=[0, 41])

    agree(ops, run)


def test_requests_that_share_more_pages_than_the_cache_has(ops):
    def run(ops):
        cache = ops.attention.allocate_cache(CacheSpec((2, 2, 32), ops.dtype.name), 3)
        shared = {"pages": [1, 2], "page_starts": [0] * 4}
        batch = batch_for(ops, [(0, 200)], **shared, slots=128 + np.arange(200))
        q, k, v = (inputs(ops, batch, seed, heads, 32) for seed, heads in enumerate((4, 2, 2)))
        ops.attention.rope_store(q, k, v, Rotary(None), cache, batch)
        return op_suite.attend(ops, cache, [(199, 1), (140, 1), (170, 1)], **shared)

    agree(ops, run)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "limits"),
    [
        (64, 1, 16, set()),
        (1, 1, 512, set()),
        (65, 1, 16, {"HEADS"}),
        (260, 130, 16, {"HEADS"}),
        (2, 1, 72, {"HEAD_DIM"}),
        (1, 1, 896, {"HEAD_DIM", "ROTATED"}),
    ],
)
def test_shapes_at_and_past_the_limits(ops, heads, kv_heads, head_dim, limits):
    def run(ops):
        cache = ops.attention.allocate_cache(CacheSpec((2, kv_heads, head_dim), ops.dtype.name), 2)
        batch = batch_for(ops, from_start([(0, 5)]), pages=[1], slots=128 + np.arange(5))
        counts = enumerate((heads, kv_heads, kv_heads))
        q, k, v = (inputs(ops, batch, seed, count, head_dim) for seed, count in counts)
        rotary = Rotary(latent.rope_for(ops, head_dim).cos_sin * 1.25)  # as with YaRN
        q = ops.attention.rope_store(q, k, v, rotary, cache, batch)
        return ops.attention.attention(q, cache, batch, head_dim**-0.5)

    agree(ops, run)
    assert met(ops) == limits


@needs_stand_in
@pytest.mark.parametrize(("shape", "limits"), [((48,), set()), ((3, 16), {"NORM_GROUPS"})])
def test_a_norm_is_fused_or_said_not_to_be(ops, shape, limits):
    x, norm = op_suite.strided(ops, 0, 3, 48), Norm(ops.upload(numbers(0, *shape)), 0.1)
    ops.norm.add_rms_norm(x, x.clone(), norm)
    assert met(ops) == limits and stand_in.calls["npu_add_rms_norm"] == (not limits)
