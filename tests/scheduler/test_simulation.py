"""Whatever the load and the cache groups, every request gets the answer that it would alone."""

import random

import pytest

from tests.scheduler.simulation import END, Simulation, answer_alone, sizes
from whimbrel.core.cache import GroupCapacity

GROUPS = {
    "full": [],
    "window": [GroupCapacity("window", 20, 3)],
    "long window": [GroupCapacity("window", 20, 9)],
    "window that runs out": [GroupCapacity("window", 9, 6)],
    "state": [GroupCapacity("state", 12)],
    "state that runs out": [GroupCapacity("state", 5)],
    "encoder": [GroupCapacity("encoder", 7, 6)],
    "all": [
        GroupCapacity("window", 12, 5),
        GroupCapacity("state", 9),
        GroupCapacity("encoder", 6, 1),
    ],
}


def random_request(simulation, rng, stems):
    has_encoder = "encoder" in simulation.device.groups
    prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(range(25), k=rng.randint(0, 5))
    return simulation.add(
        prompt,
        salt=rng.choice([None, None, "salt"]),
        encoder_input=rng.choice([b"a", b"a", b"a", b"b", b"c", b"d"]) if has_encoder else None,
        waits=rng.random() < 0.1,
        job=rng.choice([0, 0, 0, 1, 2]),
        borders=(rng.randint(0, len(prompt)),),
        max_tokens=rng.choice([None, 0, 1, rng.randint(2, 40 - len(prompt))]),
        ignore_eos=rng.random() < 0.5,
        prompt_logprobs=rng.choice([None, None, 0]),
    )


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("groups", GROUPS)
def test_a_tiny_pool_with_cancellations(groups, seed, steps_ahead):
    rng = random.Random(seed)
    pages, step_tokens = rng.choice([11, 14, 20]), rng.choice([5, 16])
    capacity = sizes(
        *GROUPS[groups], context=40, pages=pages, step_tokens=step_tokens, max_num_seqs=5
    )
    simulation = Simulation(capacity, steps_ahead, prefix_cache=seed % 4 > 0, tail=2 * (seed > 3))
    stems = [rng.choices(range(25), k=24) for _ in range(3)]
    requests, cancelled = [], {}
    while len(requests) < 80 or not simulation.scheduler.load().preemptions:
        assert len(requests) < 1000
        if rng.random() < 0.25:
            requests.append(random_request(simulation, rng, stems))
        if requests and rng.random() < 0.08:
            victim = rng.choice([r for r in requests if r.id in simulation.scheduler] or requests)
            simulation.scheduler.cancel(victim.id)
            cancelled.setdefault(victim.id, len(simulation.updates[victim.id]))
        simulation.scheduler.limit_prefill(rng.choice([2, 16]))
        simulation.step(fails=rng.random() < 0.01)
        for id in simulation.blamed:
            cancelled.setdefault(id, len(simulation.updates[id]))
    simulation.finish()

    for request in requests:
        updates, expected = simulation.updates[request.id], answer_alone(request, 40)
        tokens = [token for update in updates for token in update.tokens]
        if request.id in cancelled:
            assert len(updates) == cancelled[request.id]
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        stopped = expected[-1:] == [END] and not request.params.ignore_eos
        reasons = [None] * (len(updates) - 1) + ["stop" if stopped else "length"]
        assert [update.finish_reason for update in updates] == reasons
        if request.params.prompt_logprobs is not None:
            scored = [(s.token, -s.logprob) for update in updates for s in update.prompt_logprobs]
            assert scored == [(token, row) for row, token in enumerate(request.prompt)][1:]

    load = simulation.scheduler.load()
    assert (load.running, load.waiting, load.pages_in_use) == (0, 0, 0)
    # With five tokens a step, only a request that runs alone has room for drafts.
    assert step_tokens == 5 or (load.accept_length > 1) == (seed > 3)


def simulate(**changes):
    return Simulation(sizes(**changes))


def test_a_long_prompt_shares_its_steps_with_running_streams():
    simulation = simulate()
    simulation.add([1], max_tokens=9, ignore_eos=True)
    simulation.step()
    simulation.add(list(range(40)), max_tokens=1)
    simulation.finish()
    assert simulation.plans[1:4] == [{0: 1, 1: 15}, {0: 1, 1: 15}, {0: 1, 1: 10}]


def test_answers_are_cached_like_prompts_but_not_across_salts():
    simulation = simulate()
    first = simulation.add([1, 2, 3], max_tokens=15, ignore_eos=True)
    simulation.finish()
    for salt, cached in ((None, 16), ("other", 0)):
        second = simulation.add([1, 2, 3, *answer_alone(first, 400), 4], salt, max_tokens=1)
        simulation.finish()
        assert simulation.updates[second.id][0].cached_tokens == cached


def test_equal_prompts_that_arrive_together_are_computed_once():
    simulation = simulate(step_tokens=200)
    for _ in range(4):
        simulation.add(list(range(41)), max_tokens=1)
    simulation.finish()
    assert simulation.plans == [{0: 41}, {1: 1, 2: 1, 3: 1}]


def test_a_twin_that_waits_for_its_prefix_holds_up_nobody():
    simulation = simulate(context=64, pages=64, step_tokens=64)
    for token in (1, 1, 2, 2, 3, 3):
        simulation.add([token] * 9, max_tokens=1)
    simulation.finish()
    assert simulation.plans == [{0: 9, 2: 9, 4: 9}, {1: 1, 3: 1, 5: 1}]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = simulate(context=20, pages=7)

    def cached(token, length=9):
        return simulation.cached_tokens([token] * length)

    assert [cached(1), cached(2), cached(1), cached(3)] == [0, 0, 8, 0]
    assert [cached(1), cached(2)] == [8, 4]


def test_a_page_that_two_requests_computed_at_once_is_kept_once():
    simulation = simulate()
    for _ in range(2):
        simulation.add([1, 2], max_tokens=12, ignore_eos=True)
    for _ in range(8):
        simulation.step()
    assert simulation.plans[-1] == {0: 1, 1: 1}
    assert simulation.scheduler.load().pages_in_use == 2 + 2 * 1  # each has computed 9 tokens
    simulation.finish()


def test_a_decode_changes_its_page_table_only_at_a_page_border():
    simulation = simulate()
    simulation.add(list(range(21)), max_tokens=30, ignore_eos=True)
    simulation.step()
    simulation.step()
    changed = []
    for _ in range(8):
        plan = simulation.scheduler.plan()
        changed.append(sum(len(update.pages) for update in plan.groups["full"].table_updates))
        simulation.scheduler.retire(plan, simulation.device.run(plan))
    assert changed == [0, 0, 0, 1, 0, 0, 0, 1]


def test_overload_does_not_thrash():
    simulation = simulate(context=100, pages=51, max_num_seqs=12)
    for token in range(12):
        simulation.add([token] * 10, max_tokens=60, ignore_eos=True)  # four times the pool
    simulation.finish()
    computed = sum(size for plan in simulation.plans for size in plan.values())
    assert simulation.scheduler.load().preemptions < 2 * 12
    assert computed < 1.6 * 12 * 69


def test_an_abandoned_step_frees_its_requests_and_publishes_nothing():
    simulation = simulate()
    simulation.add(list(range(12)))
    simulation.scheduler.abandon(simulation.scheduler.plan())
    assert simulation.scheduler.load().pages_in_use == 0
    again = simulation.add(list(range(12)))
    simulation.finish()
    assert simulation.updates[again.id][0].cached_tokens == 0
