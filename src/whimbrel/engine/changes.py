"""Applies changes to an idle engine: new weights, sleeping and waking."""

import secrets
from collections.abc import Callable

import numpy as np

from whimbrel.core.changes import TAGS, Change, Sleep, Status, Tag, Update, WakeUp
from whimbrel.core.errors import WhimbrelError, describe
from whimbrel.engine.transfers import Transfers
from whimbrel.layers.journal import Entry
from whimbrel.layers.scope import Scope
from whimbrel.loader.rounding import Rounding
from whimbrel.loader.updating import Updater
from whimbrel.runner.graph_runner import GraphRunner


class Changes:
    """Owns one rank's weights and caches between steps, and knows whether they can be used."""

    def __init__(
        self, scope: Scope, graphs: GraphRunner, rounding: Rounding, transfers: Transfers | None
    ) -> None:
        self._rounding, self._transfers = rounding, transfers
        self._scope, self._ops, self._graphs = scope, scope.ops, graphs
        self._updater = Updater(scope, graphs.forget)
        self._asleep: dict[Tag, list[Callable[[], None]]] = {}  # what brings each back
        self._is_half_updated, self._salt = False, ""
        self._probe = self._ops.zeros((1,), np.int32)

    @property
    def status(self) -> Status:
        refusal = ""
        if self._asleep:
            refusal = f"the engine is asleep: wake up its {' and '.join(self._asleep)}"
        elif self._is_half_updated:
            refusal = "an update of the weights stopped midway: complete one"
        elif dropped := sum(len(entry.dropped) for _, entry in self._packed()):
            refusal = f"sleep at level 2 dropped the weights: update {dropped} more matrices"
        return Status(refusal, bool(self._asleep), self._salt)

    def run(self, change: Change, agree: Callable[[str], str] = lambda error: error) -> Status:
        """Check a change and make it. `agree` turns this rank's error into that of any rank."""
        phases = self._check, self._apply, self._complete
        error = next(filter(None, (agree(_attempt(phase, change)) for phase in phases)), "")
        status = self.status
        return Status(agree(status.refusal), status.is_sleeping, status.salt, error)

    def _check(self, change: Change) -> None:
        if isinstance(change, Update) and (change.folder is not None or change.tensors):
            self._updater.check(change)

    def _apply(self, change: Change) -> None:
        if self._transfers and isinstance(change, Update | Sleep):
            self._transfers.forget(weights_change=isinstance(change, Update))
        match change:
            case Update():
                self._wake("weights")
                self._is_half_updated, self._salt = True, secrets.token_hex(8)
                if change.folder is not None or change.tensors:
                    self._updater.apply()
                self._wait()  # since the caller may change its tensors next
            case Sleep(level):
                self._sleep(level)
            case WakeUp(tags):
                for tag in filter(tags.__contains__, TAGS):
                    self._wake(tag)
                self._wait()

    def _complete(self, change: Change) -> None:
        """End an update. This may run the model, so all ranks must have come this far."""
        if isinstance(change, Update) and not change.has_more:
            self._rounding.repeat(self._scope)
            self._is_half_updated = False

    def _sleep(self, level: int) -> None:
        """If the host has no room for the weights, this raises, and goes on when called again."""
        self._wait()
        self._salt = secrets.token_hex(8)
        if not self._ops.releases_in_place:
            self._graphs.forget()
        undo = self._asleep.setdefault("kv_cache", [])
        for cache in self._scope.caches[len(undo) :]:
            undo.append(self._ops.release(cache.storage, keep=False))
        undo = self._asleep.setdefault("weights", [])
        for is_draft, entry in self._packed()[len(undo) :]:
            keep = level == 1 or is_draft  # a trainer has no copy of a draft
            undo.append(self._ops.release(entry.value, keep=keep))
            if not keep:
                entry.dropped = set(range(len(entry.parts)))
        self._ops.free_memory()  # which hands what an allocator has cached back to the driver

    def _wake(self, tag: Tag) -> None:
        """If the memory is not there, this raises, and can be called again."""
        undo = self._asleep.get(tag, [])
        while undo:
            undo[-1]()
            undo.pop()
        self._asleep.pop(tag, None)

    def _packed(self) -> list[tuple[bool, Entry]]:
        """All packed weights, each after whether it is a draft's."""
        return [
            (build.role != "model", entry)
            for build in self._scope.journal.builds
            for entry in build.entries
            if entry.kind == "packed"
        ]

    def _wait(self) -> None:
        self._ops.read(self._probe)()


def _attempt(work: Callable[[Change], None], change: Change) -> str:
    try:
        work(change)
    except Exception as error:
        return str(error) if isinstance(error, WhimbrelError) else describe(error)
    return ""
