"""The engine loop: take commands, run a step, report its outputs."""

import logging
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from whimbrel.core.errors import RequestError, StepFailed
from whimbrel.core.request import EngineOutput, Request
from whimbrel.executor.grammar_pool import Compiled, GrammarPool
from whimbrel.executor.messages import Accepted, Add, Cancel, Event, Report
from whimbrel.executor.starting import AnyEngine

if TYPE_CHECKING:
    from whimbrel.engine.grammars import CompiledGrammar, GrammarCompiler

logger = logging.getLogger("whimbrel.engine")


class EngineLoop:
    """Steps an engine for as long as it has requests, and otherwise sleeps on `inbox`.

    Any thread may put into `inbox`: `Add`, `Cancel`, a function to call between two steps, or
    `None` to end the loop. `emit` is called on the loop's thread.
    """

    def __init__(
        self,
        engine: AnyEngine,
        make_compiler: "Callable[[], GrammarCompiler]",
        inbox: SimpleQueue[Any],
        emit: Callable[[Event], None],
    ) -> None:
        self._engine, self._inbox, self._emit = engine, inbox, emit
        self._grammars = GrammarPool(make_compiler, inbox.put)
        self._constraints: dict[int, CompiledGrammar] = {}
        self._outputs: list[EngineOutput] = []  # for the next report

    def run(self) -> None:
        """Loop until `None` arrives, or raise if the engine is lost.

        A fault of one request or one step only becomes an output with an error.
        """
        engine, reported = self._engine, self._engine.load()
        while self._take_commands():
            if engine.busy:
                self._step()
            if (stats := engine.load()) != reported or self._outputs:
                outputs, self._outputs, reported = self._outputs, [], stats
                self._emit(Report(outputs, stats))

    def close(self) -> None:
        self._grammars.close()

    def _take_commands(self) -> bool:
        """Handle every queued command, waiting for one if idle. False ends the loop."""
        must_wait = not self._engine.busy
        while must_wait or not self._inbox.empty():
            must_wait = False
            match command := self._inbox.get():
                case None:
                    return False
                case Add(requests, None):
                    for request in requests:
                        self._add(request)
                case Add():
                    self._compile(command)
                case Compiled():
                    self._add_compiled(command)
                case Cancel(request_ids):
                    for request_id in request_ids:
                        self._cancel(request_id)
                case function:
                    function()
        return True

    def _add(self, request: Request, constraint: "CompiledGrammar | None" = None) -> None:
        if constraint:
            self._constraints[request.id] = constraint
        try:
            self._engine.add(request, constraint)
        except Exception as error:
            self._fail([request.id], error)

    def _compile(self, add: Add) -> None:
        try:
            self._grammars.submit(add)
        except RuntimeError as error:  # no thread could be started
            self._fail([request.id for request in add.requests], error)

    def _add_compiled(self, compiled: Compiled) -> None:
        requests, result = compiled
        if not self._grammars.claim(requests):
            return
        if isinstance(result, Exception):
            self._fail([request.id for request in requests], result)
            return
        self._emit(Accepted(requests[0].id))
        for request, constraint in zip(requests, result, strict=True):
            self._add(request, constraint)

    def _step(self) -> None:
        try:
            outputs = self._engine.step()
        except StepFailed as error:
            self._fail(error.request_ids, error)
            return
        self._outputs += map(self._checked, outputs) if self._constraints else outputs

    def _checked(self, output: EngineOutput) -> EngineOutput:
        """Return `output`, or a failure if it ends a request whose grammar gave up."""
        constraint = output.finish_reason and self._constraints.pop(output.request_id, None)
        if constraint and not output.error:
            try:
                constraint.check()
            except RequestError as error:
                return EngineOutput.failure(output.request_id, error)
        return output

    def _fail(self, request_ids: list[int], error: Exception) -> None:
        if not isinstance(error, RequestError):
            logger.error("%d requests failed", len(request_ids), exc_info=error)
        for request_id in request_ids:
            self._cancel(request_id)
            self._outputs.append(EngineOutput.failure(request_id, error))

    def _cancel(self, request_id: int) -> None:
        self._engine.cancel(request_id)
        self._grammars.cancel(request_id)
        self._constraints.pop(request_id, None)
