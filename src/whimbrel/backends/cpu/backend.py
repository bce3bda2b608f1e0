"""The CPU back end. Activations are float32 between ops, whatever `dtype` is."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from whimbrel import _native
from whimbrel.backends.cpu.activation import CpuActivation
from whimbrel.backends.cpu.attention import CpuAttention
from whimbrel.backends.cpu.deferred import DeferringPacker
from whimbrel.backends.cpu.hyper_connection import CpuHyperConnection
from whimbrel.backends.cpu.indexer import CpuIndexer
from whimbrel.backends.cpu.isa import instruction_set
from whimbrel.backends.cpu.linear import CpuLinear
from whimbrel.backends.cpu.lora import CpuLora
from whimbrel.backends.cpu.mla import CpuMla
from whimbrel.backends.cpu.moe import CpuMoe
from whimbrel.backends.cpu.norm import CpuNorm
from whimbrel.backends.cpu.recording import Recorder
from whimbrel.backends.cpu.recurrent import CpuRecurrent
from whimbrel.backends.cpu.sampling import CpuSampling
from whimbrel.backends.cpu.speculation import CpuSpeculation
from whimbrel.backends.cpu.tensor import CpuTensor
from whimbrel.core.errors import SettingsError
from whimbrel.core.host import usable_cores
from whimbrel.core.settings import Quantization
from whimbrel.ops.backend import T
from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.host import HostBackend
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Packed, Weight


class CpuBackend(HostBackend):
    """Runs the ops on a pool of threads, with the kernels of one instruction set."""

    name = "cpu"
    page_size = _native.PAGE_SIZE

    def __init__(
        self, dtype: DTypeLike, threads: int | None = None, isa: str | None = None
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.threads, self.isa = threads or usable_cores(), isa or instruction_set()
        if self.threads > _native.MAX_THREADS:
            raise SettingsError(f"threads may be at most {_native.MAX_THREADS}, not {threads}")
        self.description = f"{self.isa}, {self.threads} thread{'s' * (self.threads > 1)}"
        native = self.native = _native.Cpu(self.isa, self.threads, exact=self.dtype == np.float32)
        self.hardware = self.isa + " with BF16 products" * native.multiplies_bfloats
        self.packer, self._recorder = DeferringPacker(native, self.dtype), Recorder(native)
        linear = CpuLinear(native, self.packer)
        super().__init__(
            tensor=CpuTensor(native),
            norm=CpuNorm(native),
            activation=CpuActivation(native),
            linear=linear,
            lora=CpuLora(native, CpuActivation(native)),
            attention=CpuAttention(native),
            mla=CpuMla(native, linear),
            indexer=CpuIndexer(native),
            recurrent=CpuRecurrent(native),
            hyper_connection=CpuHyperConnection(native),
            moe=CpuMoe(native, self.packer),
            sampling=CpuSampling(native),
            speculation=CpuSpeculation(native, self._recorder.host_callback),
        )

    def close(self) -> None:
        self.native.stop()

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return self._recorder.record(step)

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        self._recorder.host_callback(work, *tensors)

    def defer_rounding(self, *, calibrates: bool) -> DeferredRounding:
        self.packer.deferred.open((self.hardware, self.dtype.name), calibrates=calibrates)
        return self.packer.deferred

    def overwrite(
        self, packed: Packed, index: int, row: int, weight: Weight, scheme: Quantization | None
    ) -> bool:
        if self.packer.deferred.keeps(packed, index, row, weight):
            return False
        return self.packer.overwrite(packed, index, row, weight, scheme)

    def overwrite_bias(self, packed: Packed, index: int, row: int, bias: Array) -> None:
        self.packer.overwrite_bias(packed, index, row, bias)

    def _arrays_of(self, held: Any) -> list[Array]:
        return [held if isinstance(held, np.ndarray) else held.bytes()]
