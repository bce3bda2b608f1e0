"""The sampler draws the very tokens that the reference draws, and scores them alike."""

import numpy as np
import pytest
import triton
import triton.language as tl

from tests.support.gpu import HAS_GPU, on_gpu
from whimbrel.backends.cuda.sampling.kernels.sampling import _gumbel
from whimbrel.backends.reference import ReferenceBackend
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.step import NOT_FINITE, PENDING, NewRequest
from whimbrel.runner.sampling_states import SamplingStates

reference = ReferenceBackend()
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 3, "top_k": 5},
    {"temperature": 9, "top_k": 150},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 4, "min_p": 0.3, "top_k": 40, "top_p": 0.5},
    {"temperature": 5, "top_p": 0},
    {"temperature": 0, "logit_bias": {3: 100}, "frequency_penalty": 2},
    {"repetition_penalty": 3, "presence_penalty": 1, "frequency_penalty": -0.5},
    {"temperature": 2, "top_k": 3},  # under a mask
]
VOCABS = [2500, on_gpu(203), on_gpu(128_256)]


def sampler_state(ops, vocab, mask):
    states = SamplingStates(ops, len(SETTINGS), vocab)
    for req_index, settings in enumerate(SETTINGS):
        params = SamplingParams(seed=req_index - 2**40 * (req_index % 2), **settings)
        request = Request(req_index, list(range(0, vocab, 2)), params)
        last = settings is SETTINGS[-1]
        states.assign(NewRequest(request, req_index, list(range(0, vocab, 3))), constrained=last)
    ops.write(states.state.allowed[len(SETTINGS) - 1], mask)
    return states.state


@pytest.mark.parametrize("vocab", VOCABS)
def test_draws_equal_the_reference(half, vocab):
    random = np.random.default_rng(0)
    mask = random.integers(-(2**31), 2**31, -(-vocab // 32), np.int32)
    state, plain = sampler_state(half, vocab, mask), sampler_state(reference, vocab, mask)
    for step in range(40 if HAS_GPU else 2):
        req_indices = random.permutation(len(SETTINGS)).astype(np.int32)
        positions = random.integers(0, 10**5, len(req_indices), np.int32)
        logits = random.normal(0, 3, (len(req_indices), vocab)).astype(np.float32)
        logits = logits.round() if step % 2 else logits  # ties
        tensors = [half.upload(array) for array in (logits, req_indices, positions)]
        tokens = half.read(half.sampling.sample(*tensors, state))()
        np.testing.assert_array_equal(
            tokens, reference.sampling.sample(logits, req_indices, positions, plain)
        )
        np.testing.assert_array_equal(half.read(tensors[0])(), logits)
    np.testing.assert_array_equal(half.read(state.counts)(), plain.counts)

    waiting, req_indices = (
        half.upload(np.array([PENDING, 7, PENDING, PENDING], np.int32)),
        req_indices[:3],
    )
    half.sampling.fill_pending(waiting, half.upload(req_indices), state)
    assert half.read(waiting)().tolist() == [tokens[0], 7, tokens[2], PENDING]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_is_marked(half, value):
    state, values = (
        sampler_state(half, 2500, np.zeros(79, np.int32)),
        np.ones((5, 2500), np.float32),
    )
    values[:2] = values[2, 5] = values[3, -1] = value
    logits, req_indices = half.upload(values), half.upload(np.array([0, 6, 1, 2, 4], np.int32))
    tokens = half.sampling.sample(logits, req_indices, req_indices, state)
    assert (half.read(tokens)() == NOT_FINITE).tolist() == [True] * 4 + [False]
    assert all(0 <= token < 2500 for token in half.read(state.last_tokens)())
    logprobs = half.read(half.sampling.logprobs(logits, tokens, 2)[1])()
    assert np.isnan(logprobs[2:, 0]).tolist() == [value != -np.inf] * 2 + [False]


@triton.jit
def add_noise(values, SM: tl.constexpr):
    values += tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(values, _gumbel(tl.load(values), SM))


def test_noise_is_exact_for_every_draw(half):
    draws = np.arange(2**23) if HAS_GPU else np.r_[:4096, : 2**23 : 512, 2**23 - 4096 : 2**23]
    uniform = (draws + 0.5) / 2**23
    values = half.upload(uniform.astype(np.float32))
    add_noise[(len(draws) // 4096,)](values, half.gpu.sm)
    np.testing.assert_allclose(half.read(values)(), -np.log(-np.log(uniform)), rtol=0, atol=1e-5)


def test_no_rows(half):
    state = sampler_state(half, 203, np.zeros(7, np.int32))
    logits, req_indices = half.zeros((1, 203), np.float32), half.zeros((1,), np.int32)
    assert half.sampling.sample(logits[:0], req_indices[:0], req_indices[:0], state).shape == (0,)
    assert half.sampling.logprobs(logits[:0], req_indices[:0], 2)[0].shape == (0, 3)


@pytest.mark.parametrize(("vocab", "top"), [(5, 5), (4500, 0), (4500, 9), on_gpu(128_256, 300)])
def test_logprobs(half, vocab, top):
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (3, vocab)).astype(np.float32)
    logits[1] = logits[1].round()
    logits[2, 2:4200] = -np.inf
    tokens = np.array([vocab - 1, 2, 1], np.int32)
    scored = half.sampling.logprobs(half.upload(logits), half.upload(tokens), top)
    for actual, expected in zip(
        scored, reference.sampling.logprobs(logits, tokens, top), strict=True
    ):
        np.testing.assert_allclose(half.read(actual)(), expected, rtol=0, atol=2e-5, strict=True)
