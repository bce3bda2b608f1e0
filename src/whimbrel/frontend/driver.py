"""Steps an engine in the caller's own thread, until the caller's answers are ready."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from whimbrel.core.errors import GenerationError
from whimbrel.engine.constraints import Constraint
from whimbrel.executor.starting import AnyEngine
from whimbrel.frontend.request_state import RequestState


@dataclass
class _Submission:
    """One caller's requests, which the thread that steps sees to."""

    answers: Sequence[RequestState]
    constraints: Mapping[RequestState, Constraint]
    admitted: bool = False
    error: Exception | None = None  # why the engine refused or failed one of them


class Driver:
    """Several threads or half-read streams may share one. Whoever steps feeds them all."""

    def __init__(self, engine: AnyEngine) -> None:
        self.engine = engine
        self._open: dict[int, tuple[RequestState, _Submission]] = {}
        # Any thread may post to these two, and the one that steps sees to them.
        self._wanted: deque[_Submission] = deque()
        self._unwanted: deque[int] = deque()
        self._stepping = threading.Lock()
        self._news = threading.Condition()  # held while an answer is fed or looked at

    @contextmanager
    def running(
        self,
        answers: Sequence[RequestState],
        constraints: Mapping[RequestState, Constraint] | None = None,
    ) -> Iterator[None]:
        """The requests of `answers` are in the engine within this block, and never after it.

        An error comes to this caller, whichever thread is stepping: a refusal as the block begins,
        and a later failure, which ends all of `answers`, as the block ends.
        """
        submission = _Submission(answers, constraints or {})
        try:
            self._wanted.append(submission)
            self.step_until(lambda: submission.admitted)
            if submission.error:
                raise submission.error
            yield
            if submission.error:
                raise submission.error
        finally:
            # The garbage collector may close a stream in the middle of a step, so this cannot
            # wait for the lock. If it is taken, the next step does the cancelling.
            self._unwanted += [answer.request.id for answer in answers if not answer.finish_reason]
            self._take_turn(lambda _: self._catch_up())

    def step_until(self, ready: Callable[[], object]) -> None:
        def step(interrupts: list[object]) -> None:
            while not (interrupts or ready()):
                if self._wanted or self._unwanted:
                    self._catch_up()
                else:
                    self._step()

        while True:
            with self._news:
                self._news.wait_for(lambda: ready() or not self._stepping.locked())
                if ready():
                    return
            self._take_turn(step)

    def read(self, answer: RequestState) -> str:
        with self._news:
            return answer.read()

    def _step(self) -> None:
        if not self.engine.busy:
            raise RuntimeError("the request was lost in a step that failed")
        updates = self.engine.step()
        with self._news:
            for update in updates:
                if update.request_id not in self._open:
                    continue  # another of its caller's requests has just failed
                answer, submission = self._open[update.request_id]
                if update.error:
                    self._fail(submission, GenerationError(update.error))
                elif answer.feed(update):
                    del self._open[update.request_id]
                    self.engine.cancel(update.request_id)
            self._news.notify_all()

    def _fail(self, submission: _Submission, error: Exception) -> None:
        submission.error = error
        for answer in submission.answers:
            if self._open.pop(answer.request.id, None):
                self.engine.cancel(answer.request.id)
                answer.finished_time = time.perf_counter()  # which its caller is waiting for

    def _catch_up(self) -> None:
        # Taken first, so that each of these is in the engine or among the wanted by now.
        unwanted = {self._unwanted.popleft() for _ in range(len(self._unwanted))}
        for request_id in unwanted:
            self._open.pop(request_id, None)
            self.engine.cancel(request_id)
        while self._wanted:
            self._admit(self._wanted.popleft(), unwanted)
        while self.engine.busy and not self._open:  # a step in flight still holds their pages
            self.engine.step()

    def _admit(self, submission: _Submission, unwanted: set[int]) -> None:
        try:
            for answer in submission.answers:
                if answer.request.id not in unwanted:
                    self.engine.add(answer.request, submission.constraints.get(answer))
                    self._open[answer.request.id] = answer, submission
        except Exception as error:
            submission.error = error
        finally:
            with self._news:
                submission.admitted = True
                self._news.notify_all()

    def _take_turn(self, work: Callable[[list[object]], None]) -> None:
        """Do `work`, unless another thread is stepping."""
        with _ctrl_c_put_off() as interrupts:
            if self._stepping.acquire(blocking=False):
                try:
                    work(interrupts)
                finally:
                    with self._news:
                        self._stepping.release()
                        self._news.notify_all()


@contextmanager
def _ctrl_c_put_off() -> Iterator[list[object]]:
    """It could leave the scheduler half updated. The list shows whether one is waiting."""
    interrupts: list[object] = []
    handler = signal.getsignal(signal.SIGINT)
    defers = callable(handler) and threading.current_thread() is threading.main_thread()
    if defers:
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        if defers:
            signal.signal(signal.SIGINT, handler)
    if interrupts:
        signal.raise_signal(signal.SIGINT)
