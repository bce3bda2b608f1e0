"""What each kind of cache group hits, holds and costs. The simulated device checks every read."""

import pytest

from tests.scheduler.simulation import Simulation, answer_alone, sizes
from whimbrel.core.cache import GroupCapacity

STATE = GroupCapacity("state", 12)
ENCODER = GroupCapacity("encoder", 1 + 2 * 5, 20)  # two outputs
TEXT = list(range(1, 61))


def test_a_hit_is_lowered_until_every_group_can_serve_it():
    simulation = Simulation(sizes(GroupCapacity("window", 50, 5), STATE))
    for length in 9, 25, 41:  # snapshots after 8, 24 and 40 tokens
        simulation.cached_tokens(TEXT[:length])
    _, window, _ = simulation.scheduler.groups
    hashes = simulation.scheduler._hash_prompt(simulation.add(TEXT[:34], max_tokens=1)).pages
    # The window serves 32 tokens and the state 24, but the window that ends at 24 is gone.
    window.pool._hashes.pop(page := window.pool.cached.pop(hashes[5]))
    window.pool.hold([page])
    window.pool.release([page])
    simulation.finish()
    assert simulation.updates[3][0].cached_tokens == 8


def test_a_window_holds_only_its_last_pages():
    simulation = Simulation(sizes(GroupCapacity("window", 8, 6)))
    simulation.add(TEXT, max_tokens=100, ignore_eos=True)
    held = []
    while simulation.scheduler.busy:
        simulation.step()
        held.append(simulation.scheduler.groups[1].pool.in_use)
    assert max(held) == 3


def test_state_hits_at_the_last_page_of_a_prompt():
    simulation = Simulation(sizes(STATE, step_tokens=64))
    assert [simulation.cached_tokens(TEXT[:length]) for length in (23, 23, 50, 50)] == [
        *(0, 20, 20, 48)
    ]
    assert simulation.plans[:2] == [{0: 20}, {0: 3}]
    assert simulation.cached_tokens(TEXT[:23], salt="other") == 0


def test_state_hits_where_earlier_requests_forked():
    simulation = Simulation(sizes(STATE))
    hits = [simulation.cached_tokens(TEXT[:18] + [user] * 20) for user in range(3)]
    assert hits == [0, 0, 16]


@pytest.mark.parametrize("steps_ahead", [0, 1])
def test_choices_wait_for_the_snapshot_of_their_prompt(steps_ahead):
    simulation = Simulation(sizes(STATE), steps_ahead)
    for _ in range(4):
        simulation.add(TEXT[:42], max_tokens=1)
    simulation.finish()
    assert sum(sum(plan.values()) for plan in simulation.plans) == 40 + 4 * 2


def test_without_a_prefix_cache_no_chunk_is_cut_for_a_snapshot():
    simulation = Simulation(sizes(STATE, step_tokens=64), prefix_cache=False)
    assert [simulation.cached_tokens(TEXT[:23]) for _ in range(2)] == [0, 0]
    assert simulation.plans == [{0: 23}, {1: 23}]


def test_a_preempted_request_resumes_from_its_snapshot():
    simulation = Simulation(sizes(STATE, context=40, pages=16))
    requests = [simulation.add([token] * 18, max_tokens=14, ignore_eos=True) for token in (1, 2)]
    starts = []
    while simulation.scheduler.busy:
        plan = simulation.step()
        starts += [plan.chunks.starts[plan.requests.index(n.request)] for n in plan.new_requests]
    assert starts == [0, 0, 28] and simulation.scheduler.load().preemptions == 1
    for request in requests:
        tokens = [token for update in simulation.updates[request.id] for token in update.tokens]
        assert tokens == answer_alone(request, 40)


def test_a_step_that_failed_leaves_no_snapshot():
    simulation = Simulation(sizes(STATE))
    simulation.cached_tokens(TEXT[:33])
    simulation.add(TEXT[:13])
    assert simulation.step(fails=True).chunks.lengths == [12]
    assert simulation.cached_tokens(TEXT[:13]) == 0


def test_a_snapshot_outlives_the_step_that_should_have_copied_it():
    simulation = Simulation(sizes(STATE))
    simulation.add(TEXT[:13])
    simulation.step()
    assert simulation.step(fails=True).groups["state"].page_copies
    assert simulation.cached_tokens(TEXT[:13]) == 12


def test_state_hits_at_a_border_the_second_time():
    simulation = Simulation(sizes(STATE))
    hits = [simulation.cached_tokens(TEXT[:18] + [user] * 20, borders=(18,)) for user in range(2)]
    assert hits == [0, 16]


@pytest.mark.parametrize(("steps_ahead", "tail"), [(0, 0), (1, 0), (0, 2), (0, 6), (1, 2), (1, 6)])
@pytest.mark.parametrize("length", range(20, 24))
def test_state_hits_at_the_last_two_pages_of_an_answer(steps_ahead, tail, length):
    simulation = Simulation(sizes(GroupCapacity("state", 30)), steps_ahead, tail=tail)
    first = simulation.add(TEXT[:9], max_tokens=length, ignore_eos=True)
    simulation.finish()
    assert len(simulation.scheduler.groups[1].pool.cached) == 3  # with the prompt's
    turn = TEXT[:9] + answer_alone(first, 400)
    last = (len(turn) - 1) // 4 * 4
    assert simulation.cached_tokens([*turn, 99]) == last
    assert simulation.cached_tokens([*turn[: last - 1], 99]) == last - 4


def test_long_answers_do_not_push_out_their_system_prompt():
    simulation = Simulation(sizes(GroupCapacity("state", 1 + 4 + 3), max_num_seqs=4))
    for user in range(4):
        simulation.add([*TEXT[:16], user], borders=(16,), max_tokens=60, ignore_eos=True)
    simulation.finish()
    assert simulation.cached_tokens(TEXT[:30]) == 16


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_an_input_is_encoded_once(prefix_cache):
    simulation = Simulation(sizes(ENCODER, step_tokens=64), 1, prefix_cache)
    for prompt in [1], [2], [3, 4]:
        simulation.add(prompt, encoder_input=b"sound", max_tokens=3)
    simulation.finish()
    assert simulation.device.encoded == (1 if prefix_cache else 3)


def test_an_evicted_encoder_output_does_not_limit_a_hit():
    simulation = Simulation(sizes(ENCODER))
    inputs = b"a", b"b", b"c", b"a"
    assert [simulation.cached_tokens(TEXT[:10], encoder_input=each) for each in inputs] == [
        0,
        0,
        0,
        8,
    ]
    assert simulation.device.encoded == 4


@pytest.mark.parametrize(("step_tokens", "together"), [(8, 1), (22, 1), (23, 2), (64, 3)])
def test_encoding_spends_the_budget(step_tokens, together):
    simulation = Simulation(sizes(GroupCapacity("encoder", 41, 20), step_tokens=step_tokens))
    for each in range(5):
        simulation.add([1, 2], encoder_input=bytes([each]), max_tokens=1)
    simulation.finish()
    assert len(simulation.plans[0]) == together
