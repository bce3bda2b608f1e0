"""The GPU sampler on logits that are chosen so that each rule decides the token."""

import numpy as np

from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.step import NewRequest
from whimbrel.runner.sampling_states import SamplingStates


def draw(ops, logits, settings, prompt=(0,), answer=()):
    """One token for each of `settings`, all from the same logits and history."""
    states = SamplingStates(ops, len(settings), len(logits))
    for req_index, params in enumerate(settings):
        request = Request(req_index, list(prompt), params)
        states.assign(NewRequest(request, req_index, [*prompt, *answer]), constrained=False)
    rows = ops.upload(np.arange(len(settings), dtype=np.int32))
    tiled = ops.upload(np.tile(np.array(logits, np.float32), (len(settings), 1)))
    return ops.read(ops.sampling.sample(tiled, rows, rows, states.state))().tolist()


def test_top_p_takes_its_share_of_what_min_p_has_left(half):
    # The tail outweighs the four best, of which the first two make up more than half.
    logits = np.log([1.0, 0.9, 0.8, 0.7, *[0.05] * 199])
    settings = [SamplingParams(seed=seed, top_p=0.5, min_p=0.1) for seed in range(8)]
    assert set(draw(half, logits, settings)) == {0, 1}


def test_what_each_penalty_counts(half):
    """Token 0 was generated three times, token 1 is in the prompt, and token 2 is new."""
    logits = [5.0, 4.4, 4.0, *[0.0] * 200]
    cases = [
        ({"presence_penalty": 0.5}, 0),  # once, however often the token came
        ({"presence_penalty": 0.7}, 1),  # and not for the prompt
        ({"frequency_penalty": 0.15}, 0),
        ({"frequency_penalty": 0.25}, 1),
        ({"repetition_penalty": 1.2}, 0),  # once too, but for the prompt as well
        ({"repetition_penalty": 1.3}, 2),
    ]
    settings = [SamplingParams(temperature=0, **penalty) for penalty, _ in cases]
    tokens = draw(half, logits, settings, prompt=[1], answer=[0, 0, 0])
    assert tokens == [token for _, token in cases]
