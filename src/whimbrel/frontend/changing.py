"""Checks a caller's changes to the engine, and sends them: new weights, sleeping and waking."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from whimbrel.checkpoint.in_memory import take_tensor
from whimbrel.core.changes import TAGS, Abandon, Change, Sleep, Status, Update, WakeUp
from whimbrel.core.errors import CheckpointError, RequestError
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.waiting import result_of

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_BATCH_BYTES = 2**31  # of an iterator's tensors, that are copied before they are written


def sleep_at(level: object) -> Sleep:
    if level not in (1, 2):
        raise RequestError(f"level must be 1 or 2, not {level!r:.40}", "level")
    return Sleep(1 if level == 1 else 2)


def wake_up(tags: Sequence[str] | None) -> WakeUp:
    if isinstance(tags, str) or any(tag not in TAGS for tag in tags or ()):
        raise RequestError(f"tags must list weights or kv_cache, not {tags!r:.80}", "tags")
    return WakeUp(tuple(tag for tag in TAGS if not tags or tag in tags))


def check_outcome(change: Change, status: Status) -> None:
    if status.error:
        raise (CheckpointError if isinstance(change, Update) else RequestError)(status.error)


class Changer:
    """Makes changes one at a time, and waits for each."""

    def __init__(self, client: EngineClient) -> None:
        self._client, self._lock = client, threading.RLock()

    def make(self, change: Change) -> None:
        with self._lock:
            check_outcome(change, result_of(self._client.change(change)))

    def update(self, source: WeightSource) -> None:
        if isinstance(source, str | os.PathLike):
            self.make(Update(os.fspath(source)))
            return
        pairs = source.items() if isinstance(source, Mapping) else source
        if not isinstance(pairs, Iterable):
            raise CheckpointError(f"weights are a folder or pairs, not {source!r:.40}")
        if isinstance(pairs, Sized):
            (tensors,) = _batches(pairs, copy=False)
            self.make(Update(tensors=tensors))
            return
        with self._lock:
            self._client.is_updating = True
            try:
                self._stream(pairs)
            finally:
                self._client.is_updating = False

    def _stream(self, pairs: Iterable[Any]) -> None:
        def announced() -> Iterator[Any]:
            for index, pair in enumerate(pairs):
                if not index:
                    self.make(Update(has_more=True))
                yield pair

        try:
            for tensors in _batches(announced(), copy=True):
                self.make(Update(tensors=tensors, has_more=True))
                tensors.clear()
            self.make(Update())
        except BaseException:
            if not self._client.stopped:
                self.make(Abandon())
            raise


def _batches(pairs: Iterable[Any], *, copy: bool) -> Iterator[dict[str, Any]]:
    """Group checked tensors. Those of an iterator are copied, since it may reuse its memory."""
    batch: dict[str, Any] = {}
    names, size = set[str](), 0
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise CheckpointError(f"weights are pairs of a name and a tensor, not {pair!r:.40}")
        if copy and size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        name, tensor = pair[0], take_tensor(*pair, copy=copy)
        if name in names:
            raise CheckpointError(f"tensor {name:.200} is given twice")
        names.add(name)
        batch[name], size = tensor, size + tensor.nbytes
    if not batch:
        raise CheckpointError("the update has no tensors")
    yield batch
