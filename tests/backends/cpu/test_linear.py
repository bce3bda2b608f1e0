import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, assert_same_bits, backends
from tests.support.weights import FORMATS, random_weight, width_for
from whimbrel.backends.cpu import CpuBackend
from whimbrel.backends.reference.rounding import quantize
from whimbrel.core.errors import CheckpointError
from whimbrel.ops.activation import SILU
from whimbrel.ops.deferred import calibrated_weight
from whimbrel.ops.tensor import BFLOAT16
from whimbrel.ops.weights import Dense, GroupedInt, pack_nibbles


def dtype_for(name):
    return name if name in ("float16", "float32") else "bfloat16"


@pytest.mark.parametrize("exact", [False, True], ids=["rounded", "exact"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_matches_the_reference_at_any_row_count(isa, rng, name, exact):
    cpu, reference = backends(isa, "float32" if exact else dtype_for(name))
    columns = width_for(name, 330)
    parts = [
        random_weight(name, rng, 50, columns, bias=True),
        random_weight(name, rng, 23, columns),
    ]
    x = activations(rng, 37, columns)
    weight = cpu.linear.pack(parts)
    whole = cpu.linear.linear(x, weight)
    assert_close(whole, reference.linear.linear(x, reference.linear.pack(parts)))
    for rows in (0, 1, 3, 5, 11, 17):
        assert_same_bits(cpu.linear.linear(x[:rows], weight), whole[:rows])


@pytest.mark.parametrize("name", ["int4-64", "int4-calibrated", "bfloat16"])
def test_bits_depend_on_neither_tile_nor_segment_nor_threads(isa, rng, name):
    part, x = random_weight(name, rng, 290, 192), activations(rng, 259, 192)
    alone, crowd = CpuBackend("bfloat16", 1, isa), CpuBackend("bfloat16", 3, isa)
    whole, weight = alone.linear.linear(x, alone.linear.pack([part])), crowd.linear.pack([part])
    for rows in (*range(1, 19), 25, 32, 33, 34, 259):
        assert_same_bits(crowd.linear.linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_integer_sums_are_exact_even_at_the_extremes(isa, rng, bits, symmetric):
    top = 2**bits - 1
    codes = rng.integers(0, top + 1, (40, 256), np.uint8)
    zeros = np.full((40, 2), top // 2 + 1) if symmetric else rng.integers(0, top + 1, (40, 2))
    codes[0], codes[1] = top, 0
    if not symmetric:
        zeros[0], zeros[1] = 0, top
    x = rng.integers(-127, 128, (40, 256))
    x[:, ::128], x[0], x[1] = 127, 127, -127  # every block's scale is 1
    stored = pack_nibbles(codes) if bits <= 4 else codes
    stored_zeros = top // 2 + 1 if symmetric else zeros.astype(np.uint8)
    cpu = CpuBackend("bfloat16", 2, isa)
    weight = cpu.linear.pack(
        [GroupedInt(stored, bits, 128, np.ones((40, 2), np.float16), stored_zeros)]
    )
    expected = x @ (codes - np.repeat(zeros, 128, axis=1)).T
    for rows in (2, 20, 40):
        np.testing.assert_array_equal(
            cpu.linear.linear(x[:rows].astype(np.float32), weight), expected[:rows]
        )


def test_a_calibrated_row_sums_exactly_even_at_the_extremes(isa, rng):
    codes = rng.integers(0, 16, (40, 1024), np.uint8)
    scales, offsets = rng.integers(0, 16, (40, 16)), rng.integers(-8, 8, (40, 16))
    codes[0], codes[1], scales[:3], offsets[:3] = 15, 0, 17, 8  # weights of 127 and −128
    x = rng.integers(-127, 128, (40, 1024))
    x[:, 500], x[0], x[1] = 127, 127, -127  # every row's scale is 1
    factors = scales.astype(np.int8), offsets.astype(np.int8), np.ones((40, 1), np.float32)
    cpu = CpuBackend("bfloat16", 2, isa)
    weight = cpu.linear.pack([calibrated_weight(pack_nibbles(codes), *factors)])
    values = (codes.astype(int) - 8) * scales.repeat(64, axis=1) + offsets.repeat(64, axis=1)
    for rows in (2, 20, 40):
        actual = cpu.linear.linear(x[:rows].astype(np.float32), weight)
        np.testing.assert_array_equal(actual, x[:rows] @ values.T)


def test_worked_example(isa):
    codes, scale = (
        pack_nibbles(np.array([[9, 6, 15, 0]], np.uint8)),
        np.full((1, 1), 0.5, np.float16),
    )
    x = np.array([[1, -0.25, 0.1, 0], [0, 0, 0, 0]], np.float32)
    for dtype, expected in (("bfloat16", 282 / 127 / 2), ("float32", 1.1)):
        cpu = CpuBackend(dtype, 1, isa)
        y = cpu.linear.linear(x, cpu.linear.pack([GroupedInt(codes, 4, 4, scale, 8)]))
        np.testing.assert_allclose(y, [[expected], [0]], rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["int4-64", "int4-calibrated", "bfloat16", "nvfp4", "lattice-4-signed"]
)
@pytest.mark.parametrize("rows", [2, 21, 35])
def test_gated(isa, rng, name, rows):
    cpu, reference = backends(isa)
    parts = [random_weight(name, rng, 70, 256, bias=True) for _ in range(2)]
    x = activations(rng, rows, 256)
    fused = cpu.linear.gated_linear(x, cpu.linear.pack(parts, gated=True), SILU)
    assert_close(fused, reference.linear.gated_linear(x, reference.linear.pack(parts), SILU))
    gate, up = (cpu.linear.linear(x, cpu.linear.pack([part])) for part in parts)
    assert_same_bits(cpu.activation.gate(gate, up, SILU), fused)


def test_input_order_strided_rows_and_scale(isa, rng):
    cpu, reference = backends(isa)
    part = random_weight("int4-64", rng, 30, 128, input_order=rng.permutation(128).astype(np.int32))
    x = activations(rng, 6, 200)[::-2, 8:136]
    weight, expected = cpu.linear.pack([part]), reference.linear.pack([part])
    assert_close(cpu.linear.logits(x, weight, 0.25), reference.linear.logits(x, expected, 0.25))
    tokens = np.array([29, 0], np.int32)
    assert_close(cpu.linear.embed(tokens, weight), reference.linear.embed(tokens, expected))


@pytest.mark.parametrize("name", FORMATS)
def test_embedding_reads_the_packed_matrix(isa, rng, name):
    cpu = CpuBackend(dtype_for(name), 2, isa)
    part = random_weight(name, rng, 45, width_for(name, 150))
    tokens = np.array([44, 0, 17, 17], np.int32)
    assert_close(
        cpu.linear.embed(tokens, cpu.linear.pack([part]), 3.0), part.dequantize()[tokens] * 3, 1e-6
    )


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(
    ("dtype", "columns"), [(BFLOAT16, 576), (np.float16, 256), (np.float32, 70)]
)
def test_quantizing_while_loading_gives_the_reference_codes(isa, rng, scheme, dtype, columns):
    values = rng.normal(0, 1, (24, columns)) * np.logspace(-7, 2, 24)[:, None]
    values[3], values[4], values[5] = 0, np.abs(values[20]), -np.abs(values[20])
    values[6] = values[20] * np.logspace(-6, 0, columns)  # reaches FP8's subnormals
    weight = Dense(values.astype(dtype))
    actual = CpuBackend("bfloat16", 2, isa).packer.quantize(weight, scheme)
    np.testing.assert_array_equal(actual.dequantize(), quantize(weight, scheme).dequantize())


def test_bad_arguments_raise(rng):
    cpu = CpuBackend("bfloat16", 2)
    weight, x = cpu.linear.pack([random_weight("int4-64", rng, 16, 64)]), activations(rng, 2, 128)
    with pytest.raises(ValueError, match="128 elements along axis 1, not 64"):
        cpu.linear.linear(x, weight)
    with pytest.raises(ValueError, match="contiguous"):
        cpu.linear.linear(x[:, ::2], weight)
    for wrong in (x[:, :64].astype(np.float64), x[0, :64]):
        with pytest.raises(TypeError):
            cpu.linear.linear(wrong, weight)
    for token in (-1, 16):
        with pytest.raises(ValueError, match=f"token id {token} is outside"):
            cpu.linear.embed(np.array([token], np.int32), weight)
    with pytest.raises(ValueError, match="different formats"):
        cpu.linear.pack([random_weight(name, rng, 16, 64) for name in ("int4-64", "mxfp4")])
    with pytest.raises(ValueError, match="elements along axis 1"):
        cpu.linear.pack([random_weight("int4-64", rng, 16, columns) for columns in (64, 128)])


@pytest.mark.parametrize("name", ["int4-64", "int4-calibrated"])
@pytest.mark.parametrize("column", [0, 127])
def test_a_nan_is_never_swallowed(isa, rng, name, column):
    cpu, x = CpuBackend("bfloat16", 1, isa), activations(rng, 2, 128)
    x[0, column] = np.nan
    y = cpu.linear.linear(x, cpu.linear.pack([random_weight(name, rng, 16, 128)]))
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()
    with pytest.raises(CheckpointError, match="infinite or NaN"):
        cpu.linear.pack([Dense(x)], quantization="int4")
