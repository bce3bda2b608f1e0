"""Every op against the reference, and every compute format at its stored size."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.pytorch.watching import Portable
from tests.support import latent, op_suite
from tests.support.weights import FORMATS, random_weight, width_for
from whimbrel.backends.pytorch import TorchBackend, context, encodings
from whimbrel.backends.reference.rounding import quantize
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.activation import SILU
from whimbrel.ops.attention import Variant
from whimbrel.ops.weights import Dense, Lattice, TwoLevel


@pytest.fixture(params=[("float32", 2**25), ("float32", 3000), ("bfloat16", 2**25)], ids=str)
def ops(request, device, monkeypatch):
    """With little scratch, ops work in many pieces."""
    dtype, scratch = request.param
    monkeypatch.setattr(context, "SCRATCH_ELEMENTS", scratch)
    with torch.device("meta"):  # so that a tensor made without naming its device holds nothing
        yield TorchBackend(dtype, device)


class TestAgainstTheReference(op_suite.Suite):
    pass


def stored_bytes(part):
    if isinstance(part, TwoLevel):
        return part.inner.nbytes + part.outer.nbytes
    return getattr(part, "nbytes", 0)


def assert_holds(ops, packed, weight):
    """`packed` has exactly the values of `weight`, and takes no more memory, a lattice apart."""
    rows = ops.linear.embed(op_suite.ints(ops, range(weight.shape[0])), packed)
    np.testing.assert_array_equal(latent.host(ops, rows), weight.dequantize().astype(ops.dtype))
    if not isinstance(weight, Dense):
        weight = weight.as_integers() if isinstance(weight, Lattice) else weight
        held = sum(tensor.nbytes for tensor in packed.by_row.values())
        assert held == sum(map(stored_bytes, vars(weight).values()))


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_kept_exactly_and_at_its_size(ops, name):
    weight = random_weight(name, np.random.default_rng(0), 19, width_for(name, 300))
    assert_holds(ops, ops.linear.pack([weight]), weight)


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_quantizing_at_load_picks_the_codes_of_the_reference(ops, scheme):
    weight = Dense(latent.numbers(0, 19, 300))
    assert_holds(ops, ops.linear.pack([weight], quantization=scheme), quantize(weight, scheme))


def test_int4_refuses_an_odd_width(ops):
    with pytest.raises(CheckpointError, match="even width, not 7"):
        ops.linear.pack([Dense(latent.numbers(0, 4, 7))], quantization="int4")


def test_an_input_order_and_a_bias_for_only_one_part(ops):
    random = np.random.default_rng(0)
    order = random.permutation(128).astype(np.int32)
    weight = random_weight("int4-64", random, 19, 128, bias=True, input_order=order)

    def run(ops):
        packed = ops.linear.pack([replace(weight, bias=None), weight])
        x, tokens = op_suite.strided(ops, 0, 3, 128), op_suite.ints(ops, [3, 20])
        return ops.linear.linear(x, packed), ops.linear.embed(tokens, packed)

    latent.agree(ops, run)


@pytest.mark.parametrize("causal", [False, True])
def test_decodes_of_very_different_lengths(ops, causal):
    requests, lengths = [(0, 1), (300, 1), (40, 1)], [int(causal), 301, 41]

    def run(ops):
        cache, _ = op_suite.kv_cache(ops, requests)
        return op_suite.attend(ops, cache, requests, Variant(causal), key_lengths=lengths)

    latent.agree(ops, run)


@pytest.mark.parametrize(("tokens", "entries"), [(3, 0), (4, 1), (11, 2)])
def test_only_whole_groups_of_compressed_latents_are_stored(ops, tokens, entries):
    cache = latent.Attention(3, 20, 6, ops.dtype.name).cache(ops, [(0, tokens)], ratio=4)
    assert cache.isfinite().any(dim=2).sum() == entries


def test_fp8_without_the_type_has_the_bytes_of_the_type(monkeypatch):
    """For every float16, which covers each tie and its neighbours, and for every code."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values, codes = values[~values.isnan()], torch.arange(256).byte()
    values = torch.cat([values, values * (1 + 2**-20), torch.tensor([torch.nan, 1e-42])])
    expected = encodings.to_fp8(values), encodings.from_fp8(codes)
    monkeypatch.setattr(encodings, "HAS_FLOAT8", ())
    with Portable():
        actual = encodings.to_fp8(values), encodings.from_fp8(codes)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["bfloat16", "int4-64", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 9, 40], ids=["chosen", "every", "in turn"])
def test_each_way_to_run_experts(ops, name, tokens):
    random = np.random.default_rng(0)

    def expert(parts, rows):
        own = {"input_order": random.permutation(64).astype(np.int32)} if "int" in name else {}
        return [random_weight(name, random, rows, 64, bias=True, **own) for _ in range(parts)]

    gate_up, down = ([expert(parts, 64) for _ in range(9)] for parts in (2, 1))
    ids = random.random((tokens, 10)).argsort()[:, :3] - 1

    def run(ops):
        stacks = ops.moe.pack_experts(9, gate_up, gated=True), ops.moe.pack_experts(9, down)
        x, weights = op_suite.strided(ops, 0, tokens, 64), ops.upload(latent.numbers(1, tokens, 3))
        return ops.moe.experts(x, *stacks, weights, op_suite.ints(ops, ids), SILU)

    latent.agree(ops, run)
