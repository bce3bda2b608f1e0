"""Gives each rank of a host its own cores.

Linux puts a page on the NUMA node of the core that first touches it, so the memory follows.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from whimbrel.core.host import physical_cores, usable_cores
from whimbrel.distributed.ranks import Place

logger = logging.getLogger(__name__)


class Placement:
    """One rank's share of its host's cores."""

    def __init__(self, place: Place, root: Path = Path("/")) -> None:
        """`place` is among the ranks of this host."""
        cores = physical_cores(root)
        self.threads = max(usable_cores(root) // place.size, 1)
        self.cpus: set[int] = set()
        if 1 < place.size <= len(cores) and hasattr(os, "sched_setaffinity"):  # macOS has none
            self.cpus = {cpu for core in cores[place.span(len(cores))] for cpu in core}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Pin the calling thread to those cores meanwhile. Threads that it starts stay pinned."""
        before = os.sched_getaffinity(0) if self.cpus else set()
        if self.cpus:
            try:
                os.sched_setaffinity(0, self.cpus)
            except OSError as error:
                logger.warning("ranks cannot have their own cores: %s", error.strerror)
                self.cpus = set()
        try:
            yield
        finally:
            if self.cpus:
                os.sched_setaffinity(0, before)
