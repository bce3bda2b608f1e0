"""The table that chooses a kernel and its tile, for every op that has more than one kernel."""

import sys
from collections.abc import Callable, Collection, Set
from functools import partial
from typing import Any, Literal, NamedTuple

from whimbrel.backends.cuda import tuning
from whimbrel.backends.cuda.gpu import Feature, Gpu

Op = Literal["linear", "experts", "attention", "mla", "mla_prompt", "index_logits", "recurrence"]

Trait = Literal[
    Feature,
    "half",  # 16-bit inputs
    "aligned",  # 16-bit inputs, each row of which starts and ends on a border of 16 bytes
    "aligned_scales",  # the weights' rows are a multiple of 32
    "many_rows",  # they are as many as a vocabulary's, or the widest MLPs'
    "row_scales",  # all the scales of a row are equal
    "group_64",  # a scale covers at least so many columns
    "group_128",
    "paired",  # an int4 scale shares a word with its offset
    "in_order",  # the weights' columns are not permuted
    "plain_output",  # in the activations' type, with no scale or cap
    "bare_bfloat16",  # a plain output in that type, with no activation either
    "specialised",  # the operands have the shapes and layout that the op's Gluon kernel takes
]
"""A fact about the GPU or about an op's operands, which a kernel may need."""

FEW_QUERIES = 32
"""A request with no more new tokens, such as a draft tree, is bound by memory as a decode is."""


class Rule(NamedTuple):
    """When to use a kernel. `tile` takes the same arguments in all of an op's rules."""

    formats: Set[str]  # of the weights; none for an op without
    needs: Set[Trait]
    rows: range
    kernel: str
    tile: Callable[..., Any] = lambda *_: None  # the default is for a kernel of one tile


def _rows(least: int = 0, most: int = sys.maxsize) -> range:
    return range(least, most + 1)


_NONE = frozenset[Any]()
_HOPPER = {"int4", "int8", "fp8", "mxfp4"}  # the formats that Hopper's GEMM reads
_QUANTISED = _HOPPER | {"int4-16", "table4", "nvfp4"}
_ALL = _QUANTISED | {"dense"}
_TMA: Set[Trait] = {"wgmma", "aligned", "aligned_scales"}
_SAME: Set[Trait] = {"deterministic"}
_CUBLAS_FP8: Set[Trait] = {*_TMA, "cublas_row_scales", "group_128", "row_scales", "bare_bfloat16"}
_FP8_GEMV: Set[Trait] = {"wgmma", "aligned", "group_64"}
_INT4_GEMV: Set[Trait] = {"wgmma", "paired"}

# The first rule that applies is taken. Each op's comment says what its rows are. The rules for the
# same bits in any batch come first, and take any number of rows.
# fmt: off
TABLE: dict[Op, tuple[Rule, ...]] = {
    # Tokens. For many, cuBLAS is faster even if the weights must first be expanded for it. The
    # skinny GEMM starts and ends sooner than Triton's, but reads more slowly in between. Time long
    # products for seconds on end: the power limit then sets the clock, which favours cuBLAS.
    "linear": (
        Rule({"fp8"}, {*_SAME, *_TMA, "group_128"}, _rows(), "hopper_gemm",
             partial(tuning.unsplit_hopper_tile, fp8_inputs=True)),
        Rule(_HOPPER | {"dense"}, {*_SAME, *_TMA}, _rows(), "hopper_gemm",
             tuning.unsplit_hopper_tile),
        Rule(_ALL, _SAME, _rows(), "gemm", tuning.fixed_gemm_tile),
        Rule({"dense"}, _NONE, _rows(1, 1), "gemv", tuning.gemv_tile),
        Rule({"fp8"}, _FP8_GEMV, _rows(1, 1), "hopper_gemv", tuning.hopper_gemv_tile),
        Rule({"int4"}, _INT4_GEMV, _rows(1, 1), "hopper_gemv", tuning.hopper_gemv_tile),
        Rule({"dense"}, {"many_rows"}, _rows(2, 8), "gemm", tuning.gemm_tile),
        Rule({"dense"}, {"wgmma", "aligned"}, _rows(2, 8), "hopper_skinny_gemm",
             tuning.skinny_tile),
        Rule({"fp8"}, _CUBLAS_FP8, _rows(513), "cublas_fp8"),
        Rule({"fp8"}, {*_TMA, "group_128"}, _rows(33), "hopper_gemm",
             partial(tuning.hopper_tile, fp8_inputs=True)),
        Rule({"int4"}, _TMA, _rows(17), "hopper_gemm", tuning.hopper_tile),
        Rule(_HOPPER - {"int4"}, _TMA, _rows(2, 1024), "hopper_gemm", tuning.hopper_tile),
        Rule({"dense"}, {"plain_output"}, _rows(33), "cublas"),
        Rule({"dense"}, {*_TMA, "many_rows"}, _rows(65), "hopper_gemm", tuning.hopper_tile),
        Rule(_QUANTISED, {"plain_output"}, _rows(257), "cublas"),
        Rule(_ALL, _NONE, _rows(), "gemm", tuning.gemm_tile),
    ),
    # Tokens for each expert, on average.
    "experts": (
        Rule({"fp8"}, {*_SAME, *_TMA, "in_order", "group_128"}, _rows(), "hopper_gemm",
             partial(tuning.hopper_expert_tile, fp8_inputs=True)),
        Rule(_HOPPER, {*_SAME, *_TMA, "in_order"}, _rows(), "hopper_gemm",
             tuning.hopper_expert_tile),
        Rule({"dense"}, {*_SAME, *_TMA}, _rows(), "hopper_gemm", tuning.hopper_expert_tile),
        Rule(_ALL, _SAME, _rows(), "gemm", tuning.fixed_gemm_tile),
        Rule({"dense"}, _NONE, _rows(1, 1), "gemv", tuning.gemv_tile),
        Rule({"fp8"}, _FP8_GEMV, _rows(1, 1), "hopper_gemv", tuning.hopper_gemv_tile),
        Rule({"int4"}, {*_INT4_GEMV, "in_order"}, _rows(1, 1), "hopper_gemv",
             tuning.hopper_gemv_tile),
        Rule({"fp8"}, {*_TMA, "in_order", "group_128"}, _rows(5), "hopper_gemm",
             partial(tuning.hopper_expert_tile, fp8_inputs=True)),
        Rule({"mxfp4"}, {*_TMA, "in_order"}, _rows(2), "hopper_gemm", tuning.hopper_expert_tile),
        Rule(_HOPPER, {*_TMA, "in_order"}, _rows(33), "hopper_gemm", tuning.hopper_expert_tile),
        Rule(_ALL, _NONE, _rows(), "gemm", tuning.expert_tile),
    ),
    # The most new tokens of a request. A few fill Triton's tiles better, which span several heads.
    "attention": (
        Rule(_NONE, _SAME, _rows(), "prefill", tuning.fixed_attention_tile),
        Rule(_NONE, _NONE, _rows(0, FEW_QUERIES), "decode"),
        Rule(_NONE, {"wgmma", "specialised"}, _rows(64), "hopper_prefill"),
        Rule(_NONE, _NONE, _rows(), "prefill", tuning.prefill_tile),
    ),
    # Tokens.
    "mla": (
        Rule(_NONE, {"wgmma", "specialised"}, _rows(), "hopper_attend"),
        Rule(_NONE, _NONE, _rows(), "attend", tuning.latent_tile),
    ),
    # One request's new tokens. For many, expanding its keys takes fewer operations.
    "mla_prompt": (
        Rule(_NONE, _SAME, _rows(), "absorbed"),
        Rule(_NONE, _NONE, _rows(256), "expanded"),
        Rule(_NONE, _NONE, _rows(), "absorbed"),
    ),
    # Tokens.
    "index_logits": (
        Rule(_NONE, {"wgmma", "specialised"}, _rows(), "hopper_index_logits",
             tuning.hopper_index_tile),
        Rule(_NONE, _NONE, _rows(), "index_logits", tuning.index_tile),
    ),
    # The most new tokens of a request. The chunked form rounds its operands to 16 bits.
    "recurrence": (
        Rule(_NONE, {*_SAME, "wgmma", "specialised"}, _rows(), "hopper_stepwise"),
        Rule(_NONE, _SAME, _rows(), "stepwise_scan"),
        Rule(_NONE, {"half", "wgmma", "specialised"}, _rows(FEW_QUERIES + 1), "hopper_scan",
             tuning.chunked_tile),
        Rule(_NONE, {"half"}, _rows(FEW_QUERIES + 1), "chunked_scan", tuning.chunked_tile),
        Rule(_NONE, _NONE, _rows(), "stepwise_scan"),
    ),
}
# fmt: on


def choose(gpu: Gpu, op: Op, rows: int, formats: Collection[str] = (), **facts: bool) -> Rule:
    """The rule for a launch. `facts` say, by their names, which traits the operands have."""
    traits = gpu.features.union(name for name, holds in facts.items() if holds)
    return next(
        rule
        for rule in TABLE[op]
        if rows in rule.rows and rule.needs <= traits and all(f in rule.formats for f in formats)
    )
