"""Routed experts that stay in host memory, and run on a CPU back end between two graphs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import blocks
from whimbrel.backends.cuda.moe.kernels import staging
from whimbrel.backends.cuda.moe.ops import CudaMoe
from whimbrel.core.settings import Quantization
from whimbrel.ops.activation import MlpActivation
from whimbrel.ops.backend import Backend
from whimbrel.ops.weights import Packed, Weight

_BLOCK = 512


@dataclass
class HostMoe(CudaMoe):
    """Routes on the GPU, and runs the experts on `host`."""

    host: Backend
    host_callback: Callable[[Callable[[], None]], None]  # the GPU back end's, as is the next
    synchronize: Callable[[], None]
    # Ever larger; graphs may still use the earlier ones.
    _staging: list[Tensor] = field(default_factory=list, init=False)

    is_offloaded = True

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        return self.host.moe.pack_experts(count, experts, gated=gated, quantization=quantization)

    def experts(
        self,
        x: Tensor,
        gate_up: Packed,
        down: Packed,
        weights: Tensor,
        ids: Tensor,
        activation: MlpActivation,
        shared: Tensor | None = None,
    ) -> Tensor:
        gpu, (tokens, width), top_k = self.gpu, x.shape, ids.shape[1]
        out = gpu.empty(tokens, width, dtype=x.dtype)
        if not tokens:
            return out
        rows, sums, factors, chosen = self._stage(tokens, width, width, top_k, top_k)
        chosen, grid = chosen.view(torch.int32), (tokens, blocks(max(width, top_k), _BLOCK))
        gpu.launch(
            staging.send, grid, x, weights.contiguous(), ids.contiguous(), rows, factors, chosen,
            x.stride(0), width, top_k, _BLOCK,
        )  # fmt: skip
        arguments = rows.numpy(), gate_up, down, factors.numpy(), chosen.numpy(), activation
        host, results = self.host, sums.numpy()

        def step() -> None:
            host.tensor.put_rows(host.moe.experts(*arguments), results)

        # The sample rounds the experts for its rows, which a recording would not have yet.
        replay = step if self.deferred.awaits(gate_up, down) else host.record(step)

        def compute() -> None:
            self.synchronize()
            replay()

        self.host_callback(compute)
        stride = 0 if shared is None else shared.stride(0)
        gpu.launch(staging.receive, grid, sums, shared, out, stride, width, _BLOCK)
        return out

    def _stage(self, rows: int, *widths: int) -> list[Tensor]:
        """Pinned buffers `[rows, width]`. All layers share them, since the host waits for each."""
        size = rows * sum(widths)
        if not self._staging or len(self._staging[-1]) < size:
            pinned = self.gpu.device.type == "cuda"
            self._staging.append(torch.empty(1 << size.bit_length(), pin_memory=pinned))
        parts = self._staging[-1][:size].split([rows * width for width in widths])
        return [part.view(rows, -1) for part in parts]
