"""The queue of waiting sequences, which jobs share equally however many prompts they have."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from whimbrel.scheduler.sequence import Sequence

_SMALL_SHARE = 1 / 16  # of the running sequences; a job with no more is never made to give way
_ORDER = attrgetter("priority", "running", "turn")


@dataclass(eq=False, slots=True)
class _Job:
    priority: int
    turn: int  # when it came, or last had a sequence started
    running: int = 0
    size: int = 0  # its sequences that have not ended
    waiting: deque[Sequence] = field(default_factory=deque)


class WaitingQueue:
    """Orders jobs by priority, then by the fewest running sequences, and then by turns.

    A job is the sequences of one caller, such as the prompts and choices of one HTTP request.
    They keep their own order.
    """

    def __init__(self) -> None:
        self.length = 0
        self._jobs: dict[tuple[int, int], _Job] = {}
        self._order: list[_Job] = []  # those with waiting sequences
        self._several: dict[_Job, None] = {}  # those with several running; ordered, for all ranks
        self._clock = count(1)

    @property
    def is_shared(self) -> bool:
        """Whether the waiting and running sequences belong to more than one job."""
        return len(self._jobs) > 1

    def add(self, sequence: Sequence) -> None:
        job = self._jobs.setdefault(_key(sequence), _Job(_key(sequence)[0], next(self._clock)))
        job.size += 1
        self._list(job)
        job.waiting.append(sequence)
        self.length += 1

    def pop(self) -> Sequence:
        """Take out the next sequence, for `start` or `put_back`."""
        waiting = self._order[0].waiting
        if len(waiting) == 1:
            del self._order[0]
        self.length -= 1
        return waiting.popleft()

    def put_back(self, sequence: Sequence) -> None:
        job = self._jobs[_key(sequence)]
        self._list(job)
        job.waiting.appendleft(sequence)
        self.length += 1

    def start(self, sequence: Sequence) -> None:
        job = self._jobs[_key(sequence)]
        self._move(job, job.running + 1, next(self._clock))

    def requeue(self, sequence: Sequence) -> None:
        """Put a running sequence first among its equals."""
        job = self._jobs[_key(sequence)]
        self._move(job, job.running - 1, -next(self._clock))
        self.put_back(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence that is waiting or running."""
        job = self._jobs[_key(sequence)]
        if sequence.status == "running":
            self._move(job, job.running - 1, job.turn)
        else:
            job.waiting.remove(sequence)
            self.length -= 1
            if not job.waiting:
                self._unlist(job)
        job.size -= 1
        if not job.size:
            del self._jobs[_key(sequence)]

    def over_share(self, running: list[Sequence]) -> Sequence | None:
        """The youngest sequence of a job that should give way to the next one in the queue."""
        if not (self._several and self._order):
            return None
        first = self._order[0]
        rivals = (job for job in self._several if job.priority >= first.priority)
        largest = max(rivals, key=attrgetter("running"), default=first)
        if largest.running <= max(first.running + 1, len(running) * _SMALL_SHARE):
            return None
        return next(each for each in reversed(running) if self._jobs[_key(each)] is largest)

    def _move(self, job: _Job, running: int, turn: int) -> None:
        if job.waiting:
            self._unlist(job)
        job.running, job.turn = running, turn
        if job.waiting:
            insort(self._order, job, key=_ORDER)
        if running > 1:
            self._several[job] = None
        else:
            self._several.pop(job, None)

    def _list(self, job: _Job) -> None:
        if not job.waiting:
            insort(self._order, job, key=_ORDER)

    def _unlist(self, job: _Job) -> None:
        del self._order[bisect_left(self._order, _ORDER(job), key=_ORDER)]


def _key(sequence: Sequence) -> tuple[int, int]:
    return sequence.request.params.priority, sequence.job
