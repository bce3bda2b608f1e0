"""An exception in a step fails that step's requests, and no others."""

from unittest.mock import Mock, patch

import pytest

from tests.support import toy
from tests.support.engine import open_engine, run
from whimbrel.core.errors import StepFailed
from whimbrel.core.request import Request, TokenMask
from whimbrel.core.sampling import SamplingParams

PARAMS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(params=[0, 1], ids=["step by step", "planned ahead as on a GPU"])
def engine(request, tmp_path):
    engine = open_engine(toy.babbler(tmp_path), device="cpu", threads=1, max_num_seqs=2)
    engine.ops.steps_ahead = request.param
    return engine


@pytest.mark.parametrize("good_steps", [0, 3])
@pytest.mark.parametrize("stage", ["launch", "wait"])
def test_a_waiting_request_runs_after_the_step_that_failed(engine, stage, good_steps):
    (expected,) = run(engine, [[3]], **PARAMS)
    params, masks = SamplingParams(**PARAMS), (TokenMask([5], only=False),)
    engine.add(Request(-1, [1], params, mask_schedule=masks))
    engine.add(Request(-2, [2], params))
    engine.add(Request(-3, [3], params))
    for _ in range(good_steps):
        engine.step()

    failing = Mock(side_effect=MemoryError("no\nroom"))
    launch = failing if stage == "launch" else Mock(return_value=failing)
    with (
        patch.object(engine._runner, "launch", launch),
        pytest.raises(StepFailed, match=r"MemoryError: no room$") as failure,
    ):
        for _ in range(2):
            engine.step()

    failed, tokens = failure.value.request_ids, {-1: [], -2: [], -3: []}
    assert failed and -3 not in failed
    assert (-1 in engine._constraints) == (-1 not in failed)
    while engine.busy:
        try:
            for output in engine.step():
                tokens[output.request_id] += output.tokens
        except StepFailed as later:  # it was launched before the first failure showed
            failed += later.request_ids
    assert tokens[-3] == expected.tokens and not any(tokens[id] for id in failed)
    assert engine.load().pages_in_use == 0 and not engine._constraints


def test_a_lost_device_is_not_a_failed_step(engine):
    engine.add(Request(-1, [1], SamplingParams(**PARAMS)))
    lost = Mock(side_effect=RuntimeError("an illegal memory access"))
    with patch.object(engine.ops, "read", lost), pytest.raises(RuntimeError, match="illegal"):
        engine.step()
