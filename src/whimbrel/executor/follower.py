"""Runs a rank other than rank 0. As a program, it takes the store's port and its rank."""

import logging
import os
import sys
import threading
import time
from typing import NoReturn

from whimbrel.core.errors import WhimbrelError
from whimbrel.core.settings import EngineSettings
from whimbrel.distributed.heartbeat import NOTICE_SECONDS, Heartbeat
from whimbrel.distributed.ranks import Place
from whimbrel.distributed.rendezvous import Rendezvous
from whimbrel.executor.messages import Start, Unpacker
from whimbrel.executor.rank import Rank
from whimbrel.loader.support import open_model

logger = logging.getLogger("whimbrel.engine")


def follow(
    rendezvous: Rendezvous, model: str, settings: EngineSettings, *, logs_errors: bool
) -> NoReturn:
    """Step until rank 0 ends, then exit. Without `logs_errors`, only rank 0 shows an error."""

    def end(on_purpose: bool) -> NoReturn:
        reason = rendezvous.reported_error() or (None if on_purpose else "another rank has ended")
        if logs_errors and reason:
            logger.error("error: %s", reason)
        os._exit(1 if reason else 0)  # the main thread may be deep in a collective

    try:
        checkpoint = open_model(model, settings)
        if not rendezvous.arrive():
            end(True)
        Heartbeat(rendezvous, end)
        rank = Rank(rendezvous, checkpoint, settings)
        while True:
            rank.step()
    except Exception as error:
        if isinstance(error, RuntimeError):
            time.sleep(NOTICE_SECONDS)
        if not isinstance(error, WhimbrelError):
            logger.exception("rank %d failed", rendezvous.world.at)
        rendezvous.report_error(str(error))
        end(False)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    unpacker = Unpacker(Start)
    while not (messages := unpacker.feed(data := os.read(0, 2**16))):
        if not data:
            return
    start: Start = messages[0]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    start.logs.apply()
    port, rank = map(int, sys.argv[1:])
    rendezvous = Rendezvous.connect(port, Place(rank, start.settings.tp))
    follow(rendezvous, start.model, start.settings, logs_errors=False)


if __name__ == "__main__":
    main()
