import copy

import numpy as np
import pytest

from tests.support.kernels import activations, assert_close, backends
from whimbrel.core.step import NOT_FINITE, PENDING
from whimbrel.ops.sampling import FloatParam, IntParam, SamplerState, Uses

VOCAB = 1003


def make_state(rng, requests, vocab=VOCAB, uses=0, top_k=0, **settings):
    settings = {"temperature": 1, "top_p": 1, "repetition_penalty": 1} | settings
    floats = [settings.get(column.name.lower(), 0) for column in FloatParam]
    ints = rng.integers(-(2**31), 2**31, (requests, len(IntParam)), np.int32)
    ints[:, IntParam.TOP_K], ints[:, IntParam.USES] = top_k, uses
    return SamplerState(
        floats=np.tile(np.array(floats, np.float32), (requests, 1)),
        ints=ints,
        bias=activations(rng, requests, vocab),
        counts=rng.integers(0, 6, (requests, vocab), np.int32),
        allowed=rng.integers(-(2**31), 2**31, (requests, -(-vocab // 32)), np.int32),
        last_tokens=np.zeros(requests, np.int32),
    )


PENALTIES = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "presence_penalty": -0.7}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {},
        {"temperature": 3.0, "top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0},
        {"min_p": 0.2},
        {"min_p": 1},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
        {"uses": Uses.BIAS},
        {"uses": Uses.COUNTS, "temperature": 0, **PENALTIES},
        {"uses": Uses.BIAS | Uses.COUNTS | Uses.ALLOWED, "top_k": 900, **PENALTIES},
    ],
    ids=str,
)
def test_draws_the_reference_tokens(isa, rng, settings):
    cpu, reference = backends(isa)
    state = make_state(rng, 24, **settings)
    expected = copy.deepcopy(state)
    logits = np.round(activations(rng, 24, VOCAB) * 16) / 8  # with many ties
    before, req_indices = logits.copy(), rng.permutation(24).astype(np.int32)
    positions = rng.integers(0, 10**5, 24, np.int32)
    tokens = cpu.sampling.sample(logits, req_indices, positions, state)
    np.testing.assert_array_equal(
        tokens, reference.sampling.sample(logits, req_indices, positions, expected)
    )
    np.testing.assert_array_equal(state.counts, expected.counts)
    np.testing.assert_array_equal(state.last_tokens[req_indices], tokens)
    np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize("settings", [{"top_p": 0.5}, {"top_k": 3000}, {}], ids=str)
@pytest.mark.parametrize("spread", [0.02, 1, 5])
def test_a_large_vocabulary_gives_the_reference_tokens(isa, rng, settings, spread):
    state = make_state(rng, 12, vocab=9001, **settings)
    logits, rows = activations(rng, 12, 9001) * spread, np.arange(12, dtype=np.int32)
    ours, expected = (ops.sampling.sample(logits, rows, rows, state) for ops in backends(isa))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_frequencies_follow_the_filtered_softmax(isa, rng, varying):
    cpu, draws = backends(isa)[0], 6000
    state = make_state(rng, draws, vocab=6, temperature=0.5, top_p=0.9)
    state.ints[:, IntParam.SEED_LOW] = np.arange(draws) * (varying == "seed")
    state.ints[:, IntParam.SEED_HIGH] = 0
    chances = np.array([0.05, 0.4, 0.03, 0.27, 0.1, 0.15])
    logits = np.tile(np.log(chances, dtype=np.float32) / 2, (draws, 1))
    req_indices = np.arange(draws, dtype=np.int32)
    counts = np.bincount(
        cpu.sampling.sample(logits, req_indices, req_indices * (varying == "position"), state)
    )
    assert counts[0] == counts[2] == 0
    kept = [1, 3, 4, 5]
    expected = draws * chances[kept] / chances[kept].sum()
    assert (np.square(counts[kept] - expected) / expected).sum() < 16.3  # chi-squared, p = 0.001


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_is_marked(isa, rng, value):
    logits, req_indices = np.ones((4, VOCAB), np.float32), np.arange(4, dtype=np.int32)
    logits[0] = logits[1, 5] = logits[2, -1] = value
    for ops in backends(isa):
        state = make_state(rng, 4, top_p=0.5, top_k=3)
        tokens = ops.sampling.sample(logits, req_indices, req_indices, state)
        assert (tokens == NOT_FINITE).tolist() == [True, True, True, False]
        assert all(0 <= token < VOCAB for token in state.last_tokens[:4])
        with np.errstate(invalid="ignore"):
            logprobs = ops.sampling.logprobs(logits, tokens, 2)[1]
        assert np.isnan(logprobs[1:, 0]).tolist() == [value != -np.inf] * 2 + [False]


@pytest.mark.parametrize("top", [0, 1, 20, VOCAB])
def test_logprobs(isa, rng, top):
    logits = np.round(activations(rng, 4, VOCAB) * 16) / 4
    logits[0].sort()  # each vector beats the last
    tokens = rng.integers(0, VOCAB, 4, np.int32)
    actual, expected = (ops.sampling.logprobs(logits, tokens, top) for ops in backends(isa))
    np.testing.assert_array_equal(actual[0], expected[0])
    assert_close(actual[1], expected[1], 1e-6)
    np.testing.assert_array_equal(actual[2], expected[2])


def test_pending_tokens_come_from_their_requests(isa, rng):
    state = make_state(rng, 3)
    state.last_tokens[:] = 10, 11, 12
    for ops in backends(isa):
        tokens = np.array([PENDING, 5, PENDING, 6], np.int32)
        ops.sampling.fill_pending(tokens, np.array([2, 1, 0], np.int32), state)
        assert tokens.tolist() == [12, 5, 10, 6]


def test_bad_arguments_raise(rng):
    cpu, logits = backends("portable")[0], activations(rng, 1, VOCAB)
    index = np.array([VOCAB], np.int32)
    with pytest.raises(ValueError, match="request 1003"):
        cpu.sampling.sample(logits, index, index, make_state(rng, 2))
    with pytest.raises(ValueError, match="token id 1003"):
        cpu.sampling.logprobs(logits, index, 0)
    with pytest.raises(ValueError, match="number of logprobs"):
        cpu.sampling.logprobs(logits, index - 1, VOCAB + 1)
