"""The GPU back end: its op families, memory and CUDA graphs. Activations have the model's type."""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from threading import Thread
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from triton.runtime.cache import triton_key

from whimbrel.backends.cuda.activation import CudaActivation
from whimbrel.backends.cuda.attention.ops import CudaAttention
from whimbrel.backends.cuda.deferred import open_rounding
from whimbrel.backends.cuda.flash_planner import Planner
from whimbrel.backends.cuda.gpu import Gpu, blocks, power_of_two
from whimbrel.backends.cuda.hyper_connection import CudaHyperConnection
from whimbrel.backends.cuda.indexer.ops import CudaIndexer
from whimbrel.backends.cuda.linear.ops import CudaLinear, rounds_inputs
from whimbrel.backends.cuda.lora import CudaLora
from whimbrel.backends.cuda.mla.ops import CudaMla
from whimbrel.backends.cuda.moe.host import HostMoe
from whimbrel.backends.cuda.moe.ops import CudaMoe
from whimbrel.backends.cuda.norm import CudaNorm
from whimbrel.backends.cuda.packing import Matrix, Packer
from whimbrel.backends.cuda.page_transfers import PageTransfers
from whimbrel.backends.cuda.recurrent.ops import CudaRecurrent
from whimbrel.backends.cuda.sampling.ops import CudaSampling
from whimbrel.backends.cuda.speculation import CudaSpeculation
from whimbrel.backends.cuda.tensor import CudaTensor
from whimbrel.backends.pytorch import page_copies, storage
from whimbrel.backends.pytorch.arrays import as_array, to_device, torch_type
from whimbrel.backends.pytorch.graphs import Graphs
from whimbrel.core.errors import SettingsError
from whimbrel.core.settings import AttentionBackend, Quantization
from whimbrel.ops.backend import Backend, T
from whimbrel.ops.deferred import DeferredRounding
from whimbrel.ops.tensor import Array
from whimbrel.ops.weights import Packed, Weight

_LARGE_GPU = 38 * 2**30
# For what comes after the caches: graphs and their results, kernels' code, and fragmentation.
_SPARE_BYTES, _SPARE_SHARE = 2**30, 0.03
_BUCKET_STEP = 32
_LARGEST_BUCKET = 512  # a larger step takes longer than Python needs to launch it
_TOKEN_STEP, _MOST_TOKENS = 128, 2048  # the same for steps with prompts


class CudaBackend(Backend):
    """Runs the ops on one GPU, and records steps as CUDA graphs."""

    name = "cuda"
    page_size = 64
    step_tokens = 2048
    max_num_seqs = 256
    free_rows = 128
    steps_ahead = 1
    compiles_kernels = True
    memory_error = torch.OutOfMemoryError

    def __init__(
        self,
        dtype: DTypeLike,
        attention_backend: AttentionBackend = "auto",
        gpu: Gpu | None = None,
        host: Backend | None = None,
    ) -> None:
        """If there is a `host`, it holds and runs the routed experts."""
        gpu = gpu or Gpu.current()
        self.dtype, self.gpu, self._host = np.dtype(dtype), gpu, host
        self.description = self.hardware = gpu.name + ", deterministic" * gpu.deterministic
        self._graphs, self._transfers = Graphs(gpu.device), PageTransfers(gpu.device)
        self._graph_bytes = min(_SPARE_BYTES, gpu.memory // 32)
        _start_hashing_triton()
        gpu.counters  # noqa: B018 (made now, since a recording must not own them)

        if self.dtype.itemsize == 2:  # the format whose GEMV is the faster
            self.draft_head_quantization = "fp8" if "wgmma" in gpu.features else "int8"
        floats = torch_type(dtype)
        linear, moe = CudaLinear(gpu, floats), CudaMoe(gpu, floats)
        if host:
            self.description += f", with experts on {host.description}"
            moe = HostMoe(gpu, floats, host, self.host_callback, self.synchronize)
        elif gpu.memory > _LARGE_GPU:  # with experts on the host, so long a step would take seconds
            self.step_tokens = 8192
        self._linear, self._moe = linear, moe
        planner = Planner(gpu, floats, self) if attention_backend == "flashinfer" else None
        super().__init__(
            tensor=CudaTensor(gpu, floats),
            norm=CudaNorm(gpu),
            activation=CudaActivation(gpu),
            linear=linear,
            lora=CudaLora(gpu),
            attention=CudaAttention(gpu, self.page_size, planner),
            mla=CudaMla(gpu, linear, self.page_size, planner),
            indexer=CudaIndexer(gpu, self.page_size),
            recurrent=CudaRecurrent(gpu),
            hyper_connection=CudaHyperConnection(gpu),
            moe=moe,
            sampling=CudaSampling(gpu),
            speculation=CudaSpeculation(gpu),
        )

    def arithmetic_for(self, weight: Matrix) -> torch.dtype:
        """The type in which many tokens are multiplied by `weight`."""
        x = self.gpu.empty(self.step_tokens, 8, dtype=torch_type(self.dtype))
        in_fp8 = rounds_inputs(self.gpu, x, weight)
        return torch.float8_e4m3fn if in_fp8 else x.dtype

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return torch.zeros(shape, dtype=torch_type(dtype), device=self.gpu.device)

    def upload(self, array: Array) -> Tensor:
        return to_device(array, self.gpu.device)

    def write(self, tensor: Tensor, array: Array) -> None:
        # PyTorch reuses pinned memory only once the copies out of it are done.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        as_array(staged)[...] = array
        tensor.copy_(staged, non_blocking=True)

    def read(self, tensor: Tensor) -> Callable[[], Array]:
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        staged.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait() -> Array:
            copied.synchronize()
            return as_array(staged)

        return wait

    def view(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        view = tensor.view(shape)
        if self.gpu.deterministic and tensor.shape[:1] == view.shape[:1] == (1,):
            # A lone row keeps the stride that it would have in a batch, which Triton compiles for.
            return view.as_strided(view.shape, (tensor.stride(0), *view.stride()[1:]))
        return view

    def free_memory(self) -> int:
        self._transfers.finish()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.gpu.device)[0]

    def cache_memory(self, largest_step: Callable[[], object]) -> int:
        device = self.gpu.device
        free = self.free_memory()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        try:
            largest_step()
        except torch.OutOfMemoryError:
            raise SettingsError(
                f"the weights leave {free / 2**20:.0f} MiB on the {self.gpu.name}, too little for "
                "one step: lower max_num_batched_tokens or max_num_seqs"
            ) from None
        step = torch.cuda.max_memory_reserved(device) - before
        gc.collect()  # the step's runner is in a cycle, and its tables would count twice
        self._graph_bytes = max(self._graph_bytes, step)  # graphs have their own pool
        spare = max(_SPARE_BYTES, step) + int(_SPARE_SHARE * self.gpu.memory)
        return max(self.free_memory() - step - spare, 0)

    def defer_rounding(self, *, calibrates: bool) -> DeferredRounding | None:
        if not calibrates:
            return None
        deferred = open_rounding(self.gpu, torch_type(self.dtype), self._host)
        self._linear.deferred = self._moe.deferred = deferred
        return deferred

    def page_bytes(self, cache: Tensor, pages: int) -> Tensor:
        return page_copies.page_bytes(cache, pages)

    def read_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int]
    ) -> list[Callable[[], Array]]:
        return self._transfers.download(page_copies.join_pages(self, caches, pages), self.read)

    def write_pages(
        self, caches: Sequence[Tensor], pages: Sequence[int], data: Sequence[Array]
    ) -> None:
        self._transfers.upload(joined := page_copies.empty_pages(self, caches, len(pages)), data)
        page_copies.split_pages(self, caches, pages, joined)

    def overwrite(
        self, packed: Packed, index: int, row: int, weight: Weight, scheme: Quantization | None
    ) -> bool:
        if self._host and not isinstance(packed, Matrix):
            return self._host.overwrite(packed, index, row, weight, scheme)
        if not self._linear.deferred.keeps(packed, index, row, weight):
            packer = Packer(self.gpu.device, torch_type(self.dtype), scheme)
            packer.overwrite(packed, index, row, weight)
        return False

    def overwrite_bias(self, packed: Packed, index: int, row: int, bias: Array) -> None:
        if self._host and not isinstance(packed, Matrix):
            self._host.overwrite_bias(packed, index, row, bias)
        else:
            self.write(packed.bias[index, row : row + len(bias)], bias)

    def release(self, held: Any, *, keep: bool) -> Callable[[], None]:
        if self._host and not isinstance(held, Matrix | Tensor):
            return self._host.release(held, keep=keep)
        return storage.release(held, keep=keep)

    def forget_recordings(self) -> None:
        self._graphs.forget()

    def recorded_size(self, requests: int) -> int | None:
        if requests > _LARGEST_BUCKET:
            return None
        return min(power_of_two(requests), blocks(requests, _BUCKET_STEP) * _BUCKET_STEP)

    def recorded_tokens(self, tokens: int) -> int | None:
        if tokens > _MOST_TOKENS or self._host:
            return None
        return min(max(power_of_two(tokens), 32), blocks(tokens, _TOKEN_STEP) * _TOKEN_STEP)

    @property
    def recording(self) -> object | None:
        return self._graphs.recording

    def record(self, step: Callable[[], T]) -> Callable[[], T]:
        is_first = not self._graphs.has_pool

        def run() -> T:
            if is_first:  # one block that all can be cut from, in any order of sizes
                self.gpu.empty(self._graph_bytes, dtype=torch.uint8)
            result: T = _borrowed(step())
            return result

        return self._graphs.capture(run)

    def host_callback(
        self, work: Callable[..., object], *tensors: Any, setup: Callable[[], object] | None = None
    ) -> None:
        kept = _borrowed(tensors) if self.recording else tensors
        self._graphs.host_callback(work, *kept, setup=setup)

    def synchronize(self) -> None:
        """Wait until the ops launched so far have ended."""
        torch.cuda.current_stream().synchronize()

    def close(self) -> None:
        torch.cuda.synchronize(self.gpu.device)
        self._transfers.finish()
        if self._host:
            self._host.close()


@cache
def _start_hashing_triton() -> None:
    """The first launch needs a hash of Triton's library, which can be made while weights load."""
    Thread(target=triton_key, name="whimbrel-triton-key").start()


def _borrowed(result: Any) -> Any:
    """Return views of the same memory that do not own it, so that later graphs reuse it."""
    if isinstance(result, tuple):
        return getattr(type(result), "_make", tuple)(map(_borrowed, result))
    if not isinstance(result, Tensor):
        return result
    if not result.numel():
        return torch.empty(result.shape, dtype=result.dtype, device=result.device)
    storage = result.untyped_storage()
    interface = {
        "shape": (storage.nbytes(),),
        "typestr": "|u1",
        "data": (storage.data_ptr(), False),
    }
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface | {"version": 2}))
    return raw.view(result.dtype).as_strided(result.shape, result.stride(), result.storage_offset())
