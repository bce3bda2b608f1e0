from whimbrel.core.cache import GroupCapacity
from whimbrel.core.request import Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.core.step import StepResult
from whimbrel.scheduler import Scheduler


def test_requests_start_by_priority_and_then_in_order():
    capacity = Capacity(64, 4, 16, 1, (GroupCapacity("full", 32),))
    scheduler = Scheduler(capacity, frozenset(), prefix_cache=False)
    for id, priority in enumerate([0, 5, -1, 0, 5, -1]):
        scheduler.add(Request(id, [1], SamplingParams(max_tokens=1, priority=priority)))
    order = []
    while scheduler.busy:
        (output,) = scheduler.retire(scheduler.plan(), StepResult([[2]]))
        order.append(output.request_id)
    assert order == [2, 5, 0, 3, 1, 4]
