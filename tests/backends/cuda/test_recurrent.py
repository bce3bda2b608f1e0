"""Recurrent ops on 16-bit inputs, with which prompts take the chunked kernels."""

import numpy as np
import pytest

from tests.support.gpu import HALF, needs_gpu, on_gpu, open_gpu
from tests.support.latent import agree, batch_for, host
from tests.support.recurrent import Conv, Delta, Mamba, steps

SMALL = [Conv(40, 4), Delta(1, 2, 24, 12), Mamba(1, 2, 24, 12, (0.1, 1.5))]
REAL = [Conv(8192, 4), Delta(16, 32, 128, 128), Mamba(8, 64, 128, 64), Mamba(8, 16, 128, 80)]


@pytest.mark.parametrize("mixer", SMALL + [on_gpu(each) for each in REAL], ids=str)
def test_chunked_prompts_beside_decodes(half, mixer):
    first, second = [(0, 1), (0, 2), (0, 64)], [(1, 1), (2, 130), (64, 2)]
    agree(half, steps(mixer, first, second, [(2, 1), (132, 1), (66, 1)]))


@needs_gpu
@pytest.mark.parametrize("mixer", [Delta(2, 4, 64, 128), Mamba(1, 4, 128, 64, (0.1, 1.5))], ids=str)
def test_deterministic_scans_keep_only_the_accepted_tokens(mixer):
    drafts, decodes = ([(9, 4)] * 3, [0, 2, 4]), [(9, 1), (11, 1), (13, 1)]
    agree(open_gpu(HALF, deterministic=True), steps(mixer, [(0, 9)] * 3, drafts, decodes))


@pytest.mark.parametrize("mixer", [SMALL[1], *map(on_gpu, REAL[1:3])], ids=str)
def test_nan_in_the_next_request_stays_there(half, mixer):
    batch = batch_for(half, [(0, 70), (0, 40)])
    arguments, run = mixer.arguments(half, batch), getattr(half.recurrent, mixer.op)
    states = mixer.state(half), mixer.state(half)
    clean = host(half, run(*arguments, states[0], batch))
    for x in arguments[:3]:
        x[70:] = np.nan
    np.testing.assert_array_equal(host(half, run(*arguments, states[1], batch))[:70], clean[:70])
    first_page = batch.pages[batch.page_starts[0]]
    assert states[1][first_page].equal(states[0][first_page])
