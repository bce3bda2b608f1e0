"""Routed experts that stay in host memory, and run on a CPU back end between two graphs."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from whimbrel.backends.cuda.gpu import blocks
from whimbrel.backends.cuda.kernels import staging
from whimbrel.backends.cuda.memory import DeviceBackend
from whimbrel.core.settings import Quantization
from whimbrel.ops.backend import Backend, RoutedOps
from whimbrel.ops.params import Activation
from whimbrel.ops.weights import Packed, Weight

_BLOCK = 512


class HostExperts(RoutedOps):
    def __init__(self, device: DeviceBackend, host: Backend) -> None:
        self._device, self.host = device, host
        self._staging: list[Tensor] = []  # ever larger; graphs may still use the earlier ones

    def pack_experts(
        self,
        count: int,
        experts: Iterable[Sequence[Weight]],
        *,
        gated: bool = False,
        quantization: Quantization | None = None,
    ) -> Packed:
        return self.host.pack_experts(count, experts, gated=gated, quantization=quantization)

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
        gpu, (tokens, width), top_k = self._device.gpu, x.shape, ids.shape[1]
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
        replay = host.record(lambda: host.put_rows(host.experts(*arguments), results))

        def compute() -> None:
            self._device.synchronize()
            replay()

        self._device.host_callback(compute)
        stride = 0 if shared is None else shared.stride(0)
        gpu.launch(staging.receive, grid, sums, shared, out, stride, width, _BLOCK)
        return out

    def _stage(self, rows: int, *widths: int) -> list[Tensor]:
        """Pinned memory. Every layer uses the same, since the host waits for each."""
        size = rows * sum(widths)
        if not self._staging or len(self._staging[-1]) < size:
            pinned = self._device.gpu.device.type == "cuda"
            self._staging.append(torch.empty(1 << size.bit_length(), pin_memory=pinned))
        parts = self._staging[-1][:size].split([rows * width for width in widths])
        return [part.view(rows, -1) for part in parts]
