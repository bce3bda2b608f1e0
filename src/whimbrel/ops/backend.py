"""What a back end provides. The reference back end states each op's arithmetic in NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import ActivationOps
from whimbrel.ops.attention import AttentionOps
from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.hyper_connection import HyperConnectionOps
from whimbrel.ops.indexer import IndexerOps
from whimbrel.ops.linear import LinearOps
from whimbrel.ops.lora import LoraOps
from whimbrel.ops.mla import MlaOps
from whimbrel.ops.moe import MoeOps
from whimbrel.ops.norm import NormOps
from whimbrel.ops.recurrent import RecurrentOps
from whimbrel.ops.sampling import SamplingOps
from whimbrel.ops.speculation import SpeculationOps
from whimbrel.ops.tensor import Array, Tensor, TensorOps
from whimbrel.ops.weights import Packed, Weight

T = TypeVar("T")


class PortableOps:
    """Marks an op family that runs on any device, so that other back ends may fall back on it."""


@dataclass(kw_only=True, eq=False, repr=False)
class OpFamilies:
    """One instance of each op family: layers call `ops.norm.rms_norm(x, norm)`.

    Every op accepts zero rows, and rows with a stride, such as a slice of columns. An op's result
    is scratch: it lasts until the next replay of any recording. What must outlive that belongs in
    a tensor from `Backend.zeros` or `Backend.upload`.
    """

    tensor: TensorOps
    norm: NormOps
    activation: ActivationOps
    linear: LinearOps
    lora: LoraOps
    attention: AttentionOps
    mla: MlaOps
    indexer: IndexerOps
    recurrent: RecurrentOps
    hyper_connection: HyperConnectionOps
    moe: MoeOps
    sampling: SamplingOps
    speculation: SpeculationOps


class Backend(OpFamilies, ABC):
    """One device: its op families, its memory, and the recording and replay of steps."""

    name: str  # of its package in `backends/`
    description: str  # of the device, for logs
    hardware: str  # equal for back ends whose ops give the same bits
    dtype: np.dtype[Any]  # of caches and float weights; float32 also turns off all rounding
    page_size: int  # tokens
    step_tokens: int  # the default of `max_num_batched_tokens`
    max_num_seqs: int  # the default limit on running requests
    free_rows: int  # a GEMM of about this many rows takes little longer than a GEMV
    steps_ahead: int = 0  # steps that may be launched before the oldest one's result is read
    compiles_kernels: bool = False  # whether a kernel's first launch has to wait for a compiler
    draft_head_quantization: Quantization | None = None  # where no flag names a format
    memory_error: type[Exception] = MemoryError  # what an op raises if the device is full
    releases_in_place: bool = False  # whether recordings outlast `release`
    mapped_bytes: int = 0  # of the weights that this host's ranks map from files

    @property
    def activation_dtype(self) -> np.dtype[Any]:
        return self.dtype

    @property
    def fallbacks(self) -> list[str]:
        """The families for which this back end has no kernels, and runs plain PyTorch."""
        names = (family.name for family in fields(OpFamilies))
        return [name for name in names if isinstance(getattr(self, name), PortableOps)]

    # Memory

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """Allocate a persistent tensor of zeros, which no replay overwrites."""

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """Copy `array` to a new persistent tensor."""

    @abstractmethod
    def write(self, tensor: Tensor, array: Array) -> None:
        """Copy `array`, as it is now, into `tensor` once the work before it is done."""

    def scatter(self, tensor: Tensor, indices: Array, values: Array) -> None:
        """`tensor[indices] = values` for a flat int32 tensor, once the work before it is done."""
        staged = self.zeros((2, len(indices)), np.int32)
        self.write(staged, np.array([indices, values], np.int32))
        tensor[staged[0]] = staged[1]

    @abstractmethod
    def read(self, tensor: Tensor) -> Callable[[], Array]:
        """Start copying `tensor` to the host. The returned function waits for the copy."""

    @abstractmethod
    def view(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Reshape without copying, or raise."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes of device memory that this process can still allocate."""

    @abstractmethod
    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        """The bytes to give to KV caches. A back end may run `largest_step` to see what is left."""

    def close(self) -> None:
        """Stop any threads."""

    def defer_rounding(self, *, calibrates: bool) -> DeferredRounding | None:
        """Put off rounding the weights that have a `reader`, if this back end can.

        With `calibrates`, those in int4 will be rounded for the inputs of a sample.
        """
        return None

    # Pages of caches, as bytes

    @abstractmethod
    def page_bytes(self, cache: Tensor, pages: int) -> Tensor:
        """View a cache of so many pages as uint8 `[pages, bytes]`."""

    @abstractmethod
    def read_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int]
    ) -> list[Callable[[], Array]]:
        """Start copying pages of such views to the host. Each is its rows in all, end to end."""

    @abstractmethod
    def write_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int], data: Sequence[Array]
    ) -> None:
        """Copy what `read_pages` gave into `pages`, once the work before it is done."""

    # Changing what was loaded

    @abstractmethod
    def overwrite(
        self, packed: Packed, index: int, row: int, weight: Weight, scheme: Quantization | None
    ) -> bool:
        """Pack `weight`, which has no bias, over the rows from `row` on of matrix `index`.

        Returns whether the matrix had to move, which leaves recordings stale.
        """

    @abstractmethod
    def overwrite_bias(self, packed: Packed, index: int, row: int, bias: Array) -> None:
        """The same for float32 biases `[rows]`."""

    @abstractmethod
    def release(self, held: Packed | Tensor, *, keep: bool) -> Callable[[], None]:
        """Free the device memory of packed weights or a cache, until the result is called.

        The values come back only with `keep`, which holds them in host memory meanwhile.
        """

    # Replay

    def forget_recordings(self) -> None:
        """Take note that no recording is left, so that their scratch memory can be freed."""

    @abstractmethod
    def recorded_size(self, requests: int) -> int | None:
        """The size to pad a decode batch to for replay, or `None` to run it eagerly."""

    def recorded_tokens(self, tokens: int) -> int | None:
        """The tokens to pad a step with prompts to for replay, or `None` to run it eagerly."""
        return None

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Return a function that repeats the ops of `step` on the same tensors.

        Recording has no effect on any tensor. `step` must only call ops.
        """
        return step

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        """Call `work(*tensors)` on the host, in order with the ops and in every replay too."""
        work(*tensors)
