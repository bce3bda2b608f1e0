"""What a back end provides. The reference back end states each op's arithmetic in NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from whimbrel.core.cache import CacheSpec
from whimbrel.core.settings import Quantization
from whimbrel.ops.batch import Batch
from whimbrel.ops.latent import LatentOps
from whimbrel.ops.params import (
    PLAIN,
    UNSCALED,
    Activation,
    CacheScales,
    Norm,
    Rotary,
    Routing,
    Variant,
)
from whimbrel.ops.sampler import SamplerState
from whimbrel.ops.tensor import Array, Tensor
from whimbrel.ops.trees import TreeOps
from whimbrel.ops.weights import Packed, Weight

T = TypeVar("T")


class RoutedOps(ABC):
    """The part of a back end that holds routed experts, and that may be on another device."""

    @abstractmethod
    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        """As `Backend.pack`, for `count` experts of one shape and `kind`, taken one at a time."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        weights: Tensor,
        ids: Tensor,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> Tensor:
        """`shared + Σ weights · down[id](gated gate_up[id](x))` in slot order; id −1 adds nothing.

        `x`, `shared` and the result are `[tokens, hidden]`.
        """


class Backend(RoutedOps):
    """Memory, weights and ops on one device.

    Every op accepts zero rows, and rows with a stride, such as a slice of columns. An op's result
    is scratch: it lasts until the next replay of any recording. What must outlive that belongs in
    a tensor from `zeros` or `upload`.
    """

    description: str  # the device, for people
    hardware: str  # equal for back ends whose ops give the same bits
    dtype: np.dtype[Any]  # of caches and float weights; float32 also turns off all rounding
    page_size: int  # tokens
    step_tokens: int  # the default budget of a step
    max_num_seqs: int  # the default limit on running requests
    free_rows: int  # a product of about so many rows takes little longer than one of a single row
    steps_ahead: int = 0  # steps that may be launched before the oldest one's result is read

    @property
    def activation_dtype(self) -> np.dtype[Any]:
        return self.dtype

    @property
    @abstractmethod
    def latent(self) -> LatentOps:
        """The ops that only DeepSeek's architectures need."""

    @property
    @abstractmethod
    def trees(self) -> TreeOps:
        """The ops of speculation."""

    @property
    def routed(self) -> RoutedOps:
        return self

    # Memory

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        """A lasting tensor."""

    @abstractmethod
    def scratch(self, rows: int, width: int, dtype: DTypeLike | None = None) -> Tensor:
        """Activations, float32 or int32 with no values yet, which last as an op's result does."""

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """A lasting copy of `array`."""

    @abstractmethod
    def write(self, tensor: Tensor, array: Array) -> None:
        """Copy `array`, as it is now, into `tensor` once the work before it is done."""

    @abstractmethod
    def read(self, tensor: Tensor) -> Callable[[], Array]:
        """Start copying `tensor` to the host. The returned function waits for the copy."""

    @abstractmethod
    def view(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Reshape without copying, or raise."""

    @abstractmethod
    def allocate_cache(self, spec: CacheSpec, pages: int) -> Tensor:
        """One layer's cache. Ops must cope with NaN in any slot that was never written."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that this process could still take."""

    @abstractmethod
    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        """The bytes to give to caches. A back end may run `largest_step` to see what is left."""

    def close(self) -> None:
        """Stop any threads."""

    # Weights

    @abstractmethod
    def pack(
        self,
        parts: Sequence[Weight],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        """Join weights of one `kind` along their rows, in the device's layout.

        `gated` takes exactly `(gate, up)`, for `gated_linear`. `quantization` converts `Dense`
        parts and leaves others as they are.
        """

    # Replay

    @abstractmethod
    def recorded_size(self, requests: int) -> int | None:
        """The size to pad a decode batch to for replay, or `None` to run it eagerly."""

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        """Return a function that repeats the ops of `step` on the same tensors.

        Recording has no effect on any tensor. `step` must only call ops.
        """
        return step

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        """Call `work(*tensors)` among the ops, in every replay too. It returns nothing."""
        work(*tensors)

    # The model's ops

    @abstractmethod
    def embed(self, tokens: Tensor, table: Packed, scale: float = 1.0) -> Tensor:
        """`[tokens]` → `[tokens, hidden]`: rows of `table`, times `scale`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        """`[tokens, hidden]` → `[tokens, hidden]`."""

    @abstractmethod
    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm, scale: float = 1.0) -> Tensor:
        """Add `scale · x` to `residual` in place, and return the norm of the sum."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`[tokens, columns]` → `[tokens, rows]`."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Packed, activation: Activation) -> Tensor:
        """`[tokens, columns]` → `[tokens, rows / 2]`: the activation of `gate(x)` and `up(x)`."""

    @abstractmethod
    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """The activation alone, for projections whose formats cannot be packed as one."""

    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor:
        """`x · Φ(x)`, with the normal distribution's exact Φ: `[tokens, width]` → the same."""

    @abstractmethod
    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        """`[tokens, width]` times float32 `[tokens, 1]`."""

    @abstractmethod
    def add(self, x: Tensor, total: Tensor) -> None:
        """`total += x`."""

    @abstractmethod
    def rope_store(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rotary: Rotary,
        cache: Tensor,
        batch: Batch,
        scales: CacheScales = UNSCALED,
    ) -> Tensor:
        """Rotate `q` and `k`, write `k` and `v` to their slots, and return the rotated `q`.

        `q` is `[tokens, heads, head_dim]`, and may be overwritten; `k` and `v` are
        `[tokens, kv_heads, head_dim]`.
        """

    @abstractmethod
    def attention(
        self, q: Tensor, cache: Tensor, batch: Batch, scale: float, variant: Variant = PLAIN
    ) -> Tensor:
        """Attention over the cache: `[tokens, heads, head_dim]` → the same."""

    @abstractmethod
    def route(
        self, logits: Tensor, routing: Routing, tokens: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`[tokens, experts]` → float32 weights and int32 ids `[tokens, top_k]`, best first.

        `tokens` is needed if `routing` has a table.
        """

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`."""

    @abstractmethod
    def put_rows(self, x: Tensor, target: Tensor, rows: Tensor | None = None) -> None:
        """`target[rows] = x`; without `rows`, all of them in order."""

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """A copy of tensors `[tokens, …]`, side by side."""
        out, end = self.scratch(parts[0].shape[0], sum(part.shape[1] for part in parts)), 0
        for part in parts:
            start, end = end, end + part.shape[1]
            self.put_rows(part, out[:, start:end])
        return out

    @abstractmethod
    def logits(
        self, x: Tensor, weight: Packed, scale: float = 1.0, soft_cap: float | None = None
    ) -> Tensor:
        """As `linear`, times `scale`, then capped, and always in float32. For heads and routers."""

    # Sampling

    @abstractmethod
    def fill_pending(self, tokens: Tensor, req_indices: Tensor, state: SamplerState) -> None:
        """Replace each `PENDING` in `tokens[:len(req_indices)]` with its seat's last token."""

    @abstractmethod
    def sample(
        self, logits: Tensor, req_indices: Tensor, positions: Tensor, state: SamplerState
    ) -> Tensor:
        """Choose a token for each row of `[rows, vocab]`, leaving `logits` as they are.

        The draw depends only on the seat's seed and the row's position. The token is also noted in
        the seat's `last_tokens` and, where they are used, its `counts`. A row that is not all
        finite gives `NOT_FINITE`, and notes some valid token, which a step in flight may still run.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        """Score `tokens` `[rows]` and find each row's `top` likeliest, the lower id first on a tie.

        Returns int32 ids and float32 logprobs `[rows, 1 + top]`, column 0 being `tokens`, and
        their int32 ranks `[rows]`: 1 + the number of strictly likelier tokens. A NaN or +∞ makes
        all of its row's logprobs NaN. `NOT_FINITE` is scored as token 0.
        """
