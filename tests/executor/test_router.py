from whimbrel.core.cache import GroupCapacity
from whimbrel.core.request import EngineOutput, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.executor.router import Router


def new_router():
    return Router(2, Capacity(4096, 32, 512, 8, (GroupCapacity("full", 64),)), prefix_cache=True)


def place(router, id, prompt, salt=None):
    return router.place(Request(id, prompt, SamplingParams(), salt))


def test_equal_requests_take_turns():
    router = new_router()
    assert [place(router, id, [id] * 40) for id in range(4)] == [0, 1, 0, 1]


def test_a_conversation_returns_to_its_replica_but_not_with_another_salt():
    router = new_router()
    assert [place(router, id, [id] * 20) for id in range(2)] == [0, 1]
    for id in range(2):
        router.record(EngineOutput(id, [9] * 100, 0))
        router.release(id)
    assert place(router, 2, [1] * 20 + [9] * 120, "salt") == 0
    router.release(2)
    assert place(router, 3, [1] * 20 + [9] * 120) == 1


def test_a_popular_prefix_spills_over():
    router = new_router()
    replicas = []
    for id in range(40):
        replicas.append(place(router, id, [7] * 1600 + [id]))
        router.record(EngineOutput(id, [9], 0))
    assert replicas[:6] == [0, 0, 0, 0, 0, 1] and sum(replicas) == 20
