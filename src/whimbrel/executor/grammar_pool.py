"""Runs grammars in processes beside the engine loop, so that no other request waits for them.

Most grammars are cheap, and share a process that has little time. If one of them uses that up,
each gets a process of its own with the whole budget, and is brought back to its place there.
"""

import selectors
from collections import deque
from collections.abc import Callable
from itertools import count
from time import perf_counter
from typing import NamedTuple

import numpy as np

from whimbrel.core.errors import GenerationError, RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.core.request import Request
from whimbrel.engine.constraints import MaskLate
from whimbrel.executor.grammar_processes import ChildProcess, SupervisorProcess
from whimbrel.executor.grammar_protocol import (
    CPU_SECONDS,
    MASK_SECONDS,
    OVER_BUDGET,
    SERIAL_BYTES,
    WALL_SECONDS,
    Advance,
    Budget,
    Compile,
    FirstMask,
    Mask,
    NoProcess,
    Refused,
    Release,
    Vocabulary,
)
from whimbrel.executor.messages import Message, pack
from whimbrel.ops.tensor import Array

_SPARE_JOBS = 8  # beyond one for each running request, to compile for the next ones
_DRAFT_SECONDS = 0.002  # the wait for a mask between two draft tokens
_SHARING_REQUESTS = 16  # in one process: enough to spread its cost, and few to move if it ends
_SHARED_BUDGET = Budget(cpu_seconds=0.25, wall_seconds=1.5, mask_seconds=0.002)


class _Job:
    """A grammar, and the requests that follow it."""

    def __init__(self, serial: int, grammar: Grammar, requests: list[Request]) -> None:
        self.serial, self.grammar = serial, grammar
        self.requests = {request.id: request for request in requests}
        self.arrival, self.wall_seconds = perf_counter(), WALL_SECONDS
        self.child: ChildProcess | None = None  # while it runs
        self.is_compiled = False


class RemoteGrammar:
    """The constraint of one request, whose masks come from its grammar's process."""

    def __init__(self, pool: "GrammarPool", request_id: int, mask: bytes) -> None:
        self._pool, self._id, self.mask = pool, request_id, mask
        self.tokens: list[int] = []
        self.sent = 0  # how many of them the process has

    def allowed(self) -> Array:
        if self._id in self._pool.late:
            self._pool.receive(_DRAFT_SECONDS, {self._id})
            if self._id in self._pool.late:
                raise MaskLate
        return np.frombuffer(self.mask, np.int32)

    def accept(self, token: int) -> None:
        self.tokens.append(token)
        self._pool.advance(self._id)


class Compiled(NamedTuple):
    requests: list[tuple[Request, RemoteGrammar]]


class Failed(NamedTuple):
    request_ids: list[int]
    error: Exception


class GrammarPool:
    """The engine loop's side of `grammar_worker`, which the first grammar starts if need be.

    All of it runs on the loop's thread. `receive` appends what has happened to `events`.
    """

    def __init__(self, vocabulary: Callable[[], Vocabulary], max_num_seqs: int) -> None:
        self.events: deque[Compiled | Failed] = deque()
        self.late: set[int] = set()  # the requests whose next mask has not come
        self.jobs: dict[int, _Job] = {}  # by request id
        self._vocabulary, self._most = vocabulary, max_num_seqs + _SPARE_JOBS
        self._constraints: dict[int, RemoteGrammar] = {}
        self._queued: dict[int, _Job] = {}  # by serial, in order
        self._running: dict[int, _Job] = {}  # by serial
        self._children: dict[ChildProcess, None] = {}  # in order
        self._writing: set[ChildProcess] = set()
        self._selector, self._serials = selectors.DefaultSelector(), count()
        self._supervisor: SupervisorProcess | None = None

    def start(self) -> None:
        """Have the vocabulary indexed, unless that has begun."""
        if not self._supervisor:
            self._supervisor = SupervisorProcess(pack(self._vocabulary()))
            self._selector.register(self._supervisor.socket, selectors.EVENT_READ)

    def submit(self, grammar: Grammar, requests: list[Request]) -> None:
        job = _Job(next(self._serials), grammar, requests)
        if self._supervisor and self._supervisor.has_ended and not self.jobs:
            self._drop_supervisor()
        self.start()
        self._queued[job.serial] = job
        self.jobs |= dict.fromkeys(job.requests, job)

    def advance(self, request_id: int) -> None:
        """Ask for the mask after all of a request's tokens."""
        self.late.add(request_id)
        constraint = self._constraints[request_id]
        if child := self.jobs[request_id].child:  # or it has failed, as the loop is about to hear
            self._send(child, Advance(request_id, constraint.tokens[constraint.sent :]))
            constraint.sent = len(constraint.tokens)

    def release(self, request_id: int) -> None:
        """Forget a request, if it has a grammar. A process ends with its last one."""
        if (job := self.jobs.pop(request_id, None)) is None:
            return
        del job.requests[request_id]
        self.late.discard(request_id)
        self._constraints.pop(request_id, None)
        if job.child:
            self._leave(job.child, request_id)
        if not job.requests:
            self._stop(job)

    def receive(self, seconds: float, awaited: set[int] | None = None) -> None:
        """Take in what has come. Wait up to `seconds` for the `awaited` masks, or for anything."""
        deadline = perf_counter() + seconds
        self._start_queued()
        self._writing = {child for child in self._writing if not child.flush()}
        while True:
            is_done = awaited is not None and self.late.isdisjoint(awaited)
            for key, _ in self._selector.select(0 if is_done else deadline - perf_counter()):
                if key.data is None:
                    self._read_supervisor()
                elif key.data in self._children:
                    self._read(key.data)
            if not awaited or self.late.isdisjoint(awaited) or perf_counter() > deadline:
                return

    def close(self) -> None:
        for child in list(self._children):
            self._end(child)
        if self._supervisor:
            self._supervisor.close()
        self._selector.close()

    def _start_queued(self) -> None:
        is_ready = self._supervisor and self._supervisor.is_ready
        while is_ready and self._queued and len(self._running) < self._most:
            job = self._queued.pop(next(iter(self._queued)))
            self._run(job, is_shared=len(job.requests) <= _SHARING_REQUESTS)

    def _run(self, job: _Job, *, is_shared: bool) -> None:
        """Give a job to a process, for the first time or after its last one has ended."""
        job.child = None
        try:
            if is_shared:
                child = self._shared_child(len(job.requests))
            else:
                child = self._new_child(Budget(CPU_SECONDS, job.wall_seconds, MASK_SECONDS))
        except OSError as error:
            self._fail(job, GenerationError(f"no process for a grammar: {error.strerror}"))
            return
        job.child, self._running[job.serial] = child, job
        child.request_ids.update(job.requests)
        self._send(child, Compile(job.serial, job.grammar, list(job.requests)))
        for request_id in job.requests if job.is_compiled else ():
            self._constraints[request_id].sent = 0
            if request_id in self.late:
                self.advance(request_id)

    def _shared_child(self, requests: int) -> ChildProcess:
        most = _SHARING_REQUESTS - requests
        for child in self._children:
            if child.budget is _SHARED_BUDGET and len(child.request_ids) <= most:
                return child
        return self._new_child(_SHARED_BUDGET)

    def _new_child(self, budget: Budget) -> ChildProcess:
        assert self._supervisor
        serial = next(self._serials).to_bytes(SERIAL_BYTES)
        child = ChildProcess(serial, self._supervisor.start_child(serial), budget)
        self._selector.register(child.socket, selectors.EVENT_READ, child)
        self._children[child] = None
        return child

    def _send(self, child: ChildProcess, message: Message) -> None:
        child.queue(message)
        self._writing.add(child)

    def _read(self, child: ChildProcess) -> None:
        if (replies := child.read()) is None:
            self._replace(child)
            return
        for reply in replies:
            match reply:
                case Mask(id, allowed) if constraint := self._constraints.get(id):
                    constraint.mask = allowed
                    self.late.discard(id)
                case FirstMask(serial, allowed) if job := self._running.get(serial):
                    if not job.is_compiled:
                        job.is_compiled = True
                        new = {id: RemoteGrammar(self, id, allowed) for id in job.requests}
                        self._constraints |= new
                        self.events.append(Compiled([(job.requests[id], new[id]) for id in new]))
                case Refused(serial, reason, field) if job := self._running.get(serial):
                    self._fail(job, RequestError(reason, field))
                case NoProcess(reason):
                    for job in self._jobs_of(child):
                        self._fail(job, GenerationError(f"no process for a grammar: {reason}"))

    def _replace(self, child: ChildProcess) -> None:
        """Deal with the jobs of a process that has passed its budget."""
        self._end(child)
        for job in self._jobs_of(child):
            if child.budget is _SHARED_BUDGET:
                self._run(job, is_shared=False)
            else:
                job.child, field = None, job.grammar.field
                self._fail(job, RequestError(f"{field} cannot be enforced: {OVER_BUDGET}", field))

    def _jobs_of(self, child: ChildProcess) -> list[_Job]:
        return [job for job in self._running.values() if job.child is child]

    def _read_supervisor(self) -> None:
        """It says when it is ready. If it has ended, the next grammar starts another."""
        assert self._supervisor
        if not self._supervisor.read_ready():
            self._drop_supervisor()
        for job in self._queued.values():  # their wait counts, though it may not refuse them alone
            job.wall_seconds = max(job.arrival + WALL_SECONDS - perf_counter(), CPU_SECONDS)

    def _drop_supervisor(self) -> None:
        assert self._supervisor
        for job in [*self._queued.values(), *self._running.values()]:
            self._fail(job, GenerationError("the process that runs grammars has ended"))
        self._selector.unregister(self._supervisor.socket)
        self._supervisor.close()
        self._supervisor = None

    def _fail(self, job: _Job, error: Exception) -> None:
        self._stop(job)
        self.events.append(Failed(list(job.requests), error))

    def _stop(self, job: _Job) -> None:
        self._queued.pop(job.serial, None)
        self._running.pop(job.serial, None)
        if child := job.child:
            job.child = None
            for request_id in job.requests:
                self._leave(child, request_id)

    def _leave(self, child: ChildProcess, request_id: int) -> None:
        child.request_ids.remove(request_id)
        if child.request_ids:
            self._send(child, Release(request_id))
        else:
            self._end(child)

    def _end(self, child: ChildProcess) -> None:
        assert self._supervisor
        del self._children[child]
        self._writing.discard(child)
        self._selector.unregister(child.socket)
        child.socket.close()
        self._supervisor.end_child(child.serial)
