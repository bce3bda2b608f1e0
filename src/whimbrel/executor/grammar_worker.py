"""The processes that compile grammars and compute their masks, within a budget.

llguidance cannot be interrupted, and its own limits miss some grammars that take minutes and
gigabytes. So this program indexes the vocabulary once, and then forks children, which run the
grammars and can be ended alone. Its one argument is the descriptor of a socket to the engine.
"""

import mmap
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from whimbrel.core.errors import RequestError
from whimbrel.core.grammar import Grammar
from whimbrel.engine.grammars import CompiledGrammar, GrammarCompiler
from whimbrel.executor.grammar_protocol import (
    MEMORY_BYTES,
    SERIAL_BYTES,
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
from whimbrel.executor.messages import Message, Unpacker, pack

_STACK_BYTES = 2**28  # the compiler recurses through a grammar; untouched stack costs nothing
_WATCH_SECONDS = 0.05  # between two looks at the children's memory, at least
_WATCH_SECONDS_EACH = 0.001  # so that watching hundreds takes little of a core
_NICENESS = 5  # the engine's threads come first
_COMPILE_MASKS = 10  # compiling earns as much time as this many masks


class Supervisor:
    """Starts and ends children, and ends the largest if all take too much memory.

    The engine sends a serial number with a socket to start a child, and without one to end it.
    """

    def __init__(self, engine: socket.socket, compiler: GrammarCompiler) -> None:
        self._engine, self._compiler = engine, compiler
        self._children: dict[bytes, int] = {}  # by serial; not yet reaped, so no pid is reused

    def run(self) -> None:
        watched = monotonic()
        try:
            self._engine.send(b"!")  # ready
            while True:
                pause = max(_WATCH_SECONDS, _WATCH_SECONDS_EACH * len(self._children))
                timeout = pause if self._children else None
                if select.select([self._engine], [], [], timeout)[0] and not self._obey():
                    return
                if monotonic() - watched > pause:
                    self._limit_memory()
                    watched = monotonic()
        finally:
            for serial in list(self._children):
                self._end(serial)

    def _obey(self) -> bool:
        serial, descriptors, _, _ = socket.recv_fds(self._engine, SERIAL_BYTES, 1)
        if not descriptors:
            self._end(serial)
            return bool(serial)
        with socket.socket(fileno=descriptors[0]) as link:
            try:
                self._children[serial] = os.fork() or self._be_child(link)
            except OSError as error:
                with suppress(OSError):
                    link.sendall(pack(NoProcess(str(error.strerror))))
        return True

    def _be_child(self, link: socket.socket) -> NoReturn:
        try:
            self._engine.close()
            os.nice(_NICENESS)
            threading.stack_size(_STACK_BYTES)
            (thread := threading.Thread(target=_serve, args=(link, self._compiler))).start()
            thread.join()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _limit_memory(self) -> None:
        shared = _resident_bytes(os.getpid())
        own = {key: max(_resident_bytes(pid) - shared, 0) for key, pid in self._children.items()}
        while sum(own.values()) > MEMORY_BYTES:
            self._end(largest := max(own, key=own.__getitem__))
            del own[largest]

    def _end(self, serial: bytes) -> None:
        if pid := self._children.pop(serial, None):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class _TimeBudget:
    """Time on two clocks, of which each mask earns some back. A timer's end ends the process."""

    def __init__(self, budget: Budget) -> None:
        self._most = {
            signal.ITIMER_PROF: budget.cpu_seconds,
            signal.ITIMER_REAL: budget.wall_seconds,
        }
        self._left, self._mask_seconds = dict(self._most), budget.mask_seconds

    @contextmanager
    def spending(self, masks: int = 1) -> Iterator[None]:
        for timer, most in self._most.items():
            signal.setitimer(timer, min(self._left[timer] + masks * self._mask_seconds, most))
        try:
            yield
        finally:
            self._left = {timer: signal.setitimer(timer, 0)[0] for timer in self._most}


class _Grammars:
    """The grammars of one child, and how far each of their answers has come."""

    def __init__(self, compiler: GrammarCompiler, budget: Budget) -> None:
        self._compiler, self._budget = compiler, _TimeBudget(budget)
        self._jobs: dict[int, tuple[int, Callable[[], CompiledGrammar]]] = {}  # by request id
        self._answers: dict[int, CompiledGrammar] = {}

    def compile(self, job: int, grammar: Grammar, request_ids: list[int]) -> FirstMask | Refused:
        try:
            with self._budget.spending(_COMPILE_MASKS):
                new_answer = self._compiler.compile(grammar)
                self._jobs |= dict.fromkeys(request_ids, (job, new_answer))
                return FirstMask(job, _next_mask(new_answer()))
        except RequestError as error:
            return Refused(job, str(error), error.field)

    def advance(self, request_id: int, tokens: list[int]) -> Mask | Refused:
        job, new_answer = self._jobs[request_id]
        try:
            with self._budget.spending():
                if request_id not in self._answers:
                    self._answers[request_id] = new_answer()
                for token in tokens:
                    self._answers[request_id].accept(token)
                return Mask(request_id, _next_mask(self._answers[request_id]))
        except RequestError as error:
            return Refused(job, str(error), error.field)

    def release(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)
        self._answers.pop(request_id, None)


def _next_mask(answer: CompiledGrammar) -> bytes:
    allowed = answer.allowed().tobytes()
    answer.check()
    return allowed


def _serve(link: socket.socket, compiler: GrammarCompiler) -> None:
    """Answer the engine's messages, with one write for all that came together."""
    unpacker = Unpacker(Budget | Compile | Advance | Release)
    with suppress(ConnectionError):
        while data := link.recv(2**16):
            replies: list[Message] = []
            for message in unpacker.feed(data):
                match message:
                    case Budget():
                        grammars = _Grammars(compiler, message)
                    case Compile(job, grammar, request_ids):
                        replies.append(grammars.compile(job, grammar, request_ids))
                    case Advance(request_id, tokens):
                        replies.append(grammars.advance(request_id, tokens))
                    case Release(request_id):
                        grammars.release(request_id)
            link.sendall(b"".join(map(pack, replies)))


def _resident_bytes(pid: int) -> int:
    """A process's memory, apart from files. It is 0 where there is no /proc."""
    try:
        _, resident, files, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - files) * mmap.PAGESIZE


def _read_compiler() -> GrammarCompiler:
    unpacker = Unpacker(Vocabulary)
    while not (messages := unpacker.feed(data := os.read(0, 2**20))):
        if not data:
            sys.exit()
    return GrammarCompiler(messages[0].description, messages[0].size, messages[0].end_tokens)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a host program's choices are inherited
    for number in signal.SIGALRM, signal.SIGPROF, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    with suppress(ConnectionError):
        Supervisor(socket.socket(fileno=int(sys.argv[1])), _read_compiler()).run()
