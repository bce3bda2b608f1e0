"""The scheduler on a simulated device, whose caches hold token ids in place of keys and states."""

import random
from collections import defaultdict, deque

from whimbrel.core.cache import RESERVED_PAGE, GroupCapacity
from whimbrel.core.request import Request, TokenLogprobs
from whimbrel.core.sampling import SamplingParams
from whimbrel.core.settings import Capacity
from whimbrel.core.step import PENDING, StepResult
from whimbrel.scheduler import Scheduler

END = 0
PAGE = 4


def next_token(history):
    return random.Random(hash(tuple(history))).randrange(25)


def answer_alone(request, context):
    tokens, wanted = list(request.prompt), request.params.max_tokens
    while len(tokens) < (context if wanted is None else len(request.prompt) + wanted):
        tokens.append(next_token(tokens))
        if tokens[-1] == END and not request.params.ignore_eos:
            break
    return tokens[len(request.prompt) :]


def sizes(*groups, context=400, pages=200, step_tokens=16, max_num_seqs=8):
    """A capacity with a full group of `pages`, and these other `groups`."""
    return Capacity(
        context, PAGE, step_tokens, max_num_seqs, (GroupCapacity("full", pages), *groups)
    )


class Device:
    """Each entry holds its request's salt and whole prefix, so any wrong or unwritten page shows.

    It learns page tables only from the updates in plans.
    """

    def __init__(self, capacity, prefix_cache):
        self.capacity, self.groups = capacity, {group.kind: group for group in capacity.groups}
        self.tables, self.memory = defaultdict(dict), defaultdict(dict)  # by kind
        self.last_tokens, self.owners, self.encoded = {}, {}, 0
        self.takes_snapshots, self.accepted = prefix_cache and "state" in self.groups, {}

    def run(self, plan):
        self.owners |= {new.req_index: new.request.id for new in plan.new_requests}
        for kind, group in plan.groups.items():
            for req_index, first, pages in group.table_updates:
                assert first + len(pages) <= self.capacity.table_width(self.groups[kind])
                assert all(page < self.groups[kind].pages for page in pages)
                self.tables[kind] |= {(req_index, i): page for i, page in enumerate(pages, first)}
            group.table_updates.clear()
            for req_index, encoder_input in group.to_encode:
                self.encoded += 1
                for position in range(self.groups[kind].length):
                    self.memory[kind][self.slot(kind, req_index, position)] = encoder_input
            for source, target in group.page_copies:
                self.memory[kind][target, 0] = self.memory[kind].get((source, 0))
            group.page_copies.clear()

        chunks, result, tokens = plan.chunks, StepResult([]), iter(plan.chunks.tokens)
        for i, request in enumerate(plan.requests):
            place = request, chunks.req_indices[i], chunks.starts[i]
            own = [next(tokens) for _ in range(chunks.lengths[i])]
            if plan.tail:
                result.tokens.append(self.verify(*place, own, plan))
            else:
                result.tokens.append(self.forward(*place, own, chunks.samples[i]))
        for i, targets in chunks.targets.items():
            rows = enumerate(targets, chunks.starts[i] + 1)
            result.scores[i] = [TokenLogprobs(target, -row, 1, []) for row, target in rows]
        assert not list(tokens)
        return result

    def slot(self, kind, req_index, position):
        page = self.tables[kind][req_index, position // PAGE]
        assert page != RESERVED_PAGE
        return page, position % PAGE

    def verify(self, request, req_index, start, root, plan):
        """Accepts some draft tokens. The others leave their marks, but not in the state."""
        tail, tokens = plan.tail, []
        start += self.accepted[req_index] - 1 if plan.slack else 0
        accepted = 1 + random.Random(start).randrange(tail + 1)
        if self.takes_snapshots:
            accepted = min(accepted, PAGE - start % PAGE)
        self.accepted[req_index] = accepted
        for node in range(tail + 1):
            token = [tokens[-1] if node < accepted else "wrong"] if node else root
            kept = node < accepted
            tokens += self.forward(request, req_index, start + node, token, kept, kept)
        return tokens

    def forward(self, request, req_index, start, tokens, samples, updates_state=True):
        assert self.owners[req_index] == request.id

        def read(kind, position):
            return self.memory[kind][self.slot(kind, req_index, position)]

        def write(kind, position):
            if kind in self.groups:
                self.memory[kind][self.slot(kind, req_index, position)] = history

        def length(kind):
            return self.groups[kind].length if kind in self.groups else 0

        history = ((request.cache_salt, request.encoder_input),)
        for position in range(start):
            assert read("full", position)[:-1] == history
            history = read("full", position)
            if position > start - length("window"):
                assert read("window", position) == history
        assert all(read("encoder", i) == request.encoder_input for i in range(length("encoder")))
        if "state" in self.groups and start and updates_state:
            assert read("state", 0) == history
        for position, token in enumerate(tokens, start):
            history += (self.last_tokens[req_index] if token == PENDING else token,)
            write("full", position)
            write("window", position)
        if updates_state:
            write("state", 0)
        if not samples:
            return []
        self.last_tokens[req_index] = next_token(history[1:])
        return [self.last_tokens[req_index]]


class Simulation:
    """Steps a scheduler as the engine does, and keeps its outputs and the sizes of its chunks."""

    def __init__(self, capacity, steps_ahead=0, prefix_cache=True, tail=0):
        self.capacity, self.steps_ahead, self.tail = capacity, steps_ahead, tail
        self.scheduler = Scheduler(capacity, frozenset([END]), prefix_cache=prefix_cache)
        self.device = Device(capacity, prefix_cache)
        self.in_flight, self.updates, self.plans = deque(), {}, []
        self.blamed = []

    def add(self, prompt, salt=None, waits=False, encoder_input=None, borders=(), job=0, **params):
        params = SamplingParams(**params)
        request = Request(len(self.updates), prompt, params, salt, encoder_input, borders=borders)
        self.updates[request.id] = []
        self.scheduler.add(request, job, waits_for_host=waits)
        return request

    def step(self, fails=False):
        """Returns the plan. One that `fails` never reaches the device."""
        plan = self.scheduler.plan(self.tail)
        assert plan.chunks or self.in_flight or not self.scheduler.busy, "stuck"
        if fails:
            self.blamed += self.scheduler.abandon(plan, [each for each, _ in self.in_flight])
            self.in_flight.clear()
            return plan
        if plan.chunks:
            lengths = plan.chunks.lengths
            assert sum(lengths) + plan.tail * len(lengths) <= self.capacity.step_tokens
            assert lengths == sorted(lengths, key=lambda length: length > 1)
            self.plans.append({r.id: n for r, n in zip(plan.requests, lengths, strict=True)})
            self.in_flight.append((plan, self.device.run(plan)))
        if len(self.in_flight) > (self.steps_ahead if plan.chunks else 0):
            for update in self.scheduler.retire(*self.in_flight.popleft()):
                self.updates[update.request_id].append(update)
        return plan

    def finish(self):
        """Runs all requests to their end, and checks that no group has leaked a page."""
        while self.scheduler.busy:
            self.step()
        for group in self.scheduler.groups:
            assert (group.pool.in_use, group.pool.available) == (0, group.pool.total)

    def cached_tokens(self, prompt, **options):
        """Runs one more request, and returns the length of its hit."""
        request = self.add(prompt, max_tokens=1, **options)
        self.finish()
        return self.updates[request.id][0].cached_tokens
