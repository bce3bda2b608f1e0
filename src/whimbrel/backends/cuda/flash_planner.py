"""Plans FlashInfer's attention once for a pass, and keeps the wrappers that hold the plans.

A wrapper plans on the host, from the requests' lengths, and then runs any number of layers. So a
recording breaks before the first layer of each kind, and a replay plans there, from what the
device holds by then. The layers' runs are inside the graphs. That takes a wrapper for each shape,
with buffers at fixed addresses. A shape that gets none has its runs launched between graphs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from whimbrel.backends.cuda.flash_layout import Columns, Layout
from whimbrel.backends.cuda.gpu import Gpu, power_of_two
from whimbrel.core.errors import SettingsError
from whimbrel.ops.batch import Batch

WORKSPACE = 2**28  # bytes, for the partial results of split keys; all wrappers share them
_MOST_WRAPPERS = 256  # of fixed shapes


class Recorder(Protocol):
    """What a planner needs of the back end."""

    @property
    def recording(self) -> object | None:
        """Stands for the recording that is being made, and for no other."""

    def host_callback(
        self, work: Callable[..., object], *tensors: Any, setup: Callable[[], object] | None = None
    ) -> None: ...


class Shape(NamedTuple):
    """The sizes that all replays of a recording have in common."""

    requests: int
    tokens: int
    max_queries: int
    max_keys: int


class Kind(ABC):
    """All that a plan depends on, apart from the batch. Layers of equal kinds share one plan."""

    @property
    def slot(self) -> Hashable:
        """Kinds with the same slot share wrappers and buffers, so only one has a plan at a time."""
        return self

    @abstractmethod
    def wrapper_shape(self, shape: Shape) -> Shape | None:
        """The shape of the wrapper that serves a recording, or `None` if none can."""

    @abstractmethod
    def new_wrapper(self, planner: "Planner", shape: Shape | None) -> Any:
        """Make a wrapper for graphs of `shape`, or else for eager runs of any shape."""

    @abstractmethod
    def plan(self, wrapper: Any, shape: Shape | None, layout: Layout) -> None:
        """Plan a pass in the wrapper that was made for `shape`."""


@dataclass(frozen=True, eq=False)
class _Plan:
    """One kind's plan for one pass, or for each replay of one recording."""

    kind: Kind
    shape: Shape | None  # of its wrapper
    recording: object | None


class Planner:
    """Runs attention in FlashInfer's wrappers, and plans them when it must."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, recorder: Recorder) -> None:
        refuse({"dtype float32": dtype == torch.float32, "on AMD's GPUs": bool(torch.version.hip)})
        self.flashinfer, self.gpu, self._recorder = _import_flashinfer(), gpu, recorder
        self.has_fa3 = "wgmma" in gpu.features  # FlashAttention-3; any GPU has FlashAttention-2
        self.workspace = gpu.empty(WORKSPACE, dtype=torch.uint8)
        self._wrappers: dict[tuple[Hashable, Shape | None], Any] = {}
        self._buffers: dict[tuple[Hashable, torch.dtype], Tensor] = {}
        self._latest: dict[Hashable, _Plan] = {}  # by slot

    def run(
        self,
        kind: Kind,
        batch: Batch,
        requests: range,
        work: Callable[..., object],
        *tensors: Tensor,
    ) -> None:
        """Call `work(wrapper, *tensors)` with a wrapper that is planned for these requests.

        `tensors` are the layer's inputs and outputs, each with a row for each of their tokens.
        """
        plan, recording = batch.memo.get((kind, requests)), self._recorder.recording
        if not plan or plan.recording is not recording or plan is not self._latest[kind.slot]:
            sizes = Shape(len(requests), len(tensors[0]), batch.max_queries, batch.max_keys)
            plan = _Plan(kind, self._wrapper_shape(kind, sizes) if recording else None, recording)
            batch.memo[kind, requests] = self._latest[kind.slot] = plan
            setup = partial(self._rehearse, plan, sizes, work, tensors) if plan.shape else None
            columns = _columns(batch, requests)
            self._recorder.host_callback(partial(self._plan, plan), columns, setup=setup)
        if plan.shape:
            work(self._wrapper(plan), *tensors)
        else:
            self._recorder.host_callback(lambda *own: work(self._wrapper(plan), *own), *tensors)

    def buffer(self, kind: Kind, size: int, dtype: torch.dtype) -> Tensor:
        """At least `size` values, which the wrappers of a slot share. Each type has one buffer.

        Older wrappers keep a buffer that was outgrown, and all those are smaller than the last.
        """
        if (key := (kind.slot, dtype)) not in self._buffers or len(self._buffers[key]) < size:
            self._buffers[key] = self.gpu.empty(power_of_two(size), dtype=dtype)
        return self._buffers[key]

    def _wrapper_shape(self, kind: Kind, sizes: Shape) -> Shape | None:
        shape = kind.wrapper_shape(sizes)
        has_room = (kind.slot, shape) in self._wrappers or len(self._wrappers) < _MOST_WRAPPERS
        return shape if has_room else None

    def _wrapper(self, plan: _Plan) -> Any:
        if (key := (plan.kind.slot, plan.shape)) not in self._wrappers:
            self._wrappers[key] = plan.kind.new_wrapper(self, plan.shape)
        return self._wrappers[key]

    def _plan(self, plan: _Plan, columns: Columns) -> None:
        # Reading also waits for the last plan's copy, out of pinned memory that this one reuses.
        plan.kind.plan(self._wrapper(plan), plan.shape, Layout.read(columns))
        self._latest[plan.kind.slot] = plan

    def _rehearse(
        self, plan: _Plan, sizes: Shape, work: Callable[..., object], tensors: tuple[Tensor, ...]
    ) -> None:
        """Plan and run blank requests, since the batch holds nothing yet while it is recorded.

        The plan fixes the launch that is captured. A first run uploads constants, as none may then.
        """
        blank = Layout.blank(sizes.requests, sizes.tokens, self.gpu.device)
        plan.kind.plan(self._wrapper(plan), plan.shape, blank)
        work(self._wrapper(plan), *map(torch.zeros_like, tensors))


def aligned(q: Tensor) -> Tensor:
    """`q`, or a copy if any of its vectors starts off a border of 16 bytes."""
    steps = q.storage_offset(), *q.stride()[:-1]
    return q.clone(memory_format=torch.contiguous_format) if any(n % 8 for n in steps) else q


def refuse(features: Mapping[str, bool]) -> None:
    """Name the features that are needed. Sizing the cache runs a step, so this is at start-up."""
    if lacking := [feature for feature, is_needed in features.items() if is_needed]:
        raise SettingsError(
            f"attention_backend flashinfer does not run {' or '.join(lacking)}: use triton"
        )


def _columns(batch: Batch, requests: range) -> Columns:
    own = slice(requests.start, requests.stop)
    starts = batch.query_starts[own.start : own.stop + 1]
    return Columns(starts, batch.key_lengths[own], batch.page_starts[own], batch.masks, batch.pages)


def _import_flashinfer() -> Any:
    try:
        import flashinfer
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"attention_backend flashinfer needs the package {error.name}: "
            'pip install "whimbrel[flashinfer]"'
        ) from error
    return flashinfer
