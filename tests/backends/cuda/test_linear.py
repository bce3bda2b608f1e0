"""Products and embeddings in every format, against the reference back end."""

import numpy as np
import pytest
import torch

from tests.backends.cuda.weights import BASIC, FORMATS, gate_and_up, random_weight
from tests.support import weights
from tests.support.gpu import HAS_GPU, assert_close, needs_gpu, normal, on_gpu, open_gpu, strided
from whimbrel.backends.cuda import packing
from whimbrel.backends.cuda.linear.ops import expand, rounds_inputs
from whimbrel.backends.cuda.linear.staging import stage_inputs
from whimbrel.backends.cuda.moe.grouping import group_by_expert
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.backends.reference.rounding import to_float8
from whimbrel.ops.activation import SILU, Activation

reference = ReferenceBackend()


def as_fp8(x):
    """`x` rounded to FP8 with a scale for each row, as the FP8 GEMM takes it."""
    scales = np.abs(x).max(axis=1, keepdims=True) * np.float32(1 / 448)
    return to_float8(x * (1 / scales)).astype(np.float32) * scales


def check_products(ops, parts, tokens, activation=SILU):
    packed, plain = ops.linear.pack(parts, gated=True), reference.linear.pack(parts)
    x, host = strided(ops, tokens, parts[0].shape[1])
    if rounds_inputs(ops.gpu, x, packed):
        host = as_fp8(host)
    assert_close(ops, ops.linear.linear(x, packed), reference.linear.linear(host, plain))
    expected = reference.linear.gated_linear(host, plain, activation)
    assert_close(ops, ops.linear.gated_linear(x, packed, activation), expected, slack=4)


@pytest.mark.parametrize("name", FORMATS)
def test_format(ops, name):
    parts = gate_and_up(name, 24, 256, bias=True)
    check_products(ops, parts, 3)
    ids = np.array([23, 0, 7, 7, 12], np.int32)
    rows = ops.linear.embed(ops.upload(ids), ops.linear.pack(parts[:1]), 1.5)
    assert_close(ops, rows, parts[0].dequantize()[ids] * 1.5)


def test_a_lattice_is_held_in_four_bits(half, monkeypatch):
    monkeypatch.setattr(packing, "_SLICE", 4000)
    random = np.random.default_rng(0)
    parts = [weights.random_weight("lattice-4-signed", random, 24, 256) for _ in range(2)]
    assert half.linear.pack(parts).values.nbytes == 48 * 256 // 2
    check_products(half, parts, 3)


@pytest.mark.parametrize("tokens", [0, 1, on_gpu(5), 17, on_gpu(64), on_gpu(200), 300])
@pytest.mark.parametrize("name", BASIC)
def test_token_counts_with_sizes_that_fill_no_tile(half, name, tokens):
    check_products(half, gate_and_up(name, 37, 160, bias=True), tokens)


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_split_columns_give_the_same_bits_each_time(half, name):
    weight = random_weight(name, 40, 2304)
    packed, (x, host) = half.linear.pack([weight]), normal(half, 9, 2304)
    first, second = (half.linear.linear(x, packed) for _ in range(2))
    assert_close(half, first, host @ weight.dequantize().T)
    assert first.equal(second)
    assert not half.gpu.counters.any()


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 60, 200])
@pytest.mark.parametrize("name", BASIC)
def test_token_counts_with_aligned_sizes(half, name, tokens):
    check_products(half, gate_and_up(name, 208, 1024, bias=True), tokens)


@pytest.mark.parametrize("columns", [3, 1024, 2056, 4100])
def test_one_token_by_dense_rows_of_several_steps(half, columns):
    check_products(half, gate_and_up("dense", 3, columns, bias=True), 1)


@needs_gpu
@pytest.mark.parametrize("columns", [256, 4864])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith(("int4", "fp8"))])
def test_one_token_in_one_step_and_in_several(name, dtype, columns):
    check_products(open_gpu(dtype), gate_and_up(name, 36, columns, bias=True), 1)


@needs_gpu
@pytest.mark.parametrize("size", [0.0, 2.0**-40, 2.0**40])
def test_one_token_by_fp8_takes_inputs_past_the_range_of_float16(size):
    ops, weight = open_gpu("bfloat16"), random_weight("fp8-block", 48, 1024)
    x, host = normal(ops, 1, 1024)
    y = ops.linear.linear(x * size, ops.linear.pack([weight]))
    assert_close(ops, y, host @ weight.dequantize().T * size)


@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_another_activation(half, tokens):
    parts = gate_and_up("dense", 24, 64, bias=True)
    check_products(half, parts, tokens, Activation(1.702, 0.1, limit=1.0, shift=1.0))


def test_inputs_are_rounded_to_fp8_in_the_order_of_the_weights(half):
    (x, host), weight = strided(half, 35, 200), random_weight("fp8-block", 16, 200)
    codes, scales = stage_inputs(half.gpu, x, fp8=True)
    scaled = packing.Matrix("fp8", 200, codes.view(torch.int32)[None], 128, scales.repeat(1, 2, 1))
    rows = half.read(expand(half.gpu, scaled, torch.float32))()
    assert np.mean(np.isclose(rows, as_fp8(host), rtol=1e-6)) > 0.999  # ties apart
    if HAS_GPU:
        check_products(half, [weight, weight], 301)


@pytest.mark.parametrize("height", [32, 128])
def test_experts_inputs_are_the_same_rows_in_tiles_of_any_height(half, height):
    """Those of tall tiles are rounded first, and gathered by another launch."""
    x, ids = strided(half, 90, 200)[0], np.random.default_rng(0).integers(-1, 2, (90, 5), np.int32)
    table, order = group_by_expert(half.gpu, half.upload(ids), 2, height)
    plain, tiled = (
        stage_inputs(half.gpu, x, True),
        stage_inputs(half.gpu, x, True, height, table, order),
    )
    seen = 0
    for tile, (_, begin, end) in enumerate(table.tolist()):
        tokens = order[begin:end][:height].long() // 5
        seen += len(tokens)
        for rows, in_tiles in zip(plain, tiled, strict=True):  # codes, and scales
            assert torch.equal(in_tiles[tile * height :][: len(tokens)], rows[tokens])
    assert seen == np.sum(ids >= 0)


def test_weights_packed_in_float32_take_sixteen_bit_inputs(half):
    weight, (x, host) = random_weight("int4", 24, 256), normal(half, 3, 256)
    y = half.linear.linear(x, open_gpu("float32").linear.pack([weight]))
    assert_close(half, y, host @ weight.dequantize().T)


@pytest.mark.parametrize(
    ("tokens", "cap"), [(0, None), (1, None), (1, 0.5), on_gpu(5, 0.5), (70, None), (70, 0.5)]
)
def test_logits_are_float32_scaled_and_capped(ops, tokens, cap):
    weight, (x, host) = random_weight("dense", 203, 72, bias=True), normal(ops, tokens, 72)
    logits = ops.read(ops.linear.logits(x, ops.linear.pack([weight]), 0.25, cap))()
    expected = reference.linear.logits(host, reference.linear.pack([weight]), 0.25, cap)
    np.testing.assert_allclose(logits, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_quantizing_at_load_picks_the_reference_codes(monkeypatch, scheme):
    monkeypatch.setattr(packing, "_SLICE", 2000)
    ops, weight = open_gpu("float32"), random_weight("dense", 33, 200)
    rows = ops.linear.embed(
        ops.upload(np.arange(33, dtype=np.int32)), ops.linear.pack([weight], quantization=scheme)
    )
    assert_close(ops, rows, reference.linear.pack([weight], quantization=scheme).values)


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("name", ["dense", "int4", "fp8-block"])
def test_a_matrix_of_one_row(half, name, tokens):
    weight, (x, host) = random_weight(name, 1, 256), normal(half, tokens, 256)
    y = half.linear.logits(x, half.linear.pack([weight]))
    np.testing.assert_allclose(half.read(y)(), host @ weight.dequantize().T, atol=0.02)


def test_a_bias_in_only_some_parts(half):
    parts = [random_weight("dense", 16, 32, seed, bias=seed == 1) for seed in range(3)]
    x, host = normal(half, 2, 32)
    assert_close(
        half,
        half.linear.linear(x, half.linear.pack(parts)),
        reference.linear.linear(host, reference.linear.pack(parts)),
    )
