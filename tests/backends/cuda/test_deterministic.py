"""With `deterministic`, a row has the same bits whatever runs beside it, or before it."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tests.backends.cuda import cases
from tests.backends.cuda.sweep import H100, border_sizes, sweep
from tests.backends.cuda.weights import BASIC, gate_and_up, random_weight
from tests.support.drafts import RandomHead
from tests.support.engine import assert_engine_matches, open_engine, random_prompt, run
from tests.support.gpu import HALF, HAS_GPU, needs_gpu, normal, on_gpu, open_gpu, paged_batch
from tests.support.lora import mixed_slots, random_stack
from tests.support.recurrent import Conv, Delta, Mamba
from tests.support.tiny import HYBRID, oracle_logprobs, save, tiny_model
from whimbrel.core.cache import CacheSpec
from whimbrel.ops.activation import SILU
from whimbrel.ops.attention import PLAIN, Rotary, Variant
from whimbrel.ops.moe import Routing

pytestmark = pytest.mark.usefixtures("interpreter_as_gpu")

# Where a batch is cut into smaller ones, which without the flag would take other kernels.
CUTS = [0, 1, 3, 19, 52, 120, 400, 2500] if HAS_GPU else [0, 1, 3, 36]
ROWS, COLUMNS = (5120, 2880) if HAS_GPU else (64, 512)


@pytest.fixture(autouse=True)
def products_add_in_order(monkeypatch):
    """The interpreter calls BLAS, whose sums depend on their place in a tile. A GPU's do not."""

    def dot(_, a, b, total, *__):
        terms = np.multiply(a.data[:, :, None], b.data, dtype=total.data.dtype, order="C")
        return interpreter.TensorHandle(total.data + terms.sum(1), total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def same():
    return open_gpu(HALF, deterministic=True)


def assert_rows_are_independent(op, *inputs):
    parts = [op(*(x[start:end] for x in inputs)).clone() for start, end in pairwise(CUTS)]
    assert torch.equal(torch.cat(parts), op(*inputs))


@pytest.mark.parametrize("name", [*BASIC, on_gpu("fp8-channel"), on_gpu("nvfp4")])
def test_products(same, name):
    x, weight = normal(same, CUTS[-1], COLUMNS)[0], random_weight(name, ROWS, COLUMNS, bias=True)
    plain = same.linear.pack([weight])
    gated = same.linear.pack(gate_and_up(name, ROWS // 2, COLUMNS), gated=True)
    assert_rows_are_independent(lambda x: same.linear.logits(x, plain, 0.3), x)
    if HAS_GPU:  # the interpreter's last bits are rounded away here
        assert_rows_are_independent(lambda x: same.linear.linear(x, plain), x)
        assert_rows_are_independent(lambda x: same.linear.gated_linear(x, gated, SILU), x)


def test_a_stack_of_products():
    ops, parts = open_gpu("float32", deterministic=True), [[random_weight("dense", 32, 64)]] * 3
    parts[1] = [random_weight("dense", 32, 64, seed=1)]
    stack, x = ops.linear.pack_stack(3, parts), normal(ops, CUTS[-1], 3, 96)[0][..., :64]
    expected = torch.einsum("tgc,grc->tgr", x, stack.values)
    torch.testing.assert_close(ops.linear.grouped_linear(x, stack), expected)
    assert_rows_are_independent(lambda x: ops.linear.grouped_linear(x, stack), x)


@pytest.mark.parametrize("name", ["dense", *map(on_gpu, BASIC[1:])])
def test_experts(name):
    ops, width = (
        open_gpu(HALF if HAS_GPU else "float32", deterministic=True),
        1024 if HAS_GPU else 32,
    )
    gate_ups = [gate_and_up(name, width, width, seed) for seed in range(4)]
    gate_up = ops.moe.pack_experts(4, gate_ups, gated=True)
    down = ops.moe.pack_experts(4, [[random_weight(name, width, width, seed)] for seed in range(4)])
    x = normal(ops, CUTS[-1], width)[0]
    routes = ops.moe.route(x[:, :4].float(), Routing(2, True))
    assert_rows_are_independent(
        lambda x, *route: ops.moe.experts(x, gate_up, down, *route, SILU), x, *routes
    )


def test_adapters(same):
    stack, x = random_stack(same, (ROWS,), COLUMNS, 16), normal(same, CUTS[-1], COLUMNS)[0]

    def added(x, slots):
        same.lora.add(x, stack, slots, out := same.zeros((len(x), ROWS), np.float32))
        return out

    assert_rows_are_independent(added, x, same.upload(mixed_slots(len(x))))


@pytest.mark.parametrize(
    ("dim", "variant", "cached"),
    [
        (16, PLAIN, None),
        (16, Variant(window=70), None),
        *(on_gpu(dim, PLAIN, None) for dim in (64, 128, 256, 512)),
        on_gpu(64, Variant(window=128, soft_cap=5.0), None),
        on_gpu(128, PLAIN, "float8_e4m3fn"),
    ],
    ids=str,
)
def test_attention_in_chunks(dim, variant, cached):
    ops = open_gpu(HALF if HAS_GPU else "float32", deterministic=True)
    length, heads = (3000, 8) if HAS_GPU else (150, 2)
    q, k, v = (normal(ops, length, n, dim, seed=i)[0] for i, n in enumerate((heads, 1, 1)))
    cache = ops.attention.allocate_cache(CacheSpec((2, 1, dim), cached or ops.dtype.name), 64)
    whole = paged_batch(ops, [(0, length)])
    ops.attention.rope_store(q, k, v, Rotary(None), cache, whole)
    attend = partial(ops.attention.attention, cache=cache, scale=dim**-0.5, variant=variant)

    def chunk(start, end):
        batch = replace(paged_batch(ops, [(start, end - start)]), pages=whole.pages)
        return attend(q[start:end], batch=batch)

    cuts = [0, 1, 5, 75, length - 2, length - 1, length]
    assert torch.equal(torch.cat([chunk(*pair) for pair in pairwise(cuts)]), attend(q, batch=whole))


@pytest.mark.parametrize(
    "mixer",
    [Conv(32, 4), Delta(1, 1, 16, 8), on_gpu(Delta(2, 4, 128, 128)), on_gpu(Mamba(1, 4, 128, 64))],
    ids=str,
)
def test_recurrence_in_chunks(same, mixer):
    def in_chunks(cuts):
        state = mixer.state(same)
        outputs = [mixer.run(same, state, [(start, end - start)]) for start, end in pairwise(cuts)]
        return torch.cat(outputs), state.nan_to_num()

    assert all(map(torch.equal, in_chunks([0, 1, 35, 36, 38]), in_chunks([0, 38])))


def test_a_lone_row_is_viewed_with_the_stride_of_a_batch(same):
    x = normal(same, 2, 70)[0][:, :64]
    assert same.view(x[:1], (1, 4, 16)).stride() == same.view(x, (2, 4, 16)).stride()


def test_a_head_drafts_chains(tmp_path):
    head = RandomHead(target := tiny_model("llama", num_hidden_layers=3), "eagle3")
    flags = {
        "device": "cuda",
        "dtype": HALF,
        "max_total_tokens": 512,
        "speculative_adaptive": False,
    }
    flags["speculative"] = head.save(tmp_path / "head")
    engine = open_engine(save(target, tmp_path), deterministic=True, **flags)
    assert engine._speculator.choose(1).topk == 1


CASES = {
    **{name: cases.product(name, 4096, 1024) for name in BASIC},
    **{f"{name} experts": cases.experts(name, 256, 256, 4, 2) for name in BASIC},
    "nvfp4": cases.product("nvfp4", 960, 576),
    "decodes": cases.attention(cases.decodes, 32, 8, 128),
    "prompts": cases.attention(cases.prompts, 32, 8, 128),
    "recurrent decodes": cases.recurrence(cases.decodes, "gated_delta_rule", 2, 16, 128, 128),
    "recurrent prompts": cases.recurrence(cases.prompts, "gated_delta_rule", 2, 16, 128, 128),
    "Mamba-2": cases.recurrence(cases.prompts, "selective_scan", 2, 24, 64, 64),
    "latents": cases.latent_attention(16),
    "index logits": cases.index_logits(32, paged=True),
}


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", CASES)
def test_no_size_changes_the_order_of_a_sum(name, sm):
    """Only the tiles of Hopper's GEMM may differ, since its source fixes that order."""

    def order(kernel, constants, splits):
        if kernel == "compact_tiles":  # which adds nothing up
            return None
        if kernel == "stage_inputs" and "experts" in name and constants[0][1] == 1:
            return None  # it has no tiles, and rounds as the launch that fills them would
        return kernel, kernel.startswith(("hopper_gemm", "stage_", "group_")) or constants, splits

    gpu = replace(H100, sm=sm, deterministic=True)
    if name == "index logits":  # whose splits share the keys, and add nothing up
        assert border_sizes(CASES[name], 40, gpu, describe=lambda *each: each[:2]) == [1, 40]
    else:
        assert border_sizes(CASES[name], 140, gpu, describe=order) == [1, 140]


@needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_results_are_right(same, name):
    sweep(same, CASES[name], 300)


@needs_gpu
@pytest.mark.parametrize("kind", ["gated", "logits"])
def test_wide_dense_products_are_right(same, kind):
    sweep(same, cases.product("dense", 28672, 2888, kind), 600)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param(HYBRID, {}, marks=pytest.mark.slow),
        on_gpu("llama", {"quantization": "int4"}),
        on_gpu("llama", {"speculative": "ngram", "speculative_adaptive": False}),
        on_gpu("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        *(on_gpu(name, {}) for name in ("gpt_oss", "nemotron_h", "deepseek_v32", "deepseek_v4")),
    ],
    ids=str,
)
def test_an_answer_alone_in_a_crowd_from_the_cache_and_scored_again(tmp_path, family, flags):
    few = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}
    few |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    save(model := tiny_model(family, **{} if HAS_GPU else few), tmp_path)
    start = partial(open_engine, tmp_path, device="cuda", deterministic=True, max_total_tokens=8192)
    flags = flags | {"dtype": HALF if HAS_GPU else "float32"}
    length, others, count = (300, 70, 40) if HAS_GPU else (66, 1, 3)
    prompt, crowd = random_prompt(length), [random_prompt(3 + i, i + 1) for i in range(others)]
    params = {"max_tokens": count, "seed": 1, "logprobs": 0, "ignore_eos": True}

    engine = start(**flags)
    (alone,), (again,) = (run(engine, [prompt], **params) for _ in range(2))
    assert again == alone and again.cached_tokens
    in_chunks = start(max_num_batched_tokens=others + 30, **flags)
    assert run(in_chunks, [*crowd, prompt], **params)[-1] == alone
    (scored,) = run(in_chunks, [prompt + alone.tokens], max_tokens=1, prompt_logprobs=0)
    assert scored.prompt_logprobs[-count:] == alone.logprobs
    if HAS_GPU and len(flags) == 1:
        assert_engine_matches(start(dtype="float32"), partial(oracle_logprobs, model))
