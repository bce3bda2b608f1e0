"""Lets rank 0 start, watch and end the other ranks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from whimbrel.core.errors import RankLost
from whimbrel.distributed.group import ProcessGroup
from whimbrel.distributed.heartbeat import NOTICE_SECONDS, Heartbeat
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.executor.messages import Start, pack


class RankProcesses:
    """The other ranks, whether they are children of this process or were started by `torchrun`.

    `on_loss` is called with the reason, on another thread, as soon as a rank is gone.
    """

    def __init__(self, rendezvous: Rendezvous, on_loss: Callable[[str], object] | None) -> None:
        self.rendezvous, self._on_loss = rendezvous, on_loss
        self._groups: list[ProcessGroup] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._heartbeat: Heartbeat | None = None
        self._failure = ""

    def spawn(self, start: Start) -> None:
        for rank in range(1, self.rendezvous.world.size):
            words = "whimbrel.executor.follower", str(self.rendezvous.store.port), str(rank)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *words],
                stdin=subprocess.PIPE,  # which closes when this process ends, however it does
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for rank 0
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )
            self.processes.append(process)
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(pack(start))

    def wait_for_all(self) -> None:
        while not self.rendezvous.begin():
            if self.rendezvous.reported_error() or any(
                process.poll() for process in self.processes
            ):
                raise RankLost(self._reason())
            time.sleep(0.02)
        self._heartbeat = Heartbeat(self.rendezvous, self._end)

    def abort_on_loss(self, group: ProcessGroup) -> None:
        self._groups.append(group)
        self._check()  # the loss may have come first

    @contextmanager
    def ending_all_on_error(self) -> Iterator[None]:
        """End every rank if the block raises, since they could not get back in step."""
        self._check()
        try:
            yield
        except BaseException as error:
            heartbeat = self._heartbeat if isinstance(error, RuntimeError) else None
            if lost := heartbeat and heartbeat.lost.wait(NOTICE_SECONDS):
                self._failure = self._reason()
            else:
                self._failure = f"the ranks ended after {error!r}"
                self.rendezvous.report_error(str(error) or repr(error))
            self.shutdown()
            if lost:
                raise RankLost(self._failure) from error
            raise
        self._check()  # a collective that was aborted returns nonsense

    def shutdown(self) -> None:
        if self._heartbeat:
            self._heartbeat.leave()
        self._kill()

    def _check(self) -> None:
        if self._failure or (self._heartbeat and self._heartbeat.lost.is_set()):
            raise RankLost(self._failure or self._reason())

    def _reason(self) -> str:
        return self.rendezvous.reported_error() or "another rank has ended"

    def _end(self, on_purpose: bool) -> None:
        if not on_purpose:
            self._kill()
            if self._on_loss:
                self._on_loss(self._reason())

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
            assert process.stdin
            process.stdin.close()
        for group in self._groups:
            group.abort()
