"""The engine loop: take commands, run a step, report its outputs."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from whimbrel.core.changes import Change, Update
from whimbrel.core.errors import EngineStopped, RequestError, StepFailed
from whimbrel.core.request import EngineOutput, Request
from whimbrel.executor.grammar_pool import Compiled, Failed, GrammarPool, RemoteGrammar
from whimbrel.executor.grammar_protocol import Vocabulary
from whimbrel.executor.messages import (
    Accepted,
    Add,
    Cancel,
    Changed,
    Event,
    MakeChange,
    Report,
    ShareAdapter,
)
from whimbrel.executor.pacing import PrefillPacer
from whimbrel.executor.starting import AnyEngine

logger = logging.getLogger("whimbrel.engine")

_ADD_SECONDS = 0.05  # between two steps, for checking and hashing new prompts
_MASK_SHARE = 0.25  # of a step's time, that the next one may wait for its masks
_POLL_SECONDS = 0.002  # between looks at the inbox, while only grammars have work


class EngineLoop:
    """Steps an engine for as long as it has requests, and otherwise sleeps on `inbox`.

    Any thread may put into `inbox`: a `Command`, a function to call between two steps, or `None` to
    end the loop. `emit` is called on the loop's thread. Only rank 0 has a loop, so whatever goes by
    a clock is decided here.
    """

    def __init__(
        self,
        engine: AnyEngine,
        vocabulary: Callable[[], Vocabulary],
        inbox: SimpleQueue[Any],
        emit: Callable[[Event], None],
    ) -> None:
        self._engine, self._inbox, self._emit = engine, inbox, emit
        self.grammars = GrammarPool(vocabulary, engine.capacity.max_num_seqs)
        self._arrived: dict[int, tuple[Request, RemoteGrammar | None]] = {}  # not yet in the engine
        self._turns: deque[tuple[int, Iterator[int]]] = deque()  # their jobs, each with its ids
        self._held: set[int] = set()  # requests that sit out steps, since their masks are late
        self._pacer = PrefillPacer(engine.capacity.step_tokens)
        self._changes: deque[Change] = deque()  # that wait for the engine to be idle
        self._status, self._is_updating = engine.status, False
        self._step_seconds = 0.0
        self._outputs: list[EngineOutput] = []  # for the next report

    def run(self) -> None:
        """Loop until `None` arrives and the prefix cache is saved, or raise if the engine is lost.

        A fault of one request or one step only becomes an output with an error.
        """
        engine, reported = self._engine, self._engine.load()
        engine.limit_prefill(self._pacer.tokens)
        while self._take_commands():
            if self.grammars.jobs:
                self._follow_grammars()
            if self._turns:
                self._add_arrived()
            if engine.busy:
                self._step()
            if (stats := engine.load()) != reported or self._outputs:
                outputs, self._outputs, reported = self._outputs, [], stats
                self._emit(Report(outputs, stats))
            while self._changes and not engine.busy:
                self._change(self._changes.popleft())
        engine.save(closing=True)

    def close(self) -> None:
        self.grammars.close()

    def _take_commands(self) -> bool:
        """Handle every queued command, waiting for one if idle. False ends the loop."""
        has_work = self._engine.busy or self._turns or self.grammars.jobs
        must_wait = self._is_updating or not has_work
        while must_wait and self._inbox.empty() and self._engine.save():
            pass
        while must_wait or not self._inbox.empty():
            must_wait = False
            match command := self._inbox.get():
                case None:
                    return False
                case Add(requests, None):
                    self._arrive([(request, None) for request in requests])
                case Add(requests, grammar) if grammar:
                    try:
                        self.grammars.submit(grammar, requests)
                    except Exception as error:
                        self._fail([request.id for request in requests], error)
                case Cancel(request_ids):
                    for request_id in request_ids:
                        self._cancel(request_id)
                case ShareAdapter(digest, weights):
                    self._engine.share_adapter(digest, weights)
                case MakeChange(change):
                    while self._turns and self._admits:
                        self._add_arrived()
                    self._changes.append(change)
                case _:
                    self._add_arrived()
                    command()
        return True

    @property
    def _admits(self) -> bool:
        """Whether a request that starts now would end with the same weights."""
        return not (self._changes or self._is_updating)

    def _change(self, change: Change) -> None:
        self._status = status = self._engine.change(change)
        self._is_updating = isinstance(change, Update) and change.has_more and not status.error
        self._emit(Changed(status))

    def _add(self, request: Request, grammar: RemoteGrammar | None, job: int) -> None:
        if self._status.refusal:
            raise EngineStopped(self._status.refusal)
        if salt := self._status.salt:
            request = replace(request, cache_salt=salt + (request.cache_salt or ""))
        self._engine.add(request, grammar, job)

    def _arrive(self, job: Sequence[tuple[Request, RemoteGrammar | None]]) -> None:
        by_id = {entry[0].id: entry for entry in job}
        self._arrived |= by_id
        self._turns.append((job[0][0].id, iter(list(by_id))))

    def _add_arrived(self) -> None:
        """Add requests to the engine. A job that takes long goes on after a step and the others."""
        deadline = perf_counter() + _ADD_SECONDS
        while self._turns and self._admits:
            job, request_ids = self._turns[0]
            for request_id in filter(self._arrived.__contains__, request_ids):
                try:
                    self._add(*self._arrived.pop(request_id), job)
                except Exception as error:
                    self._fail([request_id], error)
                if perf_counter() > deadline:
                    self._turns.rotate(-1)
                    return
            self._turns.popleft()

    def _follow_grammars(self) -> None:
        """Take in compiled grammars and masks, and hold the requests whose masks are late."""
        grammars, engine = self.grammars, self._engine
        if due := grammars.late - self._held:
            grammars.receive(self._step_seconds * _MASK_SHARE, due)
        else:
            stats = engine.load()
            is_idle = stats.running <= len(self._held) and (self._held or not stats.waiting)
            grammars.receive(_POLL_SECONDS if is_idle else 0)
        while grammars.events:
            match grammars.events.popleft():
                case Compiled(requests):
                    if requests[0][0].id in grammars.jobs:  # or it was cancelled meanwhile
                        self._emit(Accepted(requests[0][0].id))
                        self._arrive(requests)
                case Failed(request_ids, error):
                    self._fail(request_ids, error)
        for request_id in self._held ^ grammars.late:
            engine.hold(request_id, request_id in grammars.late)
        self._held = set(grammars.late)

    def _step(self) -> None:
        engine, started = self._engine, perf_counter()
        try:
            outputs = engine.step()
        except StepFailed as error:
            self._fail(error.request_ids, error)
            return
        self._step_seconds = perf_counter() - started
        if engine.prefill_tokens:
            self._pacer.note(engine.prefill_tokens, self._step_seconds)
            engine.limit_prefill(self._pacer.tokens)
        for output in outputs if self.grammars.jobs else ():
            if output.finish_reason:
                self.grammars.release(output.request_id)
        self._outputs += outputs

    def _fail(self, request_ids: list[int], error: Exception) -> None:
        if not isinstance(error, RequestError | EngineStopped):
            logger.error("a fault ended %d requests", len(request_ids), exc_info=error)
        for request_id in request_ids:
            self._cancel(request_id)
            self._outputs.append(EngineOutput.failure(request_id, error))

    def _cancel(self, request_id: int) -> None:
        self._engine.cancel(request_id)
        self.grammars.release(request_id)
        self._arrived.pop(request_id, None)
        self._held.discard(request_id)
