"""Runs the steps that the runner records: eagerly, or from CUDA graphs."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic

from torch import Tensor

from whimbrel.backends.pytorch.graphs import Graphs
from whimbrel.ops.backend import T
from whimbrel.ops.batch import Batch

_LEAST_KEYS = 128  # between the bounds that graphs are captured for
_MOST_BOUNDS = 8  # that one recording keeps graphs for


class Steps:
    """What ops may ask about the running step, so that none waits for the device in each layer."""

    def __init__(self, graphs: Graphs | None) -> None:
        self.graphs = graphs
        self.is_decode = False  # a recorded step: decodes, or a part of a cycle of speculation
        self.bounded: dict[tuple[int, int], Tensor] = {}  # the key lengths that ops asked about
        self._bounds: dict[tuple[int, int], int] = {}
        self._memo: dict[Hashable, tuple[Batch, Any]] = {}

    def once(self, batch: Batch, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which only the first layer that asks for `key` computes."""
        # A recording's batch outlives the step, and then holds other numbers.
        memo: dict[Any, Any] = self._memo if self.is_decode else batch.memo
        if (id(batch), key) not in memo:
            made = make()
            memo[id(batch), key] = batch if self.is_decode else None, made
        result: T = memo[id(batch), key][1]
        return result

    def most_keys(self, batch: Batch) -> int:
        """A close bound on the key lengths. A recording's `max_keys` is the whole context."""
        if not self.is_decode or not len(lengths := batch.key_lengths):
            return batch.max_keys
        if (place := (lengths.data_ptr(), len(lengths))) not in self._bounds:
            self.bounded[place], self._bounds[place] = lengths, self.read_bound(lengths)
        return min(self._bounds[place], batch.max_keys)

    def read_bound(self, lengths: Tensor) -> int:
        """Read the longest from the device. For graphs, round it up by at most a quarter."""
        longest: int = max(lengths.tolist())
        unit = max(_LEAST_KEYS, 1 << longest.bit_length() >> 3) if self.graphs else 1
        return longest + -longest % unit

    def run(self, step: Callable[[], T], bounds: dict[tuple[int, int], int]) -> T:
        """Call a recorded `step`, of which these `bounds` have been read already."""
        self.is_decode, self.bounded, self._bounds = True, {}, bounds
        try:
            return step()
        finally:
            self.is_decode = False
            self._memo.clear()


class Recording(Generic[T]):
    """A step that repeats. With graphs, it has some for each bound on its key lengths.

    At a new bound it first runs eagerly. That finds the lengths which its ops ask about, and lets
    libraries set themselves up, which they cannot do during a capture.
    """

    def __init__(self, steps: Steps, step: Callable[[], T]) -> None:
        self._steps, self._step = steps, step
        self._lengths: dict[tuple[int, int], Tensor] = {}
        self._replays: OrderedDict[tuple[int, ...], Callable[[], T] | None] = OrderedDict()

    def __call__(self) -> T:
        steps = self._steps
        bounds = {place: steps.read_bound(lengths) for place, lengths in self._lengths.items()}
        if steps.graphs and (key := tuple(bounds.values())) in self._replays:
            replay = self._replays[key] or steps.graphs.capture(
                lambda: steps.run(self._step, bounds)
            )
            self._replays[key] = replay
            self._replays.move_to_end(key)
            return replay()
        result = steps.run(self._step, bounds)
        self._lengths |= steps.bounded
        self._replays[tuple(bounds.values())] = None
        if len(self._replays) > _MOST_BOUNDS:
            self._replays.popitem(last=False)
        return result
