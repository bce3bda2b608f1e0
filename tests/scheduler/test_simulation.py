"""The scheduler against a simulated device, whose cache holds token ids in place of keys."""

import random
from collections import deque
from dataclasses import replace

import pytest

from whimbrel.core.cache import RESERVED_PAGE
from whimbrel.core.request import Request, TokenLogprobs
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.core.step import PENDING, ChunkResult
from whimbrel.scheduler import Scheduler

END = 0


def next_token(history):
    return random.Random(hash(tuple(history))).randrange(25)


def answer_alone(request, context):
    tokens, wanted = list(request.prompt), request.params.max_tokens
    while len(tokens) < (context if wanted is None else len(request.prompt) + wanted):
        tokens.append(next_token(tokens))
        if tokens[-1] == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt) :]


class Simulation:
    def __init__(self, capacity, steps_ahead=0, prefix_cache=True, tail=0):
        self.tail, self.recent_slots = tail, {}
        self.capacity, self.steps_ahead = capacity, steps_ahead
        self.scheduler = Scheduler(capacity, frozenset([END]), prefix_cache=prefix_cache)
        self.slots, self.last_tokens, self.owners = {}, {}, {}
        self.in_flight, self.updates, self.plans = deque(), {}, []

    def add(self, prompt, salt=None, waits=False, **params):
        request = Request(len(self.updates), prompt, SamplingParams(**params), salt)
        self.updates[request.id] = []
        self.scheduler.add(request, waits_for_host=waits)
        return request

    def step(self):
        plan = self.scheduler.plan()
        assert plan.chunks or self.in_flight or not self.scheduler.busy, "stuck"
        if plan.chunks:
            if self.tail and not self.in_flight:
                self.scheduler.reserve_lookahead(plan, self.tail)
            self.in_flight.append((plan, self.execute(plan)))
        if len(self.in_flight) > (self.steps_ahead if plan.chunks and not plan.tail else 0):
            for update in self.scheduler.retire(*self.in_flight.popleft()):
                self.updates[update.request_id].append(update)

    def finish(self):
        while self.scheduler.busy:
            self.step()

    def execute(self, plan):
        sizes = [len(chunk.tokens) for chunk in plan.chunks]
        assert sum(sizes) <= self.capacity.step_tokens
        assert sizes == sorted(sizes, key=lambda size: size > 1)
        self.plans.append({chunk.request.id: len(chunk.tokens) for chunk in plan.chunks})
        self.owners |= {
            new_request.req_index: new_request.request.id for new_request in plan.new_requests
        }
        return [
            self.verify(chunk) if plan.tail else self.execute_chunk(chunk) for chunk in plan.chunks
        ]

    def verify(self, chunk):
        """Some guesses are right, and the rest leave their marks in the cache."""
        accepted, tokens = 1 + chunk.start % (self.tail + 1), []
        for node in range(self.tail + 1):
            draft_token = [tokens[-1] if node < accepted else "wrong"] if node else chunk.tokens
            result = self.execute_chunk(
                replace(
                    chunk, start=chunk.start + node, tokens=draft_token, samples=node < accepted
                )
            )
            tokens += result.tokens
        return ChunkResult(tokens)

    def execute_chunk(self, chunk):
        """A slot holds its salt and whole prefix, so that any wrong or unwritten page shows."""
        assert self.owners[chunk.req_index] == chunk.request.id
        assert RESERVED_PAGE not in chunk.pages
        size = self.capacity.page_size
        history = (chunk.request.cache_salt,)
        for position in range(chunk.start):
            stored = self.slots[chunk.pages[position // size], position % size]
            assert stored[:-1] == history
            if position > chunk.start - self.capacity.window:
                assert self.recent_slots[chunk.recent[position // size], position % size] == stored
            history = stored
        for position, token in enumerate(chunk.tokens, chunk.start):
            history += (self.last_tokens[chunk.req_index] if token == PENDING else token,)
            self.slots[chunk.pages[position // size], position % size] = history
            if self.capacity.window:
                assert chunk.recent[position // size] != RESERVED_PAGE
                self.recent_slots[chunk.recent[position // size], position % size] = history
        rows = enumerate(chunk.targets, chunk.start + 1)
        result = ChunkResult(scores=[TokenLogprobs(target, -row, 1, []) for row, target in rows])
        if chunk.samples:
            self.last_tokens[chunk.req_index] = next_token(history[1:])
            result.tokens.append(self.last_tokens[chunk.req_index])
        return result


def random_request(simulation, rng, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(range(25), k=rng.randint(0, 5))
    return simulation.add(
        prompt,
        salt=rng.choice([None, None, "salt"]),
        waits=rng.random() < 0.1,
        max_tokens=rng.choice([None, 0, 1, rng.randint(2, 40 - len(prompt))]),
        ignore_eos=rng.random() < 0.5,
        prompt_logprobs=rng.choice([None, None, 0]),
    )


@pytest.mark.parametrize("steps_ahead", [0, 1])
@pytest.mark.parametrize("seed", range(12))
def test_a_tiny_pool_with_cancellations(seed, steps_ahead):
    rng = random.Random(seed)
    capacity = Capacity(
        40, rng.choice([11, 14, 20]), 4, step_tokens=rng.choice([5, 16]), max_num_seqs=5
    )
    capacity = replace(capacity, window=[0, 3, 9][seed % 3], recent_pages=capacity.pages)
    simulation = Simulation(capacity, steps_ahead, prefix_cache=seed % 4 > 0, tail=2 * (seed > 5))
    stems = [rng.choices(range(25), k=24) for _ in range(3)]
    requests, cancelled = [], {}
    while len(requests) < 80:
        if rng.random() < 0.25:
            requests.append(random_request(simulation, rng, stems))
        if requests and rng.random() < 0.08:
            victim = rng.choice([r for r in requests if r.id in simulation.scheduler] or requests)
            simulation.scheduler.cancel(victim.id)
            cancelled.setdefault(victim.id, len(simulation.updates[victim.id]))
        simulation.step()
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
    assert load.preemptions > 0 or simulation.tail
    assert steps_ahead or (load.accept_length > 1) == (seed > 5)
    assert not capacity.window or simulation.scheduler._pool.recent.in_use == 0


def roomy(**changes):
    sizes = {"context": 400, "pages": 200, "page_size": 4, "step_tokens": 16, "max_num_seqs": 8}
    return Simulation(Capacity(**(sizes | changes)))


def test_a_long_prompt_shares_its_steps_with_running_streams():
    simulation = roomy()
    simulation.add([1], max_tokens=9, ignore_eos=True)
    simulation.step()
    simulation.add(list(range(40)), max_tokens=1)
    simulation.finish()
    assert simulation.plans[1:4] == [{0: 1, 1: 15}, {0: 1, 1: 15}, {0: 1, 1: 10}]


def test_answers_are_cached_like_prompts_but_not_across_salts():
    simulation = roomy()
    first = simulation.add([1, 2, 3], max_tokens=15, ignore_eos=True)
    simulation.finish()
    for salt, cached in ((None, 16), ("other", 0)):
        second = simulation.add([1, 2, 3, *answer_alone(first, 400), 4], salt, max_tokens=1)
        simulation.finish()
        assert simulation.updates[second.id][0].cached_tokens == cached


def test_equal_prompts_that_arrive_together_are_computed_once():
    simulation = roomy(step_tokens=200)
    for _ in range(4):
        simulation.add(list(range(41)), max_tokens=1)
    simulation.finish()
    assert simulation.plans == [{0: 41}, {1: 1, 2: 1, 3: 1}]


def test_a_twin_that_waits_for_its_prefix_holds_up_nobody():
    simulation = Simulation(Capacity(64, 64, 4, 64, 8))
    for token in (1, 1, 2, 2, 3, 3):
        simulation.add([token] * 9, max_tokens=1)
    simulation.finish()
    assert simulation.plans == [{0: 9, 2: 9, 4: 9}, {1: 1, 3: 1, 5: 1}]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = roomy(context=20, pages=7)

    def cached(token, length=9):
        request = simulation.add([token] * length, max_tokens=1)
        simulation.finish()
        return simulation.updates[request.id][0].cached_tokens

    assert [cached(1), cached(2), cached(1), cached(3)] == [0, 0, 8, 0]
    assert [cached(1), cached(2)] == [8, 4]


def test_overload_does_not_thrash():
    simulation = roomy(context=100, pages=51, max_num_seqs=12)
    for token in range(12):
        simulation.add([token] * 10, max_tokens=60, ignore_eos=True)  # four times the pool
    simulation.finish()
    computed = sum(size for plan in simulation.plans for size in plan.values())
    assert simulation.scheduler.load().preemptions < 2 * 12
    assert computed < 1.6 * 12 * 69


def test_an_abandoned_step_frees_its_requests_and_publishes_nothing():
    simulation = roomy()
    simulation.add(list(range(12)))
    simulation.scheduler.abandon(simulation.scheduler.plan())
    assert simulation.scheduler.load().pages_in_use == 0
    again = simulation.add(list(range(12)))
    simulation.finish()
    assert simulation.updates[again.id][0].cached_tokens == 0
