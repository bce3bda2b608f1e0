"""The engine loop's handles on the processes of `grammar_worker`."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from whimbrel.executor.grammar_protocol import Budget, FirstMask, Mask, NoProcess, Refused
from whimbrel.executor.messages import Message, Unpacker, pack


class ChildProcess:
    """A process that runs grammars. No method blocks."""

    def __init__(self, serial: bytes, link: socket.socket, budget: Budget) -> None:
        self.serial, self.socket, self.budget = serial, link, budget
        self.request_ids: set[int] = set()
        self._unsent = bytearray(pack(budget))
        self._unpacker = Unpacker(FirstMask | Mask | Refused | NoProcess)

    def queue(self, message: Message) -> None:
        self._unsent += pack(message)

    def flush(self) -> bool:
        """Send what is queued. False means that some is left."""
        with suppress(BlockingIOError, ConnectionError):  # `read` finds a process that has ended
            del self._unsent[: self.socket.send(self._unsent)]
        return not self._unsent

    def read(self) -> list[Any] | None:
        """The replies that have come, or None if the process has ended."""
        with suppress(ConnectionError):
            if data := self.socket.recv(2**18):
                return self._unpacker.feed(data)
        return None


class SupervisorProcess:
    """The process that forks the others."""

    def __init__(self, vocabulary: bytes) -> None:
        self.is_ready = False
        self.socket, theirs = socket.socketpair()
        # One thread, since it forks; and this program's modules, wherever they were found.
        settings = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            program = "whimbrel.executor.grammar_worker", str(theirs.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", *program],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is not for it
                env=os.environ | settings,
            )
        self._writer = threading.Thread(
            target=self._process.communicate, args=[vocabulary], daemon=True
        )
        self._writer.start()

    @property
    def has_ended(self) -> bool:
        return not self._writer.is_alive()  # which goes on to wait for the process

    def read_ready(self) -> bool:
        """Read its one message. False means that it has ended."""
        self.is_ready = False
        with suppress(ConnectionError):
            self.is_ready = bool(self.socket.recv(1))
        return self.is_ready

    def start_child(self, serial: bytes) -> "socket.socket":
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.socket, [serial], [theirs.fileno()])
        ours.setblocking(False)
        return ours

    def end_child(self, serial: bytes) -> None:
        with suppress(ConnectionError):
            self.socket.sendall(serial)

    def close(self) -> None:
        if not self.is_ready:  # so it has no children to end
            self._process.kill()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked copy would keep it open
        self.socket.close()
        self._writer.join()
