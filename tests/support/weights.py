"""Random weights in every compute format. Needs NumPy alone."""

import numpy as np

from whimbrel.ops.deferred import calibrated_weight
from whimbrel.ops.tensor import BFLOAT16, FLOAT8
from whimbrel.ops.weights import (
    BlockFp8,
    Dense,
    Grid,
    GroupedInt,
    Lattice,
    Mxfp4,
    Nvfp4,
    TwoLevel,
    pack_nibbles,
)

LEVELS = (-128, -99, -70, -45, -30, -17, -6, 0, 3, 11, 24, 39, 58, 77, 101, 127)


def _dense(dtype):
    return lambda rng, rows, columns: {"values": rng.normal(0, 0.1, (rows, columns)).astype(dtype)}


def _grouped(
    bits, group=None, zero=None, dtype=np.float16, offsets=False, two_level=False, levels=None
):
    def fields(rng, rows, columns):
        size = group or columns
        shape = rows, -(-columns // size)

        def factors():
            step = 0.4 / (256 if levels else 2**bits)
            if not two_level:
                return rng.uniform(-step, step, shape).astype(dtype)
            outer = rng.uniform(0, step / 64, (rows, columns // 256)).astype(np.float16)
            inner = (0, 16) if bits == 2 else (-128, 128)
            return TwoLevel(rng.integers(*inner, shape, np.int8), outer)

        codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
        return {
            "codes": pack_nibbles(codes) if bits <= 4 else codes,
            "bits": bits,
            "group_size": size,
            "scales": factors(),
            "zeros": rng.integers(0, 2**bits, shape, np.uint8) if zero is None else zero,
            "offsets": factors() if offsets else None,
            "levels": levels,
        }

    return GroupedInt, fields


def _calibrated(rng, rows, columns):
    scales = rng.integers(0, 18, (rows, columns // 64))
    offsets = rng.integers(8 * scales - 128, 128 - 7 * scales)  # so that each weight is a byte
    codes = rng.integers(0, 256, (rows, columns // 2), np.uint8)
    units = rng.uniform(1e-3, 2e-3, (rows, 1)).astype(np.float32)
    fields = vars(calibrated_weight(codes, scales.astype(np.int8), offsets.astype(np.int8), units))
    return {name: fields[name] for name in fields if name not in ("bias", "source", "input_order")}


def _fp8(group=None):
    def fields(rng, rows, columns):
        size = group or columns
        bits = rng.integers(0, 127, (rows, columns), np.uint8)  # every value but NaN
        bits |= rng.integers(0, 2, (rows, columns), np.uint8) << 7
        scales = rng.uniform(5e-4, 2e-3, (rows, -(-columns // size))).astype(np.float32)
        return {"values": bits.view(FLOAT8), "group_size": size, "scales": scales}

    return BlockFp8, fields


def _mxfp4(rng, rows, columns):
    return {
        "codes": rng.integers(0, 256, (rows, columns // 2), np.uint8),
        "exponents": rng.integers(120, 124, (rows, columns // 32), np.uint8),
    }


def _nvfp4(rng, rows, columns):
    return {
        "codes": rng.integers(0, 256, (rows, columns // 2), np.uint8),
        "scales": rng.integers(0, 127, (rows, columns // 16), np.uint8).view(FLOAT8),
        "row_scales": rng.uniform(1e-4, 4e-4, rows).astype(np.float32),
    }


def _lattice(entries, run, group, sign_span):
    runs = np.random.default_rng(0).integers(0, 8 if run == 4 else 4, (entries, run), np.uint8)
    grid = Grid(runs, LEVELS)

    def fields(rng, rows, columns):
        inner = 2 * rng.integers(0, 16, (rows, columns // group), np.int8) + 1
        outer = rng.uniform(-1e-4, 1e-4, (rows, columns // 256)).astype(np.float32)
        return {
            "indices": rng.integers(0, entries, (rows, columns // run), np.uint16),
            "grid": grid,
            "signs": rng.integers(0, 256, (rows, columns // 8 // sign_span), np.uint8)
            if sign_span
            else None,
            "group_size": group,
            "scales": TwoLevel(inner, outer),
        }

    return Lattice, fields


FORMATS = {
    "float32": (Dense, _dense(np.float32)),
    "float16": (Dense, _dense(np.float16)),
    "bfloat16": (Dense, _dense(BFLOAT16)),
    "int4-16": _grouped(4, 16),
    "int4-32-symmetric": _grouped(4, 32, zero=8),
    "int4-64": _grouped(4, 64),
    "int4-128-bf16-scales": _grouped(4, 128, dtype=BFLOAT16),
    "int4-256": _grouped(4, 256),
    "int4-row": _grouped(4),
    "int4-offsets": _grouped(4, 32, zero=0, offsets=True),
    "int4-128-offsets": _grouped(4, 128, zero=0, offsets=True),
    "int4-calibrated": (GroupedInt, _calibrated),
    "int6-32": _grouped(6, 32, zero=16),
    "int8-64-symmetric": _grouped(8, 64, zero=128),
    "int8-128": _grouped(8, 128),
    "int8-row-symmetric": _grouped(8, zero=128, dtype=np.float32),
    "int2-128": _grouped(2, 128),
    "int3-64": _grouped(3, 64),
    "int5-32": _grouped(5, 32, zero=0, offsets=True),
    "table4-32": _grouped(4, 32, zero=0, levels=LEVELS),
    "q2_k": _grouped(2, 16, zero=0, offsets=True, two_level=True),
    "q3_k": _grouped(3, 16, zero=4, two_level=True),
    "q4_k": _grouped(4, 32, zero=0, offsets=True, two_level=True),
    "q6_k": _grouped(6, 16, zero=32, two_level=True),
    "fp8-128": _fp8(128),
    "fp8-row": _fp8(),
    "mxfp4": (Mxfp4, _mxfp4),
    "nvfp4": (Nvfp4, _nvfp4),
    "lattice-8": _lattice(3000, 8, 16, 0),
    "lattice-8-signed": _lattice(2048, 8, 32, 8),
    "lattice-4-signed": _lattice(512, 4, 32, 1),
}


def width_for(name, wanted):
    """The nearest width from `wanted` up that the format allows."""
    has_super_groups = name.endswith("_k") or name.startswith("lattice")
    others = {"int4-calibrated": 64, "mxfp4": 32, "nvfp4": 16}
    multiple = 256 if has_super_groups else others.get(name, 2)
    return wanted + -wanted % multiple


def random_weight(name, rng, rows, columns, bias=False, **extra):
    container, fields = FORMATS[name]
    vector = rng.normal(0, 1, rows).astype(np.float32) if bias else None
    return container(**fields(rng, rows, columns), bias=vector, **extra)
