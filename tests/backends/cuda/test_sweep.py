"""Every product, attention and sampling kernel, at real models' sizes and at every border."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.backends.cuda import cases
from tests.backends.cuda.hazards import find_hazards
from tests.backends.cuda.sweep import H100, Trial, border_sizes, sweep
from tests.backends.cuda.test_sampling import SETTINGS, reference, sampler_state
from tests.backends.cuda.weights import BASIC, FORMATS, PORTABLE
from tests.support.gpu import HostOnlyBackend, needs_gpu, open_gpu
from whimbrel.backends.cuda import dispatch, tuning
from whimbrel.backends.cuda.gpu import Gpu
from whimbrel.ops.attention import PLAIN, Variant

# Rows and columns from SmolLM2-135M and 360M, gpt-oss and Llama-3.1-8B.
MATRICES = [(960, 576, "linear"), (5120, 960, "gated"), (5120, 2880, "linear")]
LARGE_MATRICES = [(4096, 14336, "linear"), (28672, 4096, "gated"), (49152, 576, "logits")]
HEADS = {
    "SmolLM2-135M": (9, 3, 64, PLAIN),
    "SmolLM2-360M": (15, 5, 64, PLAIN),
    "Llama-3.1-8B": (32, 8, 128, PLAIN),
    "gpt-oss": (64, 8, 64, Variant(window=128)),
    "Gemma-3-4B": (8, 4, 256, Variant(window=200)),
    "Qwen3.5-35B-A3B": (16, 2, 256, PLAIN),
    "Gemma-4-26B-A4B": (16, 2, 512, PLAIN),
}
MIXERS = {
    "Qwen3.5-27B": ("gated_delta_rule", 16, 48, 128, 128),
    "Nemotron-Nano-9B-v2": ("selective_scan", 8, 128, 128, 80),
    "Granite-4.0-H-Tiny": ("selective_scan", 1, 48, 128, 64),
}
MOST_TOKENS = 2100
_searched = set()


@pytest.fixture(autouse=True)
def no_hazards(monkeypatch):
    """A race may not show in any number of launches, so the machine code is searched too."""
    binaries = {}

    def run(_, kernel, grid, *arguments, **options):
        binary = kernel.run(*arguments, grid=grid, warmup=False, **options)
        binaries[binary.hash] = binary
        return binary

    monkeypatch.setattr(Gpu, "_run", run)
    torch.manual_seed(0)
    yield
    for name in binaries.keys() - _searched:
        assert find_hazards(binaries[name]) == []
        _searched.add(name)


def test_a_new_rule_makes_new_borders(monkeypatch):
    case = cases.product("dense", 960, 576)
    before = border_sizes(case, 300)
    assert {1, 2, 8, 9, 16, 17, 32, 33, 300} <= set(before)
    rule = dispatch.Rule({"dense"}, set(), range(4, 7), "gemm", lambda *_: tuning.Tile(16, 32, 32))
    monkeypatch.setitem(dispatch.TABLE, "linear", (rule, *dispatch.TABLE["linear"]))
    assert set(border_sizes(case, 300)) - set(before) == {3, 4, 6, 7}


def test_the_sweeps_reach_every_rule(monkeypatch):
    """At the table's own borders. Prompts of latent attention have other tests."""
    chosen, choose = [], dispatch.choose

    def noting(gpu, op, *arguments, **facts):
        chosen.append((op, rule := choose(gpu, op, *arguments, **facts)))
        return rule

    monkeypatch.setattr(dispatch, "choose", noting)
    monkeypatch.setattr(Gpu, "_run", lambda *_, **__: None)
    rules = [(op, rule) for op, each in dispatch.TABLE.items() for rule in each]
    ends = {end for _, rule in rules for end in (rule.rows[0], rule.rows[-1] + 1)}
    sizes = sorted(ends - {0, max(ends)})
    assert sizes[-1] < MOST_TOKENS
    swept = [cases.product(name, 64, 256) for name in BASIC]
    swept += [cases.product("dense", 2**15, 64, "logits")]
    swept += [cases.product("fp8-channel", 64, 256)]
    swept += [cases.experts(name, 256, 256, 4, 2) for name in BASIC]
    swept += [cases.attention(cases.prompts, *HEADS[name]) for name in ("SmolLM2-135M", "gpt-oss")]
    swept += [cases.latent_attention(16), cases.index_logits(32, paged=True)]
    swept += [cases.recurrence(cases.prompts, *MIXERS["Qwen3.5-27B"])]
    gpus = [replace(H100, sm=sm, deterministic=same) for sm in (80, 90) for same in (False, True)]
    for gpu, case in itertools.product(gpus, swept):
        trial = case(HostOnlyBackend("bfloat16", gpu=gpu))
        for size in sizes:
            trial(size).run()
    missed = {rule.kernel for op, rule in rules if (op, rule) not in chosen}
    assert missed == {"expanded", "absorbed"}


@needs_gpu
@pytest.mark.parametrize(("rows", "columns", "kind"), MATRICES)
@pytest.mark.parametrize("name", FORMATS)
def test_products(half, name, rows, columns, kind):
    if name in ("int4-two-level", "int4-16", "int6"):  # GGUF's K-quants come in blocks of 256
        columns += -columns % 256
    sweep(half, cases.product(name, rows, columns, kind), MOST_TOKENS)


@needs_gpu
@pytest.mark.parametrize(("rows", "columns", "kind"), LARGE_MATRICES)
@pytest.mark.parametrize("name", [*BASIC, "fp8-channel", "nvfp4"])
def test_large_products(half, name, rows, columns, kind):
    sweep(half, cases.product(name, rows, columns, kind), 600)


@needs_gpu
@pytest.mark.parametrize("name", ["int4", "fp8-block"])
def test_products_of_several_bands_of_tokens(half, name):
    sweep(half, cases.product(name, 960, 576), 8500)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", [*BASIC, *PORTABLE])
def test_products_in_other_types(name, dtype):
    sweep(open_gpu(dtype), cases.product(name, 5120, 2880), 600)


@needs_gpu
@pytest.mark.parametrize(
    "sizes", [(2048, 768, 128, 8), (2880, 2880, 32, 4)], ids=["Qwen3-30B-A3B", "gpt-oss-20b"]
)
@pytest.mark.parametrize("name", [*BASIC, "fp8-channel", "int4-shuffled", "nvfp4"])
def test_experts(half, name, sizes):
    sweep(half, cases.experts(name, *sizes), MOST_TOKENS)


@needs_gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["16-bit cache", "FP8 cache"])
@pytest.mark.parametrize("requests_of", [cases.decodes, cases.prompts])
@pytest.mark.parametrize("model", HEADS)
def test_attention(half, model, requests_of, fp8):
    sweep(half, cases.attention(requests_of, *HEADS[model], fp8=fp8), 300)


@needs_gpu
@pytest.mark.parametrize("most", [129, 1500])
def test_long_prompts_over_an_fp8_cache(half, most):
    sweep(half, cases.attention(cases.prompts, *HEADS["Llama-3.1-8B"], fp8=True), most)


@needs_gpu
@pytest.mark.parametrize(("fp8", "chosen"), [(False, None), (True, 300)])
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_latent_attention(dtype, heads, fp8, chosen):
    if fp8 and dtype == "float32":
        fp8 = False  # whose rotary part would be BF16
    sweep(open_gpu(dtype), cases.latent_attention(heads, fp8=fp8, chosen=chosen), 300)


@needs_gpu
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("heads", [32, 64])
def test_index_logits(half, heads, paged):
    sweep(half, cases.index_logits(heads, paged=paged), 300)


@needs_gpu
@pytest.mark.parametrize("requests_of", [cases.decodes, cases.prompts])
@pytest.mark.parametrize("model", MIXERS)
def test_recurrence(half, model, requests_of):
    sweep(half, cases.recurrence(requests_of, *MIXERS[model]), 300)


@needs_gpu
@pytest.mark.parametrize("requests_of", [cases.decodes, cases.prompts])
def test_convolution(half, requests_of):
    sweep(half, cases.convolution(requests_of, 4352), 300)


def sampling(ops):
    """The size is that of the vocabulary. There is a row for each kind of settings."""

    def trial(vocab):
        vocab += 200  # the settings name tokens, and counts of tokens, below that
        rows = np.arange(len(SETTINGS), dtype=np.int32)
        req_indices, logits = (
            ops.upload(rows),
            3 * cases.normal(ops, len(rows), vocab, dtype=torch.float32),
        )
        mask = np.full(-(-vocab // 32), 0x5A5A5A5A, np.int32)
        state = sampler_state(ops, vocab, mask)
        counts = state.counts.clone()

        def run():
            state.counts.copy_(counts)
            tokens = ops.sampling.sample(logits, req_indices, req_indices, state)
            ids, _, ranks = ops.sampling.logprobs(logits, tokens, 5)
            return torch.cat([ids, ranks[:, None]], 1)

        def expected():
            values = ops.read(logits)()
            tokens = reference.sampling.sample(
                values, rows, rows, sampler_state(reference, vocab, mask)
            )
            ids, _, ranks = reference.sampling.logprobs(values, tokens, 5)
            return ops.upload(np.concatenate([ids, ranks[:, None]], 1))

        return Trial(run, expected)

    return trial


@needs_gpu
def test_sampling(half):
    sweep(half, sampling, 262_144)
