"""Random weights in every compute format."""

from dataclasses import replace

import numpy as np

from tests.support.weights import LEVELS
from whimbrel.ops.tensor import BFLOAT16, FLOAT8
from whimbrel.ops.weights import BlockFp8, Dense, GroupedInt, Mxfp4, Nvfp4, TwoLevel, pack_nibbles


def dense(random, rows, columns):
    values = random.standard_normal((rows, columns), np.float32) * columns**-0.5
    return Dense(values.astype(BFLOAT16))


def integers(bits, group_size, zeros=None, *, offsets=False, two_level=False, shuffled=False):
    def make(random, rows, columns):
        size = group_size or columns
        groups = rows, -(-columns // size)

        def factors(typical):
            if two_level:
                outer = random.uniform(0.5, 1.5, (rows, columns // 256)) * typical / 32
                return TwoLevel(random.integers(1, 64, groups, np.int8), outer.astype(np.float16))
            return (random.uniform(0.5, 1.5, groups) * typical).astype(np.float16)

        codes = random.integers(0, 2**bits, (rows, columns), np.uint8)
        return GroupedInt(
            pack_nibbles(codes) if bits <= 4 else codes,
            bits,
            size,
            factors(3 * 2.0**-bits * columns**-0.5),
            random.integers(0, 2**bits, groups, np.uint8) if zeros is None else zeros,
            factors(-(columns**-0.5)) if offsets else None,
            random.permutation(columns).astype(np.int32) if shuffled else None,
        )

    return make


def fp8(group_size):
    def make(random, rows, columns):
        codes = random.integers(0, 127, (rows, columns), np.uint8)  # subnormals too, but no NaN
        codes |= random.integers(0, 2, codes.shape, np.uint8) << 7
        size = group_size or columns
        scales = random.uniform(0.005, 0.015, (rows, -(-columns // size))) * columns**-0.5
        return BlockFp8(codes.view(FLOAT8), size, scales.astype(np.float32))

    return make


def mxfp4(random, rows, columns):
    codes = random.integers(0, 256, (rows, columns // 2), np.uint8)
    return Mxfp4(codes, random.integers(119, 123, (rows, columns // 32), np.uint8))


def nvfp4(random, rows, columns):
    codes = random.integers(0, 256, (rows, columns // 2), np.uint8)
    scales = random.integers(0, 127, (rows, columns // 16), np.uint8)  # zero and subnormals too
    row_scales = random.uniform(0.002, 0.005, rows) * columns**-0.5
    return Nvfp4(codes, scales.view(FLOAT8), row_scales.astype(np.float32))


def table4(group_size):
    def make(random, rows, columns):
        weight = integers(4, group_size, 0)(random, rows, columns)
        return replace(weight, scales=weight.scales.astype(np.float32) / 16, levels=LEVELS)

    return make


FORMATS = {
    "dense": dense,
    "int4": integers(4, 64),
    "int4-128": integers(4, 128),
    "int4-32-symmetric": integers(4, 32, 8),
    "int4-channel": integers(4, None),
    "int4-shuffled": integers(4, 32, shuffled=True),
    "int4-two-level": integers(4, 32, 0, offsets=True, two_level=True),
    "int4-16": integers(4, 16, 4, two_level=True),
    "int6": integers(6, 16, 32, two_level=True),
    "int8": integers(8, 128, 128),
    "int8-asymmetric": integers(8, 32),
    "fp8-block": fp8(128),
    "fp8-64": fp8(64),
    "fp8-32": fp8(32),  # as a rank's share of a matrix may have
    "fp8-channel": fp8(None),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "table4": table4(32),
    "table4-16": table4(16),
    "int2": integers(2, 16, 0, offsets=True),
}
BASIC = ["dense", "int4", "int8", "fp8-block", "mxfp4"]
PORTABLE = ["nvfp4", "table4-16", "int2"]  # one for each layout that Hopper's kernels do not read


def random_weight(name, rows, columns, seed=0, *, bias=False):
    random = np.random.default_rng(seed)
    weight = FORMATS[name](random, rows, columns)
    return replace(weight, bias=random.standard_normal(rows, np.float32)) if bias else weight


def gate_and_up(name, rows, columns, seed=0, *, bias=False):
    gate, up = (random_weight(name, rows, columns, 2 * seed + i, bias=bias) for i in range(2))
    if isinstance(gate, GroupedInt):
        up = replace(up, input_order=gate.input_order)
    return gate, up
