"""Cycles of speculation follow one another only while no waiting request could start."""

from tests.scheduler.simulation import END, PAGE, Simulation, sizes
from whimbrel.core.cache import GroupCapacity
from whimbrel.scheduler import Scheduler

LONG = {"max_tokens": 100, "ignore_eos": True}


def slacks(simulation, steps):
    return [simulation.step().slack for _ in range(steps)]


def test_a_queue_that_lacks_pages_does_not_stop_the_overlap():
    simulation = Simulation(sizes(pages=40), steps_ahead=1, tail=2)
    simulation.add([1] * 3 * PAGE, **LONG)
    slacks(simulation, 3)
    simulation.add([2] * 37 * PAGE, max_tokens=1)
    assert all(slacks(simulation, 8)[2:])
    simulation.finish()


def test_a_request_whose_lookup_is_answered_passes_one_that_lacks_pages():
    simulation = Simulation(capacity := sizes(pages=40), steps_ahead=1, tail=2)
    simulation.scheduler = Scheduler(capacity, frozenset([END]), prefix_cache=True, fetches=True)
    fetches = simulation.scheduler.fetches
    simulation.add([1] * PAGE, **LONG)
    slacks(simulation, 6)
    small = simulation.add([2] * 2 * PAGE, max_tokens=1)
    simulation.add([3] * 37 * PAGE, max_tokens=1)
    for _ in range(2):  # the later lookup is answered first
        slacks(simulation, 3)
        fetches.answer(fetches.lookups.pop(), set())
    slacks(simulation, 4)
    assert simulation.updates[small.id]
    simulation.finish()


def test_a_request_starts_once_a_snapshot_lets_go_of_the_last_state_page():
    simulation = Simulation(sizes(GroupCapacity("state", 3)), steps_ahead=1, tail=2)
    simulation.add([1] * PAGE, **LONG)
    simulation.step()
    second = simulation.add([2], max_tokens=1)
    slacks(simulation, 5)
    assert simulation.updates[second.id]
    simulation.finish()
