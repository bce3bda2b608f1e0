"""The front end's side of the engine loop, wherever that loop runs."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.changes import Change, Status
from whimbrel.core.errors import EngineStopped
from whimbrel.core.grammar import Grammar
from whimbrel.core.request import EngineOutput, Limits, Request, SchedulerStats
from whimbrel.core.settings import Capacity, EngineSettings
from whimbrel.executor.messages import (
    Accepted,
    Add,
    Cancel,
    Changed,
    Event,
    MakeChange,
    Ready,
    Report,
    ShareAdapter,
)
from whimbrel.frontend.handle import Handle
from whimbrel.frontend.job import Job
from whimbrel.frontend.processor import InputProcessor
from whimbrel.frontend.request_state import RequestState


class EngineClient(ABC):
    """Sends jobs to an engine loop, and feeds its outputs into their `RequestState`s.

    No queue lies between the two. A reader that falls behind finds more text when it next looks,
    and holds nobody up.
    """

    limits: Limits  # these three are known after `start`
    capacity: Capacity
    stats: SchedulerStats

    def __init__(self, model: str, settings: EngineSettings) -> None:
        self.model, self.settings = model, settings
        self.stopped: str | None = None  # why no more requests are taken
        self.status = Status()
        self.is_updating = False  # from an iterator, whose end requests wait for
        self._changes: deque[Future[Status]] = deque()
        self.generated_tokens = 0
        # Called with the seconds between two outputs of one request.
        self.on_token_gap: Callable[[float], None] | None = None
        self._open: dict[int, tuple[RequestState, Handle]] = {}

    def launch(self) -> None:  # noqa: B027 (a thread would only compete with the caller)
        """Begin any loading that can run while the front end reads the tokenizer."""

    @abstractmethod
    def start(self, checkpoint: Checkpoint, processor: InputProcessor) -> None:
        """Return once the engine takes requests, or raise why it cannot."""

    @abstractmethod
    def close(self) -> None:
        """Stop, and free the engine. Calling it again does nothing."""

    @abstractmethod
    def _send(self, command: Add | Cancel | ShareAdapter | MakeChange) -> None: ...

    @property
    def open_requests(self) -> int:
        return len(self._open)

    @property
    def open_adapters(self) -> set[bytes | None]:
        """The digests of the adapters of open requests."""
        return {state.request.adapter_digest for state, _ in self._open.copy().values()}

    def share(self, adapter: ShareAdapter) -> None:
        self._send(adapter)

    def change(self, change: Change) -> Future[Status]:
        """Start a change to the engine. Only one thread at a time may call this."""
        outcome = Future[Status]()
        outcome.set_running_or_notify_cancel()  # it is made even if its caller leaves
        self._changes.append(outcome)  # before the check, as in `submit`
        self.check()
        self._send(MakeChange(change))
        return outcome

    def check(self) -> None:
        if self.stopped:
            raise EngineStopped(self.stopped)

    def submit(self, job: Job) -> Handle:
        by_grammar = defaultdict[Grammar | None, list[Request]](list)  # each compiles only once
        for choice in job.choices:
            by_grammar[choice.prompt.grammar].append(choice.state.request)
        handle = Handle(job, self.cancel, len(by_grammar.keys() - {None}))
        try:
            # Before the check, so that `stop` on another thread cannot miss them.
            self._open |= {each.state.request.id: (each.state, handle) for each in job.choices}
            self.check()
            if self.status.refusal and not (self._changes or self.is_updating):
                raise EngineStopped(self.status.refusal)
            for grammar, requests in by_grammar.items():
                self._send(Add(requests, grammar))
        except BaseException:
            handle.cancel()
            raise
        return handle

    def stop(self, reason: str) -> None:
        """Fail every open job, and every later one, with `EngineStopped`."""
        self.stopped = self.stopped or reason
        for handle in {handle for _, handle in self._open.copy().values()}:
            handle.cancel(EngineStopped(self.stopped))
        with suppress(IndexError):
            while True:
                self._changes.popleft().set_exception(EngineStopped(self.stopped))

    def cancel(self, job: Job) -> None:
        """Drop what is left of a job, if it was submitted. Its handle is not told."""
        # This takes no lock: the garbage collector may close a stream on any thread, at any time.
        request_ids = [choice.state.request.id for choice in job.choices]
        self._cancel([id for id in request_ids if id in self._open])

    def _cancel(self, request_ids: list[int]) -> None:
        if request_ids and not self.stopped:
            self._send(Cancel(request_ids))
        for request_id in request_ids:
            self._open.pop(request_id, None)

    def _receive(self, event: Event) -> None:
        match event:
            case Report(outputs, stats):
                self.stats = stats
                for output in outputs:
                    if entry := self._open.get(output.request_id):  # or it was cancelled
                        self.generated_tokens += len(output.tokens)
                        entry[1].update(partial(self._deliver, output))
            case Accepted(request_id) if entry := self._open.get(request_id):
                entry[1].on_accepted()
            case Changed(status):
                self.status = status
                with suppress(IndexError):  # `stop` has answered it
                    self._changes.popleft().set_result(status)
            case Ready():
                self.limits, self.capacity, self.stats = event.limits, event.capacity, event.stats

    def _deliver(self, output: EngineOutput) -> None:
        if (entry := self._open.get(output.request_id)) is None:
            return  # cancelled while this was on its way
        state, handle = entry
        if output.error:
            handle.cancel(output.exception())
            return
        if self.on_token_gap and state.last_token_time:
            self.on_token_gap(time.perf_counter() - state.last_token_time)
        try:
            is_finished = state.feed(output)
        except Exception as error:  # a fault in one request's text must not end the loop
            handle.cancel(error)
            return
        if output.finish_reason:
            self._open.pop(output.request_id, None)
        elif is_finished:  # by a stop string, which the engine does not know of
            self._cancel([output.request_id])
        handle.on_output(is_finished)
