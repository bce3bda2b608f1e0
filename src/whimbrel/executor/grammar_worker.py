"""The processes that compile grammars and compute their masks, within a budget.

llguidance cannot be interrupted, and its own limits miss some grammars that take minutes and
gigabytes. So this program indexes the vocabulary once, and then forks a child for each grammar,
which can be ended alone. Its one argument is the descriptor of a socket to the engine.
"""

import mmap
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import NoReturn

from whimbrel.core.errors import RequestError
from whimbrel.engine.grammars import CompiledGrammar, GrammarCompiler
from whimbrel.executor.grammar_protocol import (
    CPU_SECONDS,
    FIRST,
    MASK_SECONDS,
    MEMORY_BYTES,
    SERIAL_BYTES,
    WALL_SECONDS,
    Advance,
    Compile,
    Mask,
    Refused,
    Release,
    Vocabulary,
)
from whimbrel.executor.messages import Unpacker, pack

_STACK_BYTES = 2**28  # the compiler recurses through a grammar; untouched stack costs nothing
_WATCH_SECONDS = 0.05  # between two looks at the children's memory, at least
_WATCH_SECONDS_EACH = 0.001  # so that watching hundreds takes little of a core
_NICENESS = 5  # the engine's threads come first


class Supervisor:
    """Starts and ends a child for each grammar, and ends the largest if all take too much memory.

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
                    link.sendall(pack(Refused(f"no process for a grammar: {error.strerror}", None)))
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

    def __init__(self) -> None:
        self._most = {signal.ITIMER_PROF: CPU_SECONDS, signal.ITIMER_REAL: WALL_SECONDS}
        self._left = dict(self._most)

    @contextmanager
    def spending(self) -> Iterator[None]:
        for timer, most in self._most.items():
            signal.setitimer(timer, min(self._left[timer] + MASK_SECONDS, most))
        yield
        self._left = {timer: signal.setitimer(timer, 0)[0] for timer in self._most}


def _serve(link: socket.socket, compiler: GrammarCompiler) -> None:
    """Compile one grammar, and follow each of its answers."""
    unpacker, budget = Unpacker(Compile | Advance | Release), _TimeBudget()
    answers: dict[int, CompiledGrammar] = {}

    def mask(request_id: int, constraint: CompiledGrammar) -> Mask:
        allowed = constraint.allowed().tobytes()
        constraint.check()
        return Mask(request_id, allowed)

    with suppress(ConnectionError):
        try:
            while data := link.recv(2**16):
                for message in unpacker.feed(data):
                    if isinstance(message, Release):
                        answers.pop(message.request_id, None)
                        continue
                    with budget.spending():
                        if isinstance(message, Compile):
                            new_answer = compiler.compile(message.grammar)
                            reply = mask(FIRST, new_answer())
                        else:
                            if (id := message.request_id) not in answers:
                                answers[id] = new_answer()
                            answers[id].accept(message.token)
                            reply = mask(id, answers[id])
                    link.sendall(pack(reply))
        except RequestError as error:
            link.sendall(pack(Refused(str(error), error.field)))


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
