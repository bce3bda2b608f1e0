"""A large job shares the queue, the request indices, the pages and the steps with a small one."""

import pytest

from tests.scheduler.simulation import Simulation, answer_alone, sizes
from whimbrel.executor.pacing import PrefillPacer

LONG = {"max_tokens": 100, "ignore_eos": True}


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize(
    ("prompts", "length", "params", "pages", "steps_before"),
    [
        pytest.param(100, 16, {"max_tokens": 1}, 200, 3, id="each prompt fills a step"),
        pytest.param(12, 2, LONG, 400, 5, id="every request index is taken"),
        pytest.param(6, 60, {"max_tokens": 20, "ignore_eos": True}, 51, 16, id="few pages"),
        pytest.param(1, 390, {"max_tokens": 1}, 200, 3, id="one long prefill"),
    ],
)
def test_a_small_job_starts_soon(prompts, length, params, pages, steps_before, steps_ahead):
    simulation = Simulation(sizes(pages=pages), steps_ahead)
    large = [simulation.add([100 + i] * length, job=1, **params) for i in range(prompts)]
    for _ in range(steps_before):
        simulation.step()
    small = simulation.add([7, 8], job=2, max_tokens=1)
    for _ in range(4 + steps_ahead):
        simulation.step()
    assert simulation.updates[small.id]
    simulation.finish()
    for request in large:
        tokens = [token for update in simulation.updates[request.id] for token in update.tokens]
        assert tokens == answer_alone(request, 400)


def test_two_large_jobs_settle_at_equal_shares():
    simulation = Simulation(sizes(pages=400))
    for job in 1, 2:
        ids = {simulation.add([job, i], job=job, **LONG).id for i in range(20)}
        for _ in range(20):
            simulation.step()
    assert len(ids & simulation.plans[-1].keys()) == 4
    assert simulation.scheduler.load().preemptions == 4


@pytest.mark.parametrize(("job", "chunk"), [(1, 15), (2, 3)])
def test_prefill_is_limited_only_while_another_job_decodes(job, chunk):
    simulation = Simulation(sizes())
    simulation.scheduler.limit_prefill(3)
    simulation.add([1] * 16, job=1, **LONG)
    assert simulation.step().chunks.lengths == [16]
    simulation.add([2] * 40, job=job)
    assert simulation.step().chunks.lengths == [1, chunk]


def test_prefill_is_limited_while_another_replica_decodes():
    simulation = Simulation(sizes())
    simulation.scheduler.limit_prefill(3, others_decode=True)
    simulation.add([1] * 16)
    assert simulation.step().chunks.lengths == [3]


def test_a_held_request_sits_out_steps():
    simulation = Simulation(sizes())
    held, other = simulation.add([1], waits=True, **LONG), simulation.add([2], **LONG)
    for is_held in False, True, False:
        simulation.scheduler.hold(held.id, is_held)
        assert simulation.step().requests == [held, other][is_held:]


@pytest.mark.parametrize(
    ("fixed", "each", "settled"), [(0.03, 0.004, 67), (2.0, 0.05, 16), (0.005, 2e-5, 8192)]
)
def test_the_limit_settles_at_what_fits_in_a_step(fixed, each, settled):
    pacer = PrefillPacer(8192)
    for tokens in [None] * 8 + [2]:  # a short prompt changes nothing
        tokens = tokens or pacer.tokens
        pacer.note(tokens, fixed + each * tokens)
    assert pacer.tokens == pytest.approx(settled, abs=1)
