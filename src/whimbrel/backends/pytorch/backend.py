"""The PyTorch back end. Activations have the model's type."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from whimbrel.backends.pytorch import page_copies, storage
from whimbrel.backends.pytorch.activation import TorchActivation
from whimbrel.backends.pytorch.arrays import as_array, to_device, torch_type
from whimbrel.backends.pytorch.attention import TorchAttention
from whimbrel.backends.pytorch.context import TorchContext
from whimbrel.backends.pytorch.graphs import Graphs
from whimbrel.backends.pytorch.hyper_connection import TorchHyperConnection
from whimbrel.backends.pytorch.indexer import TorchIndexer
from whimbrel.backends.pytorch.linear import TorchLinear
from whimbrel.backends.pytorch.lora import TorchLora
from whimbrel.backends.pytorch.mla import TorchMla
from whimbrel.backends.pytorch.moe import TorchMoe
from whimbrel.backends.pytorch.norm import TorchNorm
from whimbrel.backends.pytorch.recurrent import TorchRecurrent
from whimbrel.backends.pytorch.sampling import TorchSampling
from whimbrel.backends.pytorch.speculation import TorchSpeculation
from whimbrel.backends.pytorch.steps import Recording, Steps
from whimbrel.backends.pytorch.tensor import TorchTensor
from whimbrel.core import host
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import Quantization
from whimbrel.ops.backend import Backend, T
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Packed, Weight

_HOST = torch.device("cpu")
_IN_HOST_MEMORY = ("cpu", "mps")
_HAS_GRAPHS = ("cuda",)
_CACHE_SHARE = 0.5  # of the free memory; ops need temporaries of their own


class TorchBackend(Backend):
    """Every op family in plain PyTorch, on a device such as `cpu`, `cuda:1` or `xpu`."""

    name = "pytorch"
    page_size = 32
    step_tokens = 512
    max_num_seqs = 64
    free_rows = 32  # launching the ops takes most of a small step

    def __init__(self, dtype: DTypeLike, device: str, threads: int | None = None) -> None:
        self.dtype, self.device = np.dtype(dtype), usable_device(device)
        self.hardware = f"PyTorch {torch.__version__} on {self.device}"
        if name_of := getattr(torch.get_device_module(self.device), "get_device_name", None):
            self.hardware += f", {name_of(self.device)}"
        self.description = self.hardware
        if self.device.type not in _IN_HOST_MEMORY:  # launching the ops takes most of a prompt
            self.step_tokens = 2048
        if threads:
            torch.set_num_threads(threads)
        self._graphs = Graphs(self.device) if self.device.type in _HAS_GRAPHS else None
        self._steps = Steps(self._graphs)
        callback = self._graphs.host_callback if self._graphs else operator.call
        context = self.context = TorchContext(
            self.device, torch_type(dtype), self.page_size, callback, self._steps
        )
        activation = self._activation(context)
        linear = TorchLinear(context, activation)
        super().__init__(
            tensor=TorchTensor(context),
            norm=TorchNorm(context),
            activation=activation,
            linear=linear,
            lora=TorchLora(context),
            attention=TorchAttention(context),
            mla=TorchMla(context, linear),
            indexer=TorchIndexer(context),
            recurrent=TorchRecurrent(context),
            hyper_connection=TorchHyperConnection(context),
            moe=TorchMoe(context, linear),
            sampling=TorchSampling(context),
            speculation=TorchSpeculation(context),
        )

    def _activation(self, context: TorchContext) -> TorchActivation:
        """Make the family that products apply their gates with."""
        return TorchActivation(context)

    @property
    def fallbacks(self) -> list[str]:
        return []  # these families are its own

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return torch.zeros(shape, dtype=torch_type(dtype), device=self.device)

    def upload(self, array: Array) -> Tensor:
        return to_device(array, self.device)

    def write(self, tensor: Tensor, array: Array) -> None:
        tensor.copy_(to_device(array, _HOST))

    def read(self, tensor: Tensor) -> Callable[[], Array]:
        copy = as_array(tensor.to("cpu", copy=True))
        return lambda: copy

    def view(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return tensor.view(shape)

    def free_memory(self) -> int:
        if self.device.type in _IN_HOST_MEMORY:
            free = host.free_memory()
            if self.device.type == "mps":  # Metal gives a process only a part of the host's memory
                torch.mps.empty_cache()
                own = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
                return max(min(free, own), 0)
            return free
        module = torch.get_device_module(self.device)
        module.empty_cache()
        return int(module.mem_get_info(self.device)[0])

    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        return int(self.free_memory() * _CACHE_SHARE)

    def page_bytes(self, cache: Tensor, pages: int) -> Tensor:
        return page_copies.page_bytes(cache, pages)

    def read_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int]
    ) -> list[Callable[[], Array]]:
        return [self.read(page) for page in page_copies.join_pages(self, caches, pages)]

    def write_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int], data: Sequence[Array]
    ) -> None:
        joined = page_copies.empty_pages(self, caches, len(pages))
        for page, array in zip(joined, data, strict=True):
            page.copy_(torch.from_numpy(array))
        page_copies.split_pages(self, caches, pages, joined)

    def overwrite(
        self, packed: Packed, index: int, row: int, weight: Weight, scheme: Quantization | None
    ) -> bool:
        matrix = packed.at(index)
        for name, new in self.linear.pack([weight], quantization=scheme).by_row.items():
            matrix.by_row[name][row : row + len(new)] = new
        return False

    def overwrite_bias(self, packed: Packed, index: int, row: int, bias: Array) -> None:
        self.write(packed.at(index).bias[row : row + len(bias)], bias)

    def release(self, held: Packed, *, keep: bool) -> Callable[[], None]:
        if self.device.type == "mps":
            raise SettingsError("device mps cannot sleep: PyTorch cannot empty its tensors")
        return storage.release(held, keep=keep)

    def recorded_size(self, requests: int) -> int | None:
        return 1 << (requests - 1).bit_length() if self._graphs else requests

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        return Recording(self._steps, step)

    def host_callback(self, work: Callable[..., object], *tensors: Any) -> None:
        self.context.host_callback(work, *tensors)

    def forget_recordings(self) -> None:
        if self._graphs:
            self._graphs.forget()


def usable_device(name: str) -> torch.device:
    """Look up a device by name, and check that it can compute and report its free memory."""
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:  # each kind of device has its own
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise SettingsError(
            f"PyTorch {torch.__version__} cannot use the device {name!r}: {reason}"
        ) from error
    device = probe.device  # with its index, since the current device differs between threads
    try:
        if device.type not in _IN_HOST_MEMORY:
            torch.get_device_module(device).mem_get_info(device)
    except (AttributeError, RuntimeError) as error:  # some of Intel's drivers cannot
        raise SettingsError(
            f"PyTorch cannot tell how much memory is free on the device {name!r}"
        ) from error
    return device
