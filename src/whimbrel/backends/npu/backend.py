"""The back end for Ascend's Atlas A2 and A3 series."""

from collections.abc import Callable

import torch_npu
from numpy.typing import DTypeLike

from whimbrel.backends.npu.activation import NpuActivation
from whimbrel.backends.npu.attention import NpuAttention
from whimbrel.backends.npu.limits import Limit, Limits
from whimbrel.backends.npu.norm import NpuNorm
from whimbrel.backends.pytorch import TorchBackend
from whimbrel.backends.pytorch.context import TorchContext
from whimbrel.core.errors import SettingsError

_PLAIN_OPS = (
    *("tensor", "linear", "lora", "mla", "indexer", "recurrent", "hyper_connection", "moe"),
    *("sampling", "speculation"),
    *(f"activation.{op}" for op in ("multiply", "relu2", "gelu", "clamp")),
)


class NpuBackend(TorchBackend):
    """The PyTorch back end on an NPU, with fused norms, RoPE, SwiGLU and paged attention."""

    name = "npu"
    page_size = 128  # the least that paged attention takes for prompts

    def __init__(self, dtype: DTypeLike, device: str, threads: int | None = None) -> None:
        self.limits = Limits()
        super().__init__(dtype, device, threads)
        chip = torch_npu.npu.get_device_name(self.device)
        if not torch_npu.npu.is_bf16_supported():  # which came with the A2 series
            raise SettingsError(
                f"device npu needs the Atlas A2 series or later, not {chip}: "
                "device torch:npu uses no fused ops"
            )
        # Otherwise each new shape is compiled, and RoPE takes only heads of 128.
        torch_npu.npu.set_compile_mode(jit_compile=False)
        self.hardware += f", with torch_npu {torch_npu.__version__}"
        self.description = self.hardware
        self.norm = NpuNorm(self.context, self.limits)
        self.attention = NpuAttention(self.context, self.limits)

    def _activation(self, context: TorchContext) -> NpuActivation:
        return NpuActivation(context, self.limits)

    @property
    def fallbacks(self) -> list[str]:
        return list(_PLAIN_OPS)

    @property
    def partial_fallbacks(self) -> list[str]:
        """The cases in which plain PyTorch runs an op that is otherwise fused."""
        return [str(limit) for limit in Limit]

    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        largest_step()  # so that the limits which this model meets are logged at start-up
        return super().cache_memory(largest_step)
