"""The recurrent kernels' branches, their checks, and the same bits however a request is run."""

import numpy as np
import pytest

from tests.support.kernels import assert_close, assert_same_bits, backends
from tests.support.latent import agree, batch_for
from tests.support.recurrent import Conv, Delta, Mamba, steps
from whimbrel.backends.cpu import CpuBackend

# Whole and partial strips for every ISA, and more channels than one item has.
MIXERS = [Conv(1061, 4), Conv(48, 2, plain=True), Conv(24, 16), Conv(24, 1)]
MIXERS += [Delta(2, 4, 128, 128), Delta(1, 3, 33, 85), Mamba(1, 2, 128, 80), Mamba(2, 6, 17, 44)]
each_mixer = pytest.mark.parametrize("mixer", MIXERS, ids=str)
TOKENS = 150
ALONE = [(0, 0), (0, TOKENS)]  # the request under test is always the second


def page_of(ops, state):
    batch = batch_for(ops, ALONE)
    return state[batch.pages[batch.page_starts[1]]]


def in_one_chunk(isa, mixer):
    """The request's outputs and its last state, alone and on one thread."""
    ops = CpuBackend("float32", 1, isa)
    state = mixer.state(ops)
    return mixer.run(ops, state, ALONE), page_of(ops, state)


@each_mixer
def test_against_the_reference(isa, mixer):
    batches = [(0, 1), (0, 14), (0, 130)], [(1, 1), (14, 0), (130, 3)], [(2, 20), (14, 1)]
    agree(CpuBackend("float32", 2, isa), steps(mixer, *batches))


@each_mixer
@pytest.mark.parametrize("threads", [1, 3])
def test_bits_depend_on_neither_chunks_nor_company_nor_threads(isa, mixer, threads, rng):
    expected, last = in_one_chunk(isa, mixer)
    ops = CpuBackend("float32", threads, isa)
    state, done = mixer.state(ops), 0
    for count in 1, 1, 2, 65, 1, 17, 3, 60:
        before, after = map(int, rng.integers(0, 20, 2))
        out = mixer.run(ops, state, [(0, before), (done, count), (0, after)])
        assert_same_bits(out[before:][:count], expected[done:][:count])
        done += count
    assert_same_bits(page_of(ops, state), last)


@each_mixer
def test_bits_survive_rejected_draft_tokens(isa, mixer, rng):
    expected, last = in_one_chunk(isa, mixer)
    ops = CpuBackend("float32", 2, isa)
    state, done = mixer.state(ops), 0
    while done < TOKENS:
        count = int(rng.choice([1, 4, 32]))
        accepted = min(int(rng.integers(1, count + 1)), TOKENS - done)
        requests = [(0, 2), (done, count)]
        tokens = batch_for(ops, requests).tokens
        tokens[2 + accepted :] += 300  # other inputs than the request's own
        untouched = state.copy()
        verified = mixer.run(ops, state, requests, [0, 0], tokens=tokens)
        assert_same_bits(state, untouched)
        assert_same_bits(verified[2:][:accepted], expected[done:][:accepted])
        assert_same_bits(mixer.run(ops, state, requests, [1, accepted], tokens=tokens), verified)
        done += accepted
    assert_same_bits(page_of(ops, state), last)


@each_mixer
def test_a_replay_reads_lengths_pages_and_keep_anew(isa, mixer):
    ops = CpuBackend("float32", 2, isa)
    state, eager = mixer.state(ops), mixer.state(ops)
    batch, keep = batch_for(ops, [(0, 3), (0, 3)]), np.zeros(2, np.int32)
    arguments, op = mixer.arguments(ops, batch), getattr(ops.recurrent, mixer.op)
    replay = ops.record(lambda: op(*arguments, state, batch, keep))
    for lengths, keep[:] in ([3, 3], [3, 1]), ([4, 6], [2, 3]), ([3, 6], [0, 1]):
        batch.key_lengths[:], batch.page_starts[:2] = lengths, batch.page_starts[1::-1].copy()
        assert_same_bits(replay(), op(*arguments, eager, batch, keep))
        assert_same_bits(state, eager)


@pytest.mark.parametrize("mixer", [Delta(1, 2, 32, 16), Mamba(1, 2, 32, 16)], ids=str)
@pytest.mark.parametrize("shift", [-30, -9, 200])
def test_tiny_and_huge_steps(isa, mixer, shift):
    """Mamba's outputs are as small as its steps, so those must be right to their last digits."""

    def run(ops):
        batch = batch_for(ops, [(0, 40)])
        q, k, v, dt, own, decay = mixer.arguments(ops, batch)
        k[3] = 0
        op = getattr(ops.recurrent, mixer.op)
        return op(q, k, v, dt + shift, 0 * own, decay, mixer.state(ops), batch)

    assert_close(*map(run, backends(isa)))


@pytest.mark.parametrize("mixer", [Conv(8, 4), Delta(1, 2, 8, 8), Mamba(1, 2, 8, 8)], ids=str)
def test_bad_arguments_are_named(mixer):
    ops = CpuBackend("float32", 2)
    state = mixer.state(ops)
    for problem, changes in {
        "count of kept rows 4 is outside": {"keep": [4]},
        "keep has 2 elements": {"keep": [1, 1]},
        "page 64 is outside": {"pages": [64]},
        "page table offset 60 is outside": {"page_starts": [60, 60]},
        "query offset 4 is outside": {"query_starts": [0, 4]},
        "cannot run a tree": {"masks": [0, 0, 1]},
    }.items():
        with pytest.raises(ValueError, match=problem):
            mixer.run(ops, state, [(0, 3)], **changes)
    with pytest.raises(ValueError, match=f"state has {mixer.size - 1} elements"):
        mixer.run(ops, state[..., 1:], [(0, 3)])
    assert np.isnan(state).all()


def test_unsupported_shapes_are_named():
    ops = CpuBackend("float32", 1)
    for mixer, problem in (Conv(8, 17), "1 to 16 taps"), (Delta(2, 3, 8, 8), "no multiple"):
        with pytest.raises(ValueError, match=problem):
            mixer.run(ops, mixer.state(ops), [(0, 3)])
